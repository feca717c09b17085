"""Assertions on GPU memory, and on results, that fail in plain words.

A cause is tied to what was seen. `mistakes={cause: value}` names a cause only when the answer is the
value that this mistake gives, and `too_low` and `too_high` go by the sign of the error. A plain
`cause` is shown for any failure that no mistake explains, so it should hold for all of them.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from .._support.comparisons import holds
from ..measuring.budgets import budget, room_bytes
from ..measuring.measurement import Measurement, measure
from ..units import format_bytes, parse_bytes
from . import alive, causes, grading, observations
from .closeness import differences, plain_number

Relation = Literal["at most", "at least", "equal", "fits"]
_MISTAKE_TOLERANCE = 0.05  # for a measured size, which the allocator rounds


@dataclass(frozen=True)
class Figure:
    """One comparison of bytes. For "equal", `measured_bytes` is the answer and `allowed_bytes` the truth."""

    label: str
    measured_bytes: int
    allowed_bytes: int
    relation: Relation
    tolerance: float = 0.0  # for "equal": the error allowed, as a share of the truth

    def __str__(self) -> str:
        ours, theirs = format_bytes(self.measured_bytes), format_bytes(self.allowed_bytes)
        if ours == theirs and self.measured_bytes != self.allowed_bytes and not self.tolerance:
            ours, theirs = f"{self.measured_bytes:,} B", f"{self.allowed_bytes:,} B"
        if self.relation == "equal":
            within = f" (within {self.tolerance:.0%} passes)" if self.tolerance else ""
            return f"{self.label}: you say {ours}, measured {theirs}{within}"
        limit = "expected at least" if self.relation == "at least" else "budget"
        return f"{self.label} {ours}, {limit} {theirs}"


class CheckFailed(AssertionError):
    """A failed check: what was found, the likely cause, and the section to read."""

    def __init__(
        self, message: str, cause: str = "", section: str = "", figure: Figure | None = None
    ) -> None:
        super().__init__(message)
        self.message, self.cause, self.section, self.figure = message, cause, section, figure
        self.traceable = False  # whether the allocator's history can say more
        observations.note("refused", message)  # even if the answer catches it

    def __str__(self) -> str:
        parts = [("", self.message), ("Likely cause: ", self.cause), ("Read: ", self.section)]
        return "\n".join(title + text for title, text in parts if text)

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback through our code."""
        return f"✗ {self}".splitlines()


recorded: list[Figure] | None = None  # while a lab's check runs, each comparison is added here


def require(condition: object, message: str, *, cause: str = "") -> None:
    """Fail with `message` unless `condition` holds."""
    if not condition:
        raise CheckFailed(message, cause)


def _holds(figure: Figure) -> bool:
    """Record a comparison, and make it."""
    if recorded is not None:
        recorded.append(figure)
    numbers = figure.measured_bytes, figure.allowed_bytes, figure.tolerance
    observations.note(figure.relation, figure.label, *numbers)
    return holds(figure.relation, *numbers)


def _mistake(figure: Figure, mistakes: Mapping[str, float] | None) -> str:
    """The mistake whose size is nearest to the one found, if it is near."""
    tolerance = figure.tolerance if figure.relation == "equal" else _MISTAKE_TOLERANCE
    near = {
        cause: abs(figure.measured_bytes - size_bytes)
        for cause, size_bytes in (mistakes or {}).items()
        if holds("equal", figure.measured_bytes, round(size_bytes), tolerance)
    }
    return min(near, key=near.__getitem__, default="")


def _judge(figure: Figure, cause: str, mistakes: Mapping[str, float] | None = None) -> None:
    if not _holds(figure):
        raise CheckFailed(str(figure), _mistake(figure, mistakes) or cause, figure=figure)


@contextmanager
def _naming_what_is_alive(measured: Measurement, *, at_peak: bool) -> Iterator[None]:
    try:
        yield
    except CheckFailed as failure:
        failure.traceable = True
        failure.message += alive.describe(measured, at_peak=at_peak)
        raise


def assert_at_most(
    label: str,
    measured_bytes: int,
    budget_bytes: float | str,
    *,
    cause: str = "",
    mistakes: Mapping[str, float] | None = None,
) -> None:
    """Fail if a size that you measured is over its budget."""
    limit_bytes = parse_bytes(budget_bytes) if budget_bytes else 0
    _judge(Figure(label, measured_bytes, limit_bytes, "at most"), cause, mistakes)


def assert_at_least(
    label: str,
    measured_bytes: int,
    least_bytes: float,
    *,
    cause: str = "",
    mistakes: Mapping[str, float] | None = None,
) -> None:
    """Fail if a measured size is below `least_bytes`. A floor shows that the work was done on the GPU."""
    _judge(Figure(label, measured_bytes, math.ceil(least_bytes), "at least"), cause, mistakes)


def assert_peak(
    measured: Measurement,
    budget_bytes: float | str,
    *,
    cause: str = "",
    mistakes: Mapping[str, float] | None = None,
) -> None:
    """Fail with, say, "peak 1.42 GiB, budget 1.00 GiB" if the measured block needed more than that.

    In a lab's check, the failure also lists what was alive at the peak, and the lines that made it.
    """
    with _naming_what_is_alive(measured, at_peak=True):
        assert_at_most("peak", measured.peak_bytes, budget_bytes, cause=cause, mistakes=mistakes)


