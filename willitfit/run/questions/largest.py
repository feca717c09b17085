"""`--largest`: the greatest whole number, in place of `{}`, with which the script fits."""

import dataclasses
import math
from collections.abc import Callable

from ...units import format_bytes
from ..job import Job
from ..report.answers import LargestValue, Report, ValueRun
from ..report.margin import margin_of
from ..report.run import Run
from ..report.verdict import remark
from .settled_trials import SettledTrials

PLACE = "{}"
# A script may refuse the first few: batch norm needs two samples, and a width must divide among heads.
FIRST_VALUES = (1, 2, 4, 8, 16, 32, 64, 96, 128, 224, 256, 384, 512, 768, 1024)
LEAP = 16  # a value is never more than this many times one that fits, which protects the host
HIGHEST, HIGHEST_IF_LEVEL = 2**40, 2**20
SAFE_TRIES, SAFE_WITHIN = 5, 0.05  # a safe value this near to a tight one is good enough


class _ValueSearch:
    """`low` fits and `high` does not. They close in until they are neighbours, or a run has no verdict."""

    def __init__(self, run: Callable[[int], Run], budget_bytes: int | None) -> None:
        self._run, self._budget_bytes = run, budget_bytes
        self.runs: dict[int, Run] = {}
        self.low, self.high, self._stride = 0, 0, 1
        self.doubt: Run | None = None

    def search(self) -> None:
        for stride in FIRST_VALUES:
            self.high = 0
            self._try(stride)
            if self.doubt or self.runs[stride].outcome != "failed":
                break
        if not self.low:
            return
        least_rise = self._stride = stride
        while not (self.high or self.doubt or self._is_endless()):
            value = min(max(self._foreseen(), self.low + least_rise), LEAP * self.low)
            least_rise = 2 * least_rise if value == self.low + least_rise else stride
            self._try(value // stride * stride)
        # The first value that fails is mostly one foreseen from allocated bytes, and so a little too high.
        share = 7 / 8
        for unit in (stride, 1):
            while self.high - self.low > unit and not self.doubt:
                self._try(self.low + max(1, int(share * (self.high - self.low) / unit)) * unit)
                share = 1 / 2

    def safe_value(self) -> int | None:
        """A value that was run and is not tight, near the least one above it that is."""
        for _ in range(SAFE_TRIES):
            safe = self._highest_safe() or 0
            tight = min((value for value, _ in self._fitting() if value > safe), default=safe)
            if tight - safe <= SAFE_WITHIN * tight:
                break
            short_bytes = -margin_of(self.runs[tight]).slack_bytes
            ample_bytes = margin_of(self.runs[safe]).slack_bytes if safe else self.runs[tight].room_bytes
            # A little below where the line between the two crosses zero. The margin leaps once the allocator
            # has to give its cache back, and that line would then lead far too low, so halve instead.
            share = min(1.25 * short_bytes / (short_bytes + ample_bytes), 0.5)
            value = (tight - math.ceil(share * (tight - safe))) // self._stride * self._stride
            if value <= safe or value in self.runs:
                break
            self.runs[value] = self._run(value)
        return self._highest_safe()

    def _highest_safe(self) -> int | None:
        return max((value for value, _ in self._fitting() if not self.runs[value].tight), default=None)

    def _try(self, value: int) -> None:
        run = self.runs[value] = self._run(value)
        was_cut_off = run.exit_status < 0
        if was_cut_off or (run.fits is None and run.outcome != "failed"):
            self.doubt = run
        elif run.meets(self._budget_bytes):
            self.low = value
        else:
            self.high = value

    def _fitting(self) -> list[tuple[int, int]]:
        runs = sorted(self.runs.items())
        return [(value, run.peak_allocated_bytes) for value, run in runs if run.meets(self._budget_bytes)]

    def _foreseen(self) -> int:
        """The first value past the room, on the line through the last two peaks."""
        if len(fitting := self._fitting()) < 2:
            return 4 * self.low
        (before, before_bytes), (last, last_bytes) = fitting[-2:]
        if last_bytes <= before_bytes:
            return HIGHEST
        limit_bytes = min(self.runs[last].room_bytes, self._budget_bytes or HIGHEST)
        return last + 1 + (limit_bytes - last_bytes) * (last - before) // (last_bytes - before_bytes)

    def _is_endless(self) -> bool:
        peaks_bytes = [peak_bytes for _, peak_bytes in self._fitting()]
        is_level = len(peaks_bytes) > 1 and peaks_bytes[-1] <= peaks_bytes[-2]
        return self.low >= (HIGHEST_IF_LEVEL if is_level else HIGHEST)


def filled(job: Job, value: int | None) -> tuple[str, ...]:
    """The job's arguments, with `value` in each place."""
    return (
        job.arguments if value is None else tuple(each.replace(PLACE, str(value)) for each in job.arguments)
    )


def find_largest(job: Job, trials: SettledTrials, budget_bytes: int | None) -> Report:
    """The report of the largest value that fits, or of the run that ended the search."""

    def run(value: int, *, is_final: bool = False) -> Run:
        trial = job if is_final else dataclasses.replace(job, snapshot=None, plot=False)
        return trials.run(f"with {value:,}", dataclasses.replace(trial, arguments=filled(job, value)))

    search = _ValueSearch(run, budget_bytes)
    search.search()
    low, high, runs = search.low, search.high, search.runs
    is_found = bool(low and high) and not search.doubt
    last = next(reversed(runs))
    safe = search.safe_value() if is_found else None
    shown = low if low and not search.doubt else last
    if not low and runs[last].outcome == "failed":
        shown = FIRST_VALUES[0]
    final = run(shown, is_final=True) if job.plot or job.snapshot else runs[shown]
    within = f" on {final.internal.card_words}"
    within += f" within {format_bytes(budget_bytes)}" if budget_bytes else ""
    sentences = [f"With {shown:,}, whose figures are below: {final.verdict}"]
    if is_found:
        verdict, after = f"The largest value that fits{within} is {low:,}", runs[high]
        if safe == low:
            verdict += "."
        else:
            verdict += ", but it is tight. " + (f"A safe value is {safe:,}." if safe else "No value is safe.")
        why = f"its peak is {format_bytes(after.peak_allocated_bytes)}." if after.fits else after.verdict
        sentences.append(f"With {high:,}: {why}")
        if after.outcome == "failed":
            sentences.append("An error of the script sets that limit, and not memory.")
    elif search.doubt:
        known = f", though {low:,} fits" if low else ""
        verdict = f"The largest value is not known{known}."
    elif low:
        verdict = f"No value is too large: {low:,} still fits. Does memory depend on this argument?"
    elif final.outcome == "failed":
        verdict = f"The script failed with each value that was tried, from 1 to {last:,}."
    else:
        verdict = f"No value fits{within}, not even {last:,}."
    rows = [
        ValueRun(value, each.fits, each.peak_allocated_bytes, each.verdict, each.tight, remark(each))
        for value, each in sorted(runs.items())
    ]
    answer = LargestValue(
        verdict, low if is_found else None, safe, rows, sentences, list(job.arguments), job.command
    )
    return Report(final, largest=answer)
