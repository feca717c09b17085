"""The virtual GPU against the figures that people printed on real ones."""

from pathlib import Path

import pytest

from willitfit.calibration import replays, tables
from willitfit.calibration.cases import load_cases
from willitfit.machine import find_torch
from willitfit.run.report import CUDNN_SCRATCH
from willitfit.units import MiB

ROOT = Path(__file__).parents[2]
CASES = load_cases(ROOT)


@pytest.fixture(scope="module")
def comparison():
    return replays.replay_published(CASES)


@pytest.fixture
def pinned_torch():
    version = find_torch().version.partition("+")[0]
    if f"torch=={version}" not in (ROOT / "requirements.txt").read_text().split():
        pytest.skip("these figures are given for the pinned torch")
    return version


def test_at_least_173_of_194_figures_are_close(comparison, pinned_torch):
    assert len(comparison.pairs) == 194
    assert sum(pair.close for pair in comparison.pairs) >= 173


def test_every_case_runs_and_every_verdict_agrees(comparison):
    assert comparison.problems == {}
    verdicts = [pair for pair in comparison.pairs if pair.is_verdict]
    assert len(verdicts) == 10 and all(pair.replayed is pair.recorded for pair in verdicts)


def test_the_only_misses_are_those_that_the_docs_explain(comparison, pinned_torch):
    for pair in comparison.misses:
        scratch = pair.title == "cnn_infer_t4_cudnn_scratch" and "peak" in pair.figure and pair.maybe_scratch
        assert scratch or (pair.title, pair.figure) == ("nanogpt_autocast", "peak")


def test_the_docs_have_the_current_table(comparison, pinned_torch):
    table = tables.published(CASES, comparison, pinned_torch)
    assert table in (ROOT / "docs" / "fidelity.md").read_text(), "run `make fidelity`"


def test_the_notice_on_cudnn_s_scratch_gives_the_cases_figures(comparison, pinned_torch):
    peaks = [pair for pair in comparison.pairs if pair.figure.endswith("peak")]
    small = [pair for pair in peaks if pair.title.startswith("cnn_infer")]
    assert f"up to {max(pair.recorded - pair.replayed for pair in small) / MiB:.0f} MiB" in CUDNN_SCRATCH
    assert f"{max(pair.recorded / pair.replayed for pair in small):.1f} times" in CUDNN_SCRATCH
    errors = [
        abs(pair.replayed / pair.recorded - 1) for pair in peaks if pair.title.startswith("resnet50_b256")
    ]
    assert len(errors) == 2 and max(errors) < 0.01
