"""Makes any card behave as a smaller one."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import WillItFitError
from ..units import format_bytes, parse_bytes
from . import baseline, counters
from .call_counts import helper


class CapLifted(WillItFitError):
    """Code inside a budget raised the cap and used the room."""


class CardTooSmall(WillItFitError):
    """The card has less free memory than a budget promises."""


_in_force: list[int] = []


def room_bytes() -> int:
    """The size of the innermost budget."""
    if not _in_force:
        raise WillItFitError("no budget is in force: put this inside `with budget(...)`")
    return _in_force[-1]


@helper
@contextmanager
def budget(size: int | float | str) -> Iterator[None]:
    """Give a block `size` more bytes (or "2GiB") than are in use now, and no more.

    >>> with budget(2 * GiB):
    ...     model(x).sum().backward()

    Past that, PyTorch raises its own `OutOfMemoryError`. As on a card of that size, it is reserved
    bytes that run out, so a little less than `size` can be allocated. A budget inside another cap
    can only tighten it.
    """
    budget_bytes = parse_bytes(size)
    baseline.require_gpu()
    with baseline.settled():
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        if budget_bytes > free_bytes:
            raise CardTooSmall(
                f"a budget of {format_bytes(budget_bytes)} needs that much free, but the card has "
                f"{format_bytes(free_bytes)}: delete the tensors you no longer need, or restart the kernel"
            )
        cap_bytes = torch.cuda.memory_reserved() + budget_bytes
        fraction = torch.cuda.get_per_process_memory_fraction()
        # PyTorch multiplies the fraction out again and rounds down; the half byte makes that exact.
        torch.cuda.set_per_process_memory_fraction(min(fraction, (cap_bytes + 0.5) / total_bytes))
        _in_force.append(budget_bytes)
        try:
            with counters.watch() as seen:
                yield
        finally:
            _in_force.pop()
            torch.cuda.set_per_process_memory_fraction(fraction)
            if seen.peak_reserved_bytes > cap_bytes:
                used_bytes = seen.peak_reserved_bytes - cap_bytes + budget_bytes
                raise CapLifted(
                    f"the cap was lifted: reserved {format_bytes(used_bytes)}, "
                    f"budget {format_bytes(budget_bytes)}"
                )