def assert_held(
    measured: Measurement,
    budget_bytes: float | str,
    *,
    cause: str = "",
    mistakes: Mapping[str, float] | None = None,
) -> None:
    """Fail if the measured block left more than `budget_bytes` allocated."""
    with _naming_what_is_alive(measured, at_peak=False):
        assert_at_most("held", measured.held_bytes, budget_bytes, cause=cause, mistakes=mistakes)


@contextmanager
def assert_fits(budget_bytes: float | str, *, cause: str = "") -> Iterator[Measurement]:
    """Run a block under `budget(budget_bytes)`, and fail if it ends in an out-of-memory error."""
    limit_bytes = parse_bytes(budget_bytes)
    ran_out = False
    with budget(limit_bytes * grading.current().cap_scale), measure() as measured:
        try:
            yield measured
        except torch.OutOfMemoryError:
            ran_out = True
    if not ran_out:
        _holds(Figure("peak", measured.peak_bytes, limit_bytes, "fits"))
        return
    require(measured.refused_bytes, "an OutOfMemoryError was raised, but the allocator refused nothing")
    wanted_bytes = measured.peak_reserved_bytes + measured.refused_bytes[-1]
    with _naming_what_is_alive(measured, at_peak=True):
        _refuse(Figure("out of memory: asked for at least", wanted_bytes, limit_bytes, "fits"), cause)


def _refuse(figure: Figure, cause: str) -> None:
    _holds(figure)
    raise CheckFailed(str(figure), cause, figure=figure)


def _attempt(work: Callable[[], object]) -> tuple[Measurement, bool]:
    with measure() as measured:
        try:
            work()
            return measured, True
        except torch.OutOfMemoryError:
            return measured, False


def assert_runs(label: str, work: Callable[[], object], *, cause: str = "") -> None:
    """Under the budget that is in force, `work()` must fit. For answers that lie at the very edge."""
    measured, fitted = _attempt(work)
    if not fitted:
        held, more = format_bytes(measured.peak_bytes), format_bytes(sum(measured.refused_bytes[-1:]))
        raise CheckFailed(f"{label} runs out of memory: it held {held} and asked for {more} more", cause)
    _holds(Figure(f"{label} fits: peak", measured.peak_bytes, room_bytes(), "fits"))


def assert_runs_out(label: str, work: Callable[[], object], *, cause: str = "") -> None:
    """Under the budget that is in force, `work()` must not fit."""
    measured, fitted = _attempt(work)
    if fitted:
        _refuse(Figure(f"{label} fits too: peak", measured.peak_bytes, room_bytes(), "fits"), cause)


def as_number(answer: object, what: str) -> float:
    """An answer that has to be a number, as a plain one: no object gets to decide what it equals."""
    if (number := plain_number(answer)) is None:
        cause = "the function has no `return`" if answer is None else ""
        raise CheckFailed(f"{what} should be a number, but it is {repr(answer)[:80]}", cause)
    return number


def as_count(answer: object, what: str) -> int:
    """An answer that has to be a whole number, 0 or more."""
    number = as_number(answer, what)
    require(number.is_integer() and number >= 0, f"{what} should be a whole number, but it is {number}")
    return int(number)


def assert_bytes(
    label: str,
    answer: object,
    measured_bytes: int,
    *,
    tolerance: float = 0.0,
    cause: str = "",
    mistakes: Mapping[str, float] | None = None,
    too_low: str = "",
    too_high: str = "",
) -> None:
    """Compare a predicted size with a measured one: exactly, or within a share `tolerance` of it."""
    number = as_number(answer, label)
    figure = Figure(label, round(number), measured_bytes, "equal", tolerance)
    if _holds(figure):
        return
    slip = causes.of_size(number, measured_bytes, tolerance)
    by_sign = too_low if number < measured_bytes else too_high
    seen = _mistake(figure, mistakes) or (_both(slip, cause) if slip else by_sign or cause)
    distance = "" if slip and slip in seen else causes.distance(number, measured_bytes)
    raise CheckFailed(_both(str(figure), distance), seen, figure=figure)


def _both(first: str, second: str) -> str:
    return "; ".join(filter(None, [first, second])).replace("?; ", "? ")


def assert_close(
    label: str,
    actual: Any,
    expected: Any,
    *,
    tolerance: float = 1e-6,
    cause: str = "",
    mistakes: Mapping[str, Any] | None = None,
) -> None:
    """Compare tensors, or lists or dicts of them. The error is a share of each expected tensor's norm.

    A value in `mistakes` may be a function of no arguments, which is called only after a failure.
    """
    for difference in differences(label, actual, expected, tolerance):
        if not difference.message:
            observations.note("close", label, difference.error, difference.scale, tolerance)
            continue
        for mistake, value in (mistakes or {}).items():
            others = differences(label, actual, value() if callable(value) else value, tolerance)
            if not any(other.message for other in others):
                raise CheckFailed(difference.message, mistake)
        raise CheckFailed(difference.message, _both(difference.cause, cause))
