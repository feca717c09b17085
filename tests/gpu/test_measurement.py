"""measure, budget and the assertions on them. The same bytes are expected of every card."""

import pytest
import torch
from torch import nn

from willitfit import (
    CheckFailed,
    GiB,
    MiB,
    WillItFitError,
    assert_fits,
    assert_held,
    assert_peak,
    budget,
    checks,
    measure,
    sizes_only,
)
from willitfit.measuring.budgets import CapLifted, CardTooSmall

pytestmark = pytest.mark.gpu


def block(size_bytes):
    return torch.empty(size_bytes, dtype=torch.uint8, device="cuda")


def test_peak_and_held_are_exact_growth():
    before = block(30 * MiB)
    with measure() as m:
        kept = block(1)
        block(64 * MiB)
    assert (m.peak_bytes, m.held_bytes) == (64 * MiB + 512, 512)
    with measure() as m:
        del before, kept
    assert (m.peak_bytes, m.held_bytes) == (0, -30 * MiB - 512)


def test_figures_cannot_be_read_too_early():
    with measure() as m, pytest.raises(WillItFitError, match="after the `with measure"):
        assert_peak(m, 1 * GiB)


def test_figures_survive_an_exception():
    with pytest.raises(ZeroDivisionError), measure() as m:
        _ = block(20 * MiB), 1 / 0
    assert m.peak_bytes == 20 * MiB


@pytest.mark.parametrize(
    "reset", [torch.cuda.reset_peak_memory_stats, torch.accelerator.reset_peak_memory_stats]
)
def test_a_reset_hides_nothing(reset):
    with measure() as m:
        block(40 * MiB)
        reset()
    assert m.peak_bytes == 40 * MiB


def test_measurements_and_budgets_nest():
    with measure() as outer:
        block(100 * MiB)
        pin = block(2 * MiB)  # sits in the cached 100 MiB segment, and leaves a 98 MiB hole
        with budget(50 * MiB), measure() as inner:
            block(20 * MiB)
        del pin
    assert (outer.peak_bytes, outer.held_bytes, inner.peak_bytes) == (100 * MiB, 0, 20 * MiB)


def cached_block():
    block(700 * MiB)


def pinned_segments():
    survivors = []
    for hole_bytes in (300 * MiB, 5 * MiB + MiB // 2, 11 * MiB):
        torch.cuda.empty_cache()
        block(hole_bytes + 12 * MiB)
        survivors += [block(12 * MiB), block(700)]
    return survivors


def garbage():
    cycle = [block(200 * MiB)]
    cycle.append(cycle)


def training_step():
    with sizes_only():
        model = nn.Sequential(*(nn.Linear(1200, 1200, device="cuda") for _ in range(4)))
        model(torch.ones(2300, 1200, device="cuda")).sum().backward()


def layers_that_fit():
    layers = []
    with pytest.raises(torch.OutOfMemoryError):
        while True:
            layers.append(block(1200 * 1200 * 4))
    return len(layers)


def test_the_same_figures_whatever_ran_before():
    results = set()
    for history in (list, cached_block, pinned_segments, garbage, training_step):
        survivors = history()
        with measure() as m:
            training_step()
        with budget(200 * MiB):
            results.add((m.peak_bytes, m.held_bytes, layers_that_fit()))
        del survivors
    assert len(results) == 1
    assert results.pop()[1:] == (0, 30)  # ten segments of 20 MiB, three layers in each


def test_a_budget_is_exact_and_ends_with_its_block():
    with budget("64MiB"), measure() as m:
        block(64 * MiB)
        with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate 66.00 MiB"):
            block(66 * MiB)
    assert m.refused_bytes == [66 * MiB]
    assert torch.cuda.get_per_process_memory_fraction() == 1.0


def test_an_inner_budget_cannot_widen_an_outer_one():
    with budget(20 * MiB), budget(1 * GiB), pytest.raises(torch.OutOfMemoryError):
        block(40 * MiB)


def test_lifting_the_cap_is_noticed_even_when_it_is_put_back():
    with pytest.raises(CapLifted, match="reserved 40.00 MiB, budget 20.00 MiB"), budget(20 * MiB):
        cap = torch.cuda.get_per_process_memory_fraction()
        torch.cuda.set_per_process_memory_fraction(1.0)
        block(40 * MiB)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction(cap)


def test_a_budget_larger_than_the_card_is_refused():
    with pytest.raises(CardTooSmall), budget("100TiB"):
        pass


@pytest.mark.parametrize("size", [0, -1, float("nan"), float("inf"), "lots", "1,5GiB", True, None])
def test_a_budget_needs_a_size(size):
    with pytest.raises(WillItFitError, match="is not a size"), budget(size):
        pass


def test_a_budget_past_any_size_is_refused():
    with pytest.raises(CardTooSmall, match="more than a yobibyte"), budget(10**400):
        pass


def test_assertions_speak_plainly():
    with measure() as m:
        kept = block(1454 * MiB)
    del kept
    assert_peak(m, 1454 * MiB)
    with pytest.raises(CheckFailed, match=r"^peak 1\.42 GiB, budget 1\.00 GiB$"):
        assert_peak(m, "1GiB")
    with pytest.raises(
        CheckFailed, match="held 1,524,629,504 B, budget 1,524,629,503 B\nLikely cause: a leak"
    ):
        assert_held(m, 1454 * MiB - 1, cause="a leak")


def test_assert_fits():
    with assert_fits(40 * MiB):
        block(40 * MiB)
    with pytest.raises(CheckFailed, match="at least 60.00 MiB, budget 40.00 MiB"), assert_fits(40 * MiB):
        _ = block(30 * MiB), block(30 * MiB)
    with pytest.raises(CheckFailed, match="refused nothing"), assert_fits(40 * MiB):
        raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize(
    "actual",
    [None, 1.0, torch.ones(3), torch.full((2,), float("nan")), torch.tensor([1.0, 1.001]), [torch.ones(2)]],
)
def test_assert_close_is_not_fooled(actual):
    checks.assert_close("values", torch.ones(2, device="cuda"), torch.ones(2))
    with pytest.raises(CheckFailed):
        checks.assert_close("values", actual, torch.ones(2))
