"""The kernel's own record of what a check asks of the GPU: its arithmetic, and each measurement."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from willitfit.checks import observations
from willitfit.measuring import counters

from . import torch_private
from .watch import Watch


def _product(position: int) -> Callable[..., int]:
    """Each element of the result takes one row of the left factor, which is the argument at `position`."""
    return lambda result, *args: result.numel() * args[position].shape[-1]


def _attention(position: int, products: int) -> Callable[..., int]:
    return lambda _, *args: products * args[position].numel() * args[position + 1].shape[-2]


_MULTIPLY_ADDS = {
    **dict.fromkeys(["mm", "mm.out", "bmm", "bmm.out", "mv"], _product(0)),
    **dict.fromkeys(["addmm", "addmm.out", "addmm_", "baddbmm", "baddbmm.out", "baddbmm_"], _product(1)),
    "_convolution": lambda result, _, weight, *rest: result.numel() * math.prod(weight.shape[1:]),
}
for _kernel in ("efficient", "flash", "cudnn"):
    _MULTIPLY_ADDS[f"_scaled_dot_product_{_kernel}_attention"] = _attention(0, products=2)
    _MULTIPLY_ADDS[f"_scaled_dot_product_{_kernel}_attention_backward"] = _attention(1, products=4)


class Meters:
    """Adds to `observations.activity` until it is closed. Skipped arithmetic counts too."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        # Outside a check, `measure` would put kernels of its own where these are.
        self._for_checks = ExitStack()
        self._for_checks.enter_context(counters.for_checks())
        self._library = torch.library.Library("aten", "IMPL")
        for name, formula in _MULTIPLY_ADDS.items():
            torch_private.after_operator(self._library, name, partial(self._count, formula))
        self._plain_watch, counters.watch = counters.watch, self._recorded_watch
        counters.around_own_work.append(self._blind_spot)
        observations.inside_an_answer = lambda: watch.students_frame(sys._getframe()) is not None

    def close(self) -> None:
        counters.around_own_work.remove(self._blind_spot)
        counters.watch = self._plain_watch
        observations.inside_an_answer = bool
        del self._library
        self._for_checks.close()

    def _count(self, formula: Callable[..., int], result: Any, *args: Any) -> None:
        if args[0].is_cuda and not args[0].is_nested and not self._watch.in_blind_spot:
            count = formula(result, *args)
            observations.activity.multiply_adds += count
            if frame := self._watch.students_frame(sys._getframe()):
                rows = result.shape[0] if isinstance(result, torch.Tensor) else 1
                observations.activity.by_line[frame.f_code.co_filename, frame.f_lineno, rows] += count

    @contextmanager
    def _recorded_watch(self, *args: Any, **kwargs: Any) -> Iterator[counters.Watch]:
        is_the_tests = not observations.inside_an_answer()
        with self._plain_watch(*args, **kwargs) as seen:
            if is_the_tests:
                observations.activity.starts_bytes.append(seen.start_allocated_bytes)
            yield seen
        if is_the_tests:
            observations.activity.peaks_bytes.append(seen.peak_allocated_bytes - seen.start_allocated_bytes)

    @contextmanager
    def _blind_spot(self) -> Iterator[None]:
        self._watch.in_blind_spot = True
        try:
            yield
        finally:
            self._watch.in_blind_spot = False
