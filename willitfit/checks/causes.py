"""Says what is wrong with a number or a tensor, from the number or the tensor alone."""

import math

import torch

from ..units import GiB, KiB, MiB

# The measured size divided by the answer, and the slip that gives that ratio.
_SLIPS = {
    4: "elements, not bytes?",
    1 / 8: "bits, not bytes?",
    KiB: "KiB, not bytes?",
    MiB: "MiB, not bytes?",
    GiB: "GiB, not bytes?",
    10**6: "MB, not bytes?",
    10**9: "GB, not bytes?",
}
_LOOSEST_MATCH = 0.02


def distance(answer: float, truth: float) -> str:
    """Such as "12% too small" or "4 times too large". Nothing where a ratio has no meaning."""
    if answer <= 0 or truth <= 0:
        return ""
    way = "too small" if answer < truth else "too large"
    times = max(answer, truth) / min(answer, truth)
    if times >= 1.95:
        return f"{times:,.0f} times {way}" if times >= 100 else f"{times:.3g} times {way}"
    return f"{100 * abs(answer - truth) / truth:.2g}% {way}"


def of_size(answer: float, truth: float, tolerance: float) -> str:
    """A slip of units, if correcting it would make the answer right."""
    if answer > 0 and truth > 0:
        for ratio, slip in _SLIPS.items():
            if math.isclose(answer * ratio, truth, rel_tol=min(tolerance, _LOOSEST_MATCH) + 1e-9):
                return f"{distance(1, ratio)}: {slip}"
    if answer < 0 < truth:
        return "the answer is negative: is a subtraction the wrong way round?"
    return ""


def of_shape(actual: torch.Size, expected: torch.Size) -> str:
    if [size for size in actual if size != 1] == [size for size in expected if size != 1]:
        return "the shapes differ only by a dimension of size 1"
    if sorted(actual) == sorted(expected):
        return "the dimensions are in another order"
    if len(actual) == len(expected) and actual[1:] == expected[1:]:
        return f"there are {actual[0]:,} rows where there should be {expected[0]:,}"
    return ""


def of_values(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> str:
    """A pattern in the error of two float64 tensors of one shape."""
    actual, expected = actual.flatten(), expected.flatten()
    if not actual.isfinite().all():
        return "some values are NaN or infinite"
    if not expected.any():
        return ""
    if not actual.any():
        return "every value is zero"
    if len(expected) < 3:  # any number is a multiple of any other
        return ""
    allowed = min(max(tolerance, 1e-6), _LOOSEST_MATCH)
    factor = (actual @ expected / (expected @ expected)).item()
    if (actual - factor * expected).norm() <= allowed * actual.norm():
        if math.isclose(factor, -1, rel_tol=allowed):
            return "the values are right but for their sign"
        return f"every value is {factor:.4g} times what it should be"
    if (actual.sort().values - expected.sort().values).norm() <= 1e-6 * expected.norm():
        return "the values are right, but in another order"
    return ""
