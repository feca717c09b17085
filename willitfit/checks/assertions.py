"""Assertions on GPU memory, and on results, that fail in plain words."""

import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ..device import values_skipped
from ..errors import WillItFitError
from ..measuring.budgets import budget, room_bytes
from ..measuring.measurement import Measurement, measure
from ..units import format_bytes, parse_bytes

Relation = Literal["at most", "at least", "equal", "fits"]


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

    def __str__(self) -> str:
        parts = [("", self.message), ("Likely cause: ", self.cause), ("Read: ", self.section)]
        return "\n".join(title + text for title, text in parts if text)

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback through our code."""
        return f"✗ {self}".splitlines()


recorded: list[Figure] | None = None  # while a lab's check runs, each comparison is added here
cap_scale = 1.0  # `willitfit verify` moves the cap of `assert_fits`, to show that no verdict is a near thing


def require(condition: object, message: str, *, cause: str = "") -> None:
    """Fail with `message` unless `condition` holds."""
    if not condition:
        raise CheckFailed(message, cause)


def _judge(figure: Figure, holds: bool, cause: str) -> None:
    if recorded is not None:
        recorded.append(figure)
    if not holds:
        raise CheckFailed(str(figure), cause, figure=figure)


def assert_at_most(label: str, measured_bytes: int, budget_bytes: float | str, *, cause: str = "") -> None:
    """Fail if a size that you measured is over its budget."""
    limit_bytes = parse_bytes(budget_bytes) if budget_bytes else 0
    _judge(Figure(label, measured_bytes, limit_bytes, "at most"), measured_bytes <= limit_bytes, cause)


def assert_at_least(label: str, measured_bytes: int, least_bytes: float, *, cause: str = "") -> None:
    """Doing nothing needs no memory. A floor shows that the work was done, and on the GPU."""
    _judge(Figure(label, measured_bytes, int(least_bytes), "at least"), measured_bytes >= least_bytes, cause)


def assert_peak(measured: Measurement, budget_bytes: float | str, *, cause: str = "") -> None:
    """Fail with, say, "peak 1.42 GiB, budget 1.00 GiB" if the measured block needed more than that."""
    assert_at_most("peak", measured.peak_bytes, budget_bytes, cause=cause)


def assert_held(measured: Measurement, budget_bytes: float | str, *, cause: str = "") -> None:
    """Fail if the measured block left more than `budget_bytes` allocated."""
    assert_at_most("held", measured.held_bytes, budget_bytes, cause=cause)


@contextmanager
def assert_fits(budget_bytes: float | str, *, cause: str = "") -> Iterator[Measurement]:
    """Run a block under `budget(budget_bytes)`, and fail if it ends in an out-of-memory error."""
    limit_bytes = parse_bytes(budget_bytes)
    ran_out = False
    with budget(limit_bytes * cap_scale), measure() as measured:
        try:
            yield measured
        except torch.OutOfMemoryError:
            ran_out = True
    if not ran_out:
        _judge(Figure("peak", measured.peak_bytes, limit_bytes, "fits"), True, cause)
        return
    require(measured.refused_bytes, "an OutOfMemoryError was raised, but the allocator refused nothing")
    wanted_bytes = measured.peak_reserved_bytes + measured.refused_bytes[-1]
    _judge(Figure("out of memory: asked for at least", wanted_bytes, limit_bytes, "fits"), False, cause)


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
    _judge(Figure(f"{label} fits: peak", measured.peak_bytes, room_bytes(), "fits"), True, cause)


def assert_runs_out(label: str, work: Callable[[], object], *, cause: str = "") -> None:
    """Under the budget that is in force, `work()` must not fit."""
    measured, fitted = _attempt(work)
    if fitted:
        _judge(Figure(f"{label} fits too: peak", measured.peak_bytes, room_bytes(), "fits"), False, cause)


def as_number(answer: object, what: str) -> float:
    """An answer that has to be a number, as a plain one: no object gets to decide what it equals."""
    if isinstance(answer, torch.Tensor) and answer.numel() == 1:
        answer = answer.item()
    if isinstance(answer, bool) or not isinstance(answer, numbers.Real) or not math.isfinite(answer):
        cause = "the function has no `return`" if answer is None else ""
        raise CheckFailed(f"{what} should be a number, but it is {repr(answer)[:80]}", cause)
    return float(answer)


def as_count(answer: object, what: str) -> int:
    """An answer that has to be a whole number, 0 or more."""
    number = as_number(answer, what)
    require(number.is_integer() and number >= 0, f"{what} should be a whole number, but it is {number}")
    return int(number)


def assert_bytes(
    label: str, answer: object, measured_bytes: int, *, tolerance: float = 0.0, cause: str = ""
) -> None:
    """Compare a predicted size with a measured one: exactly, or within a share `tolerance` of it."""
    answer_bytes = round(as_number(answer, label))
    figure = Figure(label, answer_bytes, measured_bytes, "equal", tolerance)
    _judge(figure, abs(answer_bytes - measured_bytes) <= tolerance * abs(measured_bytes), cause)


def assert_close(label: str, actual: Any, expected: Any, *, tolerance: float = 1e-6, cause: str = "") -> None:
    """Compare tensors, or lists or dicts of them. The error is a share of each expected tensor's norm."""
    if isinstance(expected, Mapping):
        require(
            isinstance(actual, Mapping) and set(actual) == set(expected), f"{label}: other keys", cause=cause
        )
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, Sequence):
        same_length = isinstance(actual, Sequence) and len(actual) == len(expected)
        require(same_length, f"{label}: expected {len(expected)} values", cause=cause)
        for one, other in zip(actual, expected, strict=True):
            assert_close(label, one, other, tolerance=tolerance, cause=cause)
        return
    if not isinstance(expected, torch.Tensor):
        actual, expected = (
            torch.tensor(as_number(x, label), dtype=torch.float64) for x in (actual, expected)
        )
    found = "nothing" if actual is None else f"a value of type {type(actual).__name__}"
    require(isinstance(actual, torch.Tensor), f"{label}: expected a tensor, found {found}", cause=cause)
    shapes = f"{label}: shape {tuple(actual.shape)}, expected {tuple(expected.shape)}"
    require(actual.shape == expected.shape, shapes, cause=cause)
    if values_skipped(expected):  # zeros would match zeros
        raise WillItFitError(
            f"{label}: the expected values were never computed, so compare at a smaller size"
        )
    require(not values_skipped(actual), f"{label}: never computed", cause="it comes from sizes_only()")
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error, scale = (actual - expected).norm().item(), expected.norm().item()
    off_by = f"{100 * error / scale:.3g}%" if scale else f"{error:.3g}"
    require(error <= tolerance * scale, f"{label}: off by {off_by} from the plain computation", cause=cause)
