"""Compares an answer's values with the expected ones. No object gets to decide what it equals."""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .._support.comparisons import holds
from ..device import values_skipped
from ..errors import WillItFitError
from . import causes


class Difference(NamedTuple):
    message: str = ""  # empty if the two are close
    cause: str = ""
    error: float = 0.0
    scale: float = 0.0


def plain_number(answer: object) -> float | None:
    if isinstance(answer, torch.Tensor) and answer.numel() == 1:
        answer = answer.item()
    if isinstance(answer, bool) or not isinstance(answer, numbers.Real):
        return None
    return number if math.isfinite(number := float(answer)) else None


def differences(label: str, actual: Any, expected: Any, tolerance: float) -> Iterator[Difference]:
    """One for each tensor or number in `expected`, or one for a list or a dict of the wrong form."""
    if isinstance(expected, Mapping):
        if not isinstance(actual, Mapping):
            yield Difference(f"{label}: expected a dict, found {_kind(actual)}")
        elif odd := set(actual) ^ set(expected):
            yield Difference(f"{label}: other keys, such as {min(map(repr, odd))[:80]}")
        else:
            for key, value in expected.items():
                yield from differences(label, actual[key], value, tolerance)
    elif isinstance(expected, Sequence):
        if isinstance(actual, Sequence) and len(actual) == len(expected):
            for index, value in enumerate(expected):
                yield from differences(label, actual[index], value, tolerance)
        else:
            found = len(actual) if isinstance(actual, Sequence) else _kind(actual)
            yield Difference(f"{label}: expected {len(expected)} values, found {found}")
    elif isinstance(expected, torch.Tensor):
        yield _of_tensors(label, actual, expected, tolerance)
    elif (number := plain_number(actual)) is None:
        yield Difference(f"{label} should be a number, but it is {repr(actual)[:80]}")
    else:
        pair = torch.tensor([number, expected], dtype=torch.float64, device="cpu")
        yield _of_tensors(label, pair[0], pair[1], tolerance)


def _kind(value: object) -> str:
    return "nothing" if value is None else f"a value of type {type(value).__name__}"


def _of_tensors(label: str, actual: Any, expected: torch.Tensor, tolerance: float) -> Difference:
    if type(actual) not in (torch.Tensor, nn.Parameter, type(expected)):  # a subclass can redefine `-`
        return Difference(f"{label}: expected a tensor, found {_kind(actual)}")
    actual, expected = torch.detach(actual), torch.detach(expected)
    if actual.shape != expected.shape:
        message = f"{label}: shape {tuple(actual.shape)}, expected {tuple(expected.shape)}"
        return Difference(message, causes.of_shape(actual.shape, expected.shape))
    if values_skipped(expected):  # zeros would match zeros
        raise WillItFitError(
            f"{label}: the expected values were never computed, so compare at a smaller size"
        )
    if values_skipped(actual):
        return Difference(f"{label}: never computed", "it comes from sizes_only()")
    actual, expected = actual.cpu().double(), expected.cpu().double()
    error, scale = (actual - expected).norm().item(), expected.norm().item()
    if holds("close", error, scale, tolerance):
        return Difference(error=error, scale=scale)
    off_by = f"{100 * error / scale:.3g}%" if scale else f"{error:.3g}"
    how = f"off by {off_by}" if math.isfinite(error) else "different"
    message = f"{label}: {how} from the plain computation"
    return Difference(message, causes.of_values(actual, expected, tolerance))
