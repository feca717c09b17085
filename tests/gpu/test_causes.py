"""A failed comparison names a cause only if what was seen points to it."""

import pytest
import torch

from willitfit import CheckFailed, MiB, checks

pytestmark = pytest.mark.gpu
TRUTH = 96 * MiB
EXPECTED = torch.tensor([[1.0, 5.0, 2.0], [7.0, 3.0, 9.0]])


def failure_of(assertion, *args, **kwargs):
    with pytest.raises(CheckFailed) as failure:
        assertion("it", *args, **kwargs)
    return failure.value


@pytest.mark.parametrize(
    ("answer", "ending", "cause"),
    [
        (TRUTH / 4, "passes)", "4 times too small: elements, not bytes?"),
        (TRUTH * 8, "passes)", "8 times too large: bits, not bytes?"),
        (96, "passes)", "1,048,576 times too small: MiB, not bytes?"),
        (TRUTH / 2, "; 2 times too small", ""),
        (TRUTH * 1.3, "; 30% too large", ""),
        (0, "passes)", ""),
    ],
)
def test_a_size_is_explained_by_its_ratio_or_not_at_all(answer, ending, cause):
    failure = failure_of(checks.assert_bytes, answer, TRUTH, tolerance=0.02)
    assert failure.message.endswith(ending) and failure.cause == cause


@pytest.mark.parametrize(("share", "cause"), [(0.25, "no state"), (0.6, "low"), (1.2, "high")])
def test_a_mistake_is_named_only_for_its_own_figure(share, cause):
    options = {"mistakes": {"no state": TRUTH / 4}, "too_low": "low", "too_high": "high"}
    assert failure_of(checks.assert_bytes, share * TRUTH, TRUTH, **options).cause == cause


@pytest.mark.parametrize(("share", "cause"), [(2.02, "a copy"), (3, "")])
def test_a_budget_can_name_a_mistake_too(share, cause):
    failure = failure_of(checks.assert_at_most, int(share * TRUTH), TRUTH, mistakes={"a copy": 2 * TRUTH})
    assert failure.cause == cause


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (EXPECTED * 32, "every value is 32 times what it should be"),
        (-EXPECTED, "the values are right but for their sign"),
        (EXPECTED * 0, "every value is zero"),
        (EXPECTED / 0, "some values are NaN or infinite"),
        (EXPECTED.flip(0), "the values are right, but in another order"),
        (EXPECTED.T, "the dimensions are in another order"),
        (EXPECTED[None], "the shapes differ only by a dimension of size 1"),
        (EXPECTED.repeat(2, 1), "there are 4 rows where there should be 2"),
        (EXPECTED + 1, "old values were kept"),
        (EXPECTED.square(), ""),
        (None, ""),
    ],
)
def test_values_are_explained_by_their_pattern_or_not_at_all(answer, cause):
    mistakes = {"old values were kept": lambda: [EXPECTED + 1]}
    assert failure_of(checks.assert_close, [answer], [EXPECTED], mistakes=mistakes).cause == cause
