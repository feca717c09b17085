"""PyTorch's memory counters, made safe to share.

There is one peak counter per device, and every measurement resets it. So just before any reset,
ours or anyone else's, each open `Watch` takes a note of the peak so far.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from .. import torch_private


@dataclass(eq=False)
class Watch:
    """The highest readings since it was opened, and the requests refused meanwhile."""

    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    refused_bytes: list[int] = field(default_factory=list)


open_watches: list[Watch] = []
_ballast_bytes = 0


def allocated_bytes() -> int:
    return torch.cuda.memory_allocated() - _ballast_bytes


def add_ballast(size_bytes: int) -> None:
    """Leave this many allocated bytes, which belong to no one's work, out of every reading."""
    global _ballast_bytes
    _ballast_bytes += size_bytes


def _note_peaks() -> None:
    if open_watches:
        stats = torch.cuda.memory_stats_as_nested_dict()
        allocated = stats["allocated_bytes"]["all"]["peak"] - _ballast_bytes
        reserved = stats["reserved_bytes"]["all"]["peak"]
        for each in open_watches:
            each.peak_allocated_bytes = max(each.peak_allocated_bytes, allocated)
            each.peak_reserved_bytes = max(each.peak_reserved_bytes, reserved)


def _note_refusal(size_bytes: int) -> None:
    for each in open_watches:
        each.refused_bytes.append(size_bytes)


@functools.cache
def listen() -> None:
    """Start to hear of resets and of refused requests. Once is enough."""
    torch_private.before_each_peak_reset(_note_peaks)
    torch_private.on_each_oom(_note_refusal)


@contextmanager
def watch() -> Iterator[Watch]:
    listen()
    torch.cuda.reset_peak_memory_stats()
    opened = Watch()
    open_watches.append(opened)
    stop_waiting = torch_private.around_each_backward(torch_private.waiting_after_failed_backward)
    try:
        yield opened
    finally:
        stop_waiting()
        _note_peaks()
        open_watches.remove(opened)


@contextmanager
def unwatched() -> Iterator[None]:
    """Keep the peak of a block out of the open watches."""
    _note_peaks()
    hidden = open_watches[:]
    open_watches.clear()
    try:
        yield
    finally:
        torch.cuda.reset_peak_memory_stats()
        open_watches.extend(hidden)
