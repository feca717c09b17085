"""`--what-if`: runs the unedited script with each change, then looks for a smallest set that fits."""

import dataclasses
from collections.abc import Callable
from itertools import combinations

from ..units import format_bytes
from . import advice, needs
from .job import Job
from .report import Report, Saving, listed
from .trials import Trials

# Those that change least about the training come first, and are preferred among sets of one size.
CHANGES = (
    "expandable segments",
    "no_grad",
    "early zero_grad",
    "fused optimizer",
    "checkpointing",
    "autocast",
)
_ALWAYS_LISTED = ("expandable segments", "fused optimizer", "checkpointing", "autocast")
_NOTICED_SHARE = 0.002


def try_changes(job: Job, trials: Trials, budget_bytes: int | None) -> Report:
    report = whole = trials.run("as it is", job, show_output=True)
    if report.virtual and needs.is_wanted(report):
        whole = needs.add_needed(report, job, trials, asked_steps=job.steps)
        needs.add_smallest_cards(report, whole, dataclasses.replace(job, snapshot=None, plot=False), trials)
    if report.outcome == "failed" or not report.used_gpu:
        report.savings = []
        report.answers.append("No change was tried, as there is no run to compare it with.")
        return report
    whole = report if report.outcome == "completed" else whole
    job = dataclasses.replace(job, snapshot=None, plot=False)
    refusals = {name: why for name in CHANGES if (why := _known_not_to_apply(name, whole))}
    tried = _measure([(name,) for name in CHANGES if name not in refusals], job, trials, whole)
    savings = {saving.change: saving for saving in tried}
    for name, why in refusals.items():
        savings[name] = Saving(name, _whole_peak(whole), report.fits, applies=False, note=why)
    report.savings = [
        savings[name] for name in CHANGES if name in _ALWAYS_LISTED or _saves(savings[name], whole)
    ]
    report.savings.sort(key=lambda saving: (not saving.applies, -(saving.saved_bytes or 0)))
    report.advice = advice.beside_measured_changes(report.advice)
    if not report.meets(budget_bytes):
        _add_smallest_set(report, [each for each in tried if each.applies], job, trials, whole, budget_bytes)
    else:
        report.smallest_set = []
    return report


def _known_not_to_apply(name: str, whole: Report) -> str:
    habits = whole.details.habits
    is_inference = whole.outcome == "completed" and not habits.ran_backward
    if name == "autocast" and habits.used_autocast:
        return "The script uses autocast already."
    if name == "no_grad" and not (is_inference and habits.built_graph):
        return "The script needs its graphs, or saves none."
    if name in ("checkpointing", "early zero_grad", "fused optimizer") and is_inference:
        return "The script runs no backward pass."
    return ""


def _whole_peak(run: Report) -> int | None:
    return run.peak_allocated_bytes if run.outcome == "completed" else None


def _saves(saving: Saving, whole: Report) -> bool:
    if saving.saved_bytes is None:
        return saving.applies and bool(saving.fits)
    return saving.saved_bytes > _NOTICED_SHARE * whole.peak_allocated_bytes


def _jobs(sets: list[tuple[str, ...]], job: Job) -> dict[str, Job]:
    return {" + ".join(names): dataclasses.replace(job, changes=names) for names in sets}


def _measure(sets: list[tuple[str, ...]], job: Job, trials: Trials, whole: Report) -> list[Saving]:
    """The card itself says whether it fits. If it does not, a card with room gives the peak."""
    jobs = _jobs(sets, job)
    runs = trials.run_all(jobs)
    short = [label for label, run in runs.items() if run.virtual and run.outcome == "out of memory"]
    roomy = trials.run_all({f"{label}, with room": needs.with_room(jobs[label]) for label in short})
    return [
        _saving(label, jobs[label].changes, run.fits, roomy.get(f"{label}, with room", run), whole)
        for label, run in runs.items()
    ]


