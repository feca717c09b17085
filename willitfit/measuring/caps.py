"""Limits on what the allocator may reserve. They nest, and can make room for memory that is not theirs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from . import counters


@dataclass(eq=False)
class _Cap:
    index: int
    outer_bytes: int  # the limit that comes back when this one ends


_open: list[_Cap] = []


def _limit_bytes(index: int) -> int:
    return round(torch.cuda.get_per_process_memory_fraction(index) * torch.cuda.mem_get_info(index)[1])


def _set_limit(limit_bytes: int, index: int) -> None:
    # PyTorch multiplies the fraction out again, and some releases round down: the quarter keeps that exact.
    fraction = (limit_bytes + 0.25) / torch.cuda.mem_get_info(index)[1]
    torch.cuda.set_per_process_memory_fraction(min(1.0, fraction), index)


def _on(index: int) -> list[_Cap]:
    return [cap for cap in _open if cap.index == index]


@contextmanager
def capped(extra_bytes: int, index: int) -> Iterator[None]:
    """Let the allocator reserve at most `extra_bytes` more."""
    cap = _Cap(index, _limit_bytes(index))
    _set_limit(min(cap.outer_bytes, counters.reserved_bytes(index) + extra_bytes), index)
    _open.append(cap)
    try:
        yield
    finally:
        _open.remove(cap)
        _set_limit(cap.outer_bytes, index)


@contextmanager
def lifted(index: int) -> Iterator[None]:
    """Run a block under no cap of ours. The limit that the program had set before them stays."""
    limit_bytes = _limit_bytes(index)
    _set_limit(next((cap.outer_bytes for cap in _on(index)), limit_bytes), index)
    try:
        yield
    finally:
        _set_limit(limit_bytes, index)


def make_room(size_bytes: int, index: int) -> None:
    """Raise each cap of ours by this much, as far as the program's own limit allows."""
    if _on(index):
        outermost, *inner = _on(index)
        for cap in inner:
            cap.outer_bytes = min(outermost.outer_bytes, cap.outer_bytes + size_bytes)
        _set_limit(min(outermost.outer_bytes, _limit_bytes(index) + size_bytes), index)
