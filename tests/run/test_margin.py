"""A verdict is called tight when what is spare is less than what is not known."""

import subprocess
import sys
from dataclasses import replace

import pytest

from willitfit import CARDS
from willitfit.run.report.answers import Needs, Report
from willitfit.run.report.margin import is_near_miss
from willitfit.run.report.run import GpuFigures, Internal, PeakLine, Run
from willitfit.run.report.text import as_text
from willitfit.run.report.verdict import judged

MiB, GiB = 2**20, 2**30


def with_spare(spare_bytes, card="t4", ranks=1, **internal):
    card = CARDS[card]
    peak = card.total_bytes - card.context_bytes - spare_bytes
    run = Run("train.py", f"virtual {card.name}", True, 0, outcome="completed", used_gpu=True, ranks=ranks)
    run = replace(run, total_bytes=card.total_bytes, peak_allocated_bytes=peak, peak_reserved_bytes=peak)
    lines = [PeakLine("train.py", 1, "", "activations", 2 * GiB, 2, "")]
    gpus = [GpuFigures(0, peak, peak, 0, {})]
    run = replace(run, peak_split_bytes={"parameters": peak - 2 * GiB, "activations": 2 * GiB})
    return judged(replace(run, gpus=gpus, lines=lines, internal=Internal(card=card, **internal)))


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"card": "a10"}, "CUDA context"),
        ({"ranks": 8}, "NCCL's buffers"),
        ({"unknown_workspaces": ["ffts"]}, "a missing workspace"),
        ({"unknown_workspaces": ["trials"]}, "cudnn.benchmark"),
        ({"had_alloc_retries": True}, "placement"),
        ({"unsettled_bytes": GiB}, "fragmentation"),
    ],
)
def test_each_unknown_makes_a_small_margin_tight(facts, cause):
    assert not with_spare(400 * MiB).tight and not with_spare(4 * GiB, **facts).tight
    run = with_spare(400 * MiB, **facts)
    assert run.fits and run.tight and cause in run.verdict
    assert "tight" in as_text(Report(run)).splitlines()[2]


# On a T4 the first four blocks just fit in the cache, and the kept one reuses the first one's segment. On a
# slightly smaller card the cache is emptied for the fourth, whose segment the kept block then pins.
LUCKY = """
    import torch
    {}
    def block(mib):
        return torch.empty(mib * 2**20, dtype=torch.uint8, device="cuda")
    for mib in (100, 4000, 4600, 6000):
        block(mib)
    kept = block(100)
    block(9000)
"""
SMALLER = ("--memory", str(CARDS["t4"].total_bytes - 200 * MiB))


def test_a_fit_that_rests_on_a_lucky_placement_is_tight_with_a_third_of_the_card_spare(run):
    assert run(LUCKY.format(""), *SMALLER).report["fits"] is False
    ran = run(LUCKY.format(""))
    assert ran.report["peak_allocated_bytes"] < 2 / 3 * ran.report["total_bytes"]
    assert (ran.report["fits"], ran.report["tight"]) == (True, True) and ran.says("expandable_segments:True")


def test_expandable_segments_need_no_such_luck(run):
    source = LUCKY.format("torch._C._accelerator_setAllocatorSettings('expandable_segments:True')")
    source += "    block(12_000)"
    for ran in run(source), run(source, *SMALLER):
        assert (ran.report["fits"], ran.report["tight"]) == (True, False) and not ran.says("expandable_seg")


def test_a_failure_is_tight_only_if_the_tensors_would_fit():
    run = judged(replace(with_spare(GiB), outcome="out of memory"))
    assert is_near_miss(run, with_spare(GiB)) and not is_near_miss(run, with_spare(-GiB))
    report = Report(run, Needs(is_near_miss=True)).as_json()
    assert (report["fits"], report["tight"]) == (False, True) and "but it is tight" in report["verdict"]


def test_an_rnn_that_cudnn_cannot_size_gets_a_flat_verdict_only_far_from_the_limit(run):
    source = "import torch, willitfit.virtual.dispatch.cudnn as cudnn; cudnn.can_size_rnns = lambda: False\n"
    source += "torch.nn.LSTM(128, 1024).cuda()(torch.ones(20, {}, 128, device='cuda'))"
    small, near, over = (run(source.format(batch), "--sizes-only").report for batch in (8, 12_000, 40_000))
    assert (small["fits"], small["tight"]) == (True, False) and "RNN" in small["verdict"]
    assert (near["fits"], near["tight"]) == (True, True)
    assert (over["fits"], over["outcome"]) == (None, "out of memory")


@pytest.mark.slow
def test_a_recommended_card_leaves_the_margin(run):
    size_bytes = CARDS["a10"].total_bytes - CARDS["a10"].context_bytes - 300 * MiB
    ran = run(f"import torch; torch.empty({size_bytes}, dtype=torch.uint8, device='cuda')", again=True)
    assert ran.report["smallest_cards"] and "a10" not in ran.report["smallest_cards"]
    assert ran.says("but that is tight")


def test_a_report_passes_no_escape_codes_to_the_terminal():
    run = with_spare(GiB, output="\x1b[31mred\x1b[0m\r\x1b]0;title\x07")
    run = replace(run, notes=["\x1b[2J"], lines=[PeakLine("\x9b1m.py", 1, "x  # \x1b[1A", "other", 1, 1, "")])
    text = as_text(Report(run))
    assert all(letter.isprintable() for letter in text.replace("\n", "")) and "\nred " in text


def test_a_report_needs_no_torch():
    code = "import sys, willitfit.run.report.files; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