def _saving(label: str, names: tuple[str, ...], fits: bool | None, run: Report, whole: Report) -> Saving:
    details = run.details
    if run.outcome == "failed":
        return Saving(label, None, None, applies=False, note=f"The script fails with it. {run.verdict}")
    if not details.change_code:
        why = details.change_refusals.get(names[0], "The script never came to where it would be made.")
        return Saving(label, _whole_peak(whole), fits, applies=False, note=why)
    code = "\n".join(details.change_code[name] for name in names if name in details.change_code)
    saving = Saving(label, _whole_peak(run), fits, code=code)
    if fits is None:
        saving.note = run.verdict
    if saving.peak_allocated_bytes is None:
        return saving
    saving.peak_reserved_bytes = run.peak_reserved_bytes
    if whole.outcome == "completed":
        saving.saved_bytes = whole.peak_allocated_bytes - run.peak_allocated_bytes
        saving.note = saving.note or _remark(saving.saved_bytes, names, run, whole)
    return saving


def _remark(saved_bytes: int, names: tuple[str, ...], run: Report, whole: Report) -> str:
    noticed_bytes = _NOTICED_SHARE * whole.peak_allocated_bytes
    if names == ("expandable segments",):
        less_bytes = whole.peak_reserved_bytes - run.peak_reserved_bytes
        if less_bytes > noticed_bytes:
            return f"It reserves {format_bytes(less_bytes)} less for the same tensors."
    if saved_bytes < -noticed_bytes:
        return f"It costs memory here: {format_bytes(-saved_bytes)} more."
    if saved_bytes <= noticed_bytes:
        return "By itself it saves nothing at this script's peak."
    return ""


def _add_smallest_set(
    report: Report, singles: list[Saving], job: Job, trials: Trials, whole: Report, budget_bytes: int | None
) -> None:
    def will_do(saving: Saving) -> bool:
        return bool(saving.fits) and (saving.peak_allocated_bytes or 0) <= (budget_bytes or float("inf"))

    def on_the_card(sets: list[tuple[str, ...]]) -> list[Saving]:
        jobs = _jobs(sets, job)
        runs = trials.run_all(jobs)
        return [_saving(label, jobs[label].changes, run.fits, run, whole) for label, run in runs.items()]

    assert report.savings is not None
    names = tuple(saving.change for saving in singles)
    best = next(filter(will_do, singles), None)
    if best is None and len(names) > 1:
        # A change that costs memory by itself may still save some beside the others.
        noticed_bytes = _NOTICED_SHARE * whole.peak_allocated_bytes
        harmless = tuple(each.change for each in singles if (each.saved_bytes or 0) >= -noticed_bytes)
        widest = _measure(list(dict.fromkeys([harmless, names])), job, trials, whole)
        best = next(filter(will_do, widest), None)
        if best:
            best = _narrowed(best, will_do, on_the_card)
        if (
            together := best or min(widest, key=lambda each: each.peak_allocated_bytes or float("inf"))
        ).applies:
            report.savings.append(together)
    if best is None:
        report.answers.append("No set of the changes that were tried is known to make it fit.")
        return
    report.smallest_set = best.change.split(" + ")
    if best not in report.savings:
        report.savings.append(best)
    assert best.peak_allocated_bytes is not None
    peak = format_bytes(best.peak_allocated_bytes)
    report.answers.insert(0, f"It fits with {listed(report.smallest_set)}, at a peak of {peak}.")


def _narrowed(
    wide: Saving, will_do: Callable[[Saving], bool], run: Callable[[list[tuple[str, ...]]], list[Saving]]
) -> Saving:
    """A smallest subset of changes that will do together. None of them will do by itself."""
    names = tuple(wide.change.split(" + "))
    if len(names) < 3:
        return wide
    without = dict(zip(names, run([tuple(n for n in names if n != name) for name in names]), strict=True))
    needed = {name for name, saving in without.items() if not will_do(saving)}
    for size in range(max(2, len(needed)), len(names) - 1):
        sets = [subset for subset in combinations(names, size) if needed <= set(subset)]
        if best := next(filter(will_do, run(sets)), None):
            return best
    return next(filter(will_do, reversed(without.values())), wide)
