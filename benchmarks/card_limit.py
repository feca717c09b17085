"""Does a virtual card end on the batch size that a real one did? docs/fidelity.md has the results.

timm (huggingface/pytorch-image-models) publishes the batch size at which each of its models ran, after
stepping down from 1,024 at every error. This replays that procedure. It needs a table from timm's repository,
such as `results/benchmark-infer-amp-nchw-pt291-cu128-4090.csv`, and timm 1.0.24, which is of the same date:

    python benchmarks/card_limit.py TABLE.csv --fast-norm --reparam --verdicts

The table comes from torch 2.9.1, whose autocast kept its float16 copies of the weights in inference mode.
Later releases keep them only under `no_grad` (pytorch/pytorch#165068), so that is what the replay uses.
"""

import argparse
import copy
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from timm_table import FIRST_BATCH, Row, draw, parser_for, trials_of

import willitfit
from willitfit._support.forks import ChildFailed, in_child
from willitfit.run.job import Job
from willitfit.run.questions.required_memory import with_room
from willitfit.run.questions.settled_trials import SettledTrials
from willitfit.run.report.margin import is_near_miss
from willitfit.units import format_bytes

TARGET_SHARE = 0.8
BATCHES = sorted({1, *(factor * 2**power for factor in (2, 3) for power in range(9)), FIRST_BATCH})[::-1]
MOST_PASSES = 50  # timm's ten to warm up, and forty that it times
FLATLY_WRONG = "WRONG, AND NOT TIGHT"


@dataclass
class Attempt:
    batch: int
    passes: int = 0  # that were finished
    peak_bytes: int = 0
    error: str = ""

    def __str__(self) -> str:
        outcome = f"failed in pass {self.passes + 1}" if self.error else "ran"
        return f"{self.batch} {outcome}, with a peak of {format_bytes(self.peak_bytes)}. {self.error}"


def step_down(row: Row, args: argparse.Namespace) -> Iterator[Attempt]:
    """In timm's order, which decides what the cache holds: it empties the cache and loads the model again
    while the last attempt's model and images are still alive."""
    import torch
    from timm_job import blank_model

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    blank = blank_model(row.name, fast_norm=args.fast_norm, reparam=args.reparam).eval()
    with willitfit.sizes_only():
        for batch in BATCHES:
            attempt = Attempt(batch)
            try:
                torch.cuda.empty_cache()
                held = [copy.deepcopy(blank).to_empty(device="cuda")]
                torch.cuda.reset_peak_memory_stats()
                with torch.no_grad():
                    held.append(torch.randn(batch, 3, row.side, row.side, device="cuda"))
                    run_passes(*held, attempt)
            except RuntimeError as error:
                attempt.error = str(error).splitlines()[0].partition(" If reserved but")[0]
            attempt.peak_bytes = torch.cuda.max_memory_allocated()
            yield attempt
            if not attempt.error:
                return


def run_passes(model: Any, images: Any, attempt: Attempt) -> None:
    """Once a pass leaves the allocator's blocks as it found them, every later one will do the same."""
    import torch

    seen = []
    while attempt.passes < MOST_PASSES:
        with torch.autocast("cuda"):
            model(images)
        attempt.passes += 1
        segments = sorted(torch.cuda.memory_snapshot(), key=lambda segment: segment["address"])
        layout = [[(block["size"], block["state"]) for block in each["blocks"]] for each in segments]
        if layout in seen:
            return
        seen.append(layout)


def replay(rows: list[Row], args: argparse.Namespace) -> bool:
    """Everything that can be done before CUDA starts is done once, and each model gets a fork."""
    willitfit.setup(args.gpu, quiet=True)
    from timm_job import blank_model

    blank_model("test_vit", fast_norm=False, reparam=False)  # the first meta tensors import much of torch
    ends = {}
    for row in rows:
        try:
            attempts = list(in_child("fork", partial(step_down, row, args), None))
        except ChildFailed as failure:
            print(f"{row.name}: no result, which counts as a miss: {failure}", flush=True)
            continue
        ends[row] = 0 if attempts[-1].error else attempts[-1].batch
        print(f"{row.name} at {row.side} pixels: real {row.batch}, virtual {ends[row]}", flush=True)
        if ends[row] != row.batch:
            for attempt in attempts:
                if attempt.batch <= max(ends[row], row.batch):
                    print(f"    {attempt}", flush=True)
    same = sum(end == row.batch for row, end in ends.items())
    above = sum(end > row.batch for row, end in ends.items())
    print(
        f"\nOf {len(rows)} families, the virtual {args.gpu} ended on the real batch for {same}, "
        f"above it for {above} and below it for {len(ends) - same - above}."
    )
    return same >= TARGET_SHARE * len(rows)


def judge(job: Job, really_ran: bool, trials: SettledTrials) -> str:
    """How the verdict of `willitfit run` on one batch compares with what happened."""
    run = trials.run("", job)
    if run.fits is None:
        reading = "no verdict"
    elif run.fits == really_ran:
        reading = "right, and tight" if run.tight else "right"
    else:
        is_tight = run.tight if run.fits else is_near_miss(run, trials.run("", with_room(job)))
        reading = "wrong, and tight" if is_tight else FLATLY_WRONG
    if not reading.startswith("right"):
        print(f"{' '.join(job.arguments[:3])}: {reading}. {run.verdict}", flush=True)
    return reading


def ask_run(rows: list[Row], args: argparse.Namespace) -> bool:
    """Ask about both batches of which the table tells: the one that ran, and the one before, which failed."""
    flags = ["--cudnn-benchmark"]
    flags += [flag for flag, given in (("--fast-norm", args.fast_norm), ("--reparam", args.reparam)) if given]
    ran, failed = Counter[str](), Counter[str]()
    with trials_of(rows[0].job(args.gpu, 1)) as trials:
        for row in rows:
            ran[judge(row.job(args.gpu, row.batch, *flags), True, trials)] += 1
            larger = BATCHES[BATCHES.index(row.batch) - 1]
            failed[judge(row.job(args.gpu, larger, *flags), False, trials)] += 1
    print(f"`willitfit run` on the batches that ran: {dict(ran)}\nOn those that failed: {dict(failed)}")
    return not (ran + failed)[FLATLY_WRONG]


def main() -> int:
    parser = parser_for(__doc__, count=60)
    for flag in ("--fast-norm", "--reparam"):
        parser.add_argument(flag, action="store_true", help="if timm's benchmark.py had it for this table")
    parser.add_argument("--verdicts", action="store_true", help="also ask `willitfit run` about each row")
    args = parser.parse_args()
    rows = draw(args.table, args.seed)[: args.count]
    are_verdicts_sound = not args.verdicts or ask_run(rows, args)
    return not (replay(rows, args) and are_verdicts_sound)


if __name__ == "__main__":
    sys.exit(main())
