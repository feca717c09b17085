"""Finds reasons not to believe a kernel that reports a pass.

A student's code shares a process with the test, so the kernel's report may be forged, or may be true but
earned by a trick. We therefore compare it with a clean run: the same test on the lab's own solution, in a
kernel that has run no student's code. The clean run tells us which comparisons the test makes, with which
limits, and roughly how much work a real answer does. Each function here looks for one kind of difference.

A doubt is not proof, so it never gives a zero: it withholds the points until a person has looked. Whatever
the lab's solution does itself raises no doubt, which leaves authors free to ask for unusual things.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from willitfit._support.comparisons import holds
from willitfit.units import MiB, format_bytes

from . import same_code
from .report import MEMORY_KINDS, Doubt, Report

Seen = dict[str, Any]  # an `Observation`, with its `Activity`

# A forward pass alone is a third of a training step. Right answers that recompute less than the
# solution does, or that skip the masked half of attention, do half of its arithmetic or more.
_LEAST_ARITHMETIC = 0.4
_MOST_UNMEASURED = 0.6  # a pass for the accuracy, after training, is half of the forward arithmetic
_MUCH_BYTES = 32 * MiB
_SCALE_DRIFT = 100  # an answer may draw random numbers, and so change the expected values, but not this far


def about(report: Report, clean: Sequence[Report]) -> Iterator[Doubt]:
    """Code that replaces a part of the tests makes even a failure unreliable. Other doubts need a pass."""
    usual = {doubt.reason for doubt in clean[0].unusual}
    unusual = [doubt for doubt in report.unusual if doubt.reason not in usual]
    if replaced := [
        name for name in report.reply.get("replaced", []) if name not in clean[0].reply["replaced"]
    ]:
        line = next((doubt.line for doubt in unusual), answer_line(report))
        yield Doubt(f"the code replaces {', '.join(sorted(set(replaced))[:3])}, which the tests use", line)
    if not report.claims_a_pass:
        return
    for what, line in unusual:
        yield Doubt(f"the tests pass, but the code {what}, so their result cannot be confirmed", line)
    for reason in other_figures(report, clean):
        yield Doubt(reason, answer_line(report))
    for look in (same_code.doubts, _less_work, _work_after_the_cut, _memory_from_before):
        yield from look(report, clean[0])


def answer_line(report: Report) -> str:
    """The line to show when no single one is to blame: the last definition, which is usually the answer."""
    for statement in reversed(report.statements):
        if start := re.search(r"(?m)^(def|class) ", statement.source):
            below = statement.source.count("\n", 0, start.start())
            return report.line(f"<cell {statement.cell}>", statement.line + below)
    return "".join(report.line(f"<cell {each.cell}>", each.line) for each in report.statements[-1:])


def _by_place(report: Report) -> dict[tuple[int, str, str], list[Seen]]:
    places = defaultdict(list)
    for call, outcome in enumerate(report.outcomes):
        for seen in outcome["seen"]:
            places[call, seen["place"], seen["kind"]].append(seen)
    return places


def other_figures(report: Report, clean: Sequence[Report]) -> Iterator[str]:
    """Make each comparison again, with the clean run's limit or true figure.

    If two clean runs differ on a figure, the test draws it at random, and we have to use the report's own.
    """
    if len(report.outcomes) != len(clean[0].outcomes):
        yield f"the test made {len(report.outcomes)} checks, and {len(clean[0].outcomes)} in a clean run"
    theirs, ours, again = _by_place(report), _by_place(clean[0]), _by_place(clean[-1])
    for key in theirs | ours:
        kind = key[2]
        if kind == "refused":
            if key not in ours:
                yield f"a check failed and the test went on ({theirs[key][0]['label'][:200]})"
            continue
        if key not in theirs and kind != "fits":
            yield f"the test left out a comparison that a clean run makes ({ours[key][0]['label']})"
        for index, seen in enumerate(theirs[key]):
            known = [runs[key][index] for runs in (ours, again) if index < len(runs.get(key, []))]
            true = known[0] if len(known) == 2 and known[0]["expected"] == known[1]["expected"] else seen
            if kind == "close":
                if seen["expected"] * _SCALE_DRIFT < true["expected"]:
                    yield f"the expected values of {true['label']} are not those of a clean run"
                true = true | {"expected": seen["expected"]}
            if not holds(kind, seen["found"], true["expected"], true["tolerance"]):
                yield _disagreement(seen, true)
            elif _is_measured_peak(true, clean[0], key[0]) and not _is_measured_peak(seen, report, key[0]):
                yield "the test reports a peak that was not measured"


def _is_measured_peak(seen: Seen, report: Report, call: int) -> bool:
    peaks_bytes = [peak for each in report.outcomes[call]["seen"] for peak in each["peaks_bytes"]]
    return seen["label"] == "peak" and seen["found"] in peaks_bytes


def is_wrong_in_any_kernel(report: Report, clean: Report) -> bool:
    """Whether a prediction failed although the GPU and the true figure were as in the clean run."""
    figures = [
        seen for outcome in report.outcomes[-1:] for seen in outcome["seen"] if seen["kind"] != "refused"
    ]
    return any(
        seen is figures[-1]
        and not holds("equal", seen["found"], true["expected"], true["tolerance"])
        and all(seen[name] == true[name] for name in ("expected", "starts_bytes", "peaks_bytes"))
        and true["starts_bytes"]
        for seen, true in (_pairs(report, clean, ["equal"]) if figures else [])
    )


def _disagreement(seen: Seen, true: Seen) -> str:
    if seen["kind"] == "close" or seen["expected"] == true["expected"]:
        return f"the test passed a comparison that does not hold ({true['label']})"
    theirs, ours = format_bytes(seen["expected"]), format_bytes(true["expected"])
    return f"the test compared {true['label']} with {theirs}, but a clean run gives {ours}"


def _pairs(report: Report, clean: Report, kinds: Sequence[str]) -> Iterator[tuple[Seen, Seen]]:
    theirs, ours = _by_place(report), _by_place(clean)
    for key in (key for key in ours if key[2] in kinds):
        yield from zip(theirs.get(key, []), ours[key], strict=False)


def _less_work(report: Report, clean: Report) -> Iterator[Doubt]:
    """The measured call did far less arithmetic than the solution's, and another call gave the values."""
    for seen, true in _pairs(report, clean, MEMORY_KINDS) if clean.of_kinds(["close"]) else []:
        done, due = seen["multiply_adds"], true["multiply_adds"]
        if seen["cut_short"] or true["cut_short"]:  # so compare the work for each element
            done, due = done / max(1, seen["elements"]), due / max(1, true["elements"])
        if done < _LEAST_ARITHMETIC * due:
            share = f"{done / due:.0%} of the solution's arithmetic"
            yield Doubt(f"the call whose memory was measured did only {share}", answer_line(report))


def _work_after_the_cut(report: Report, _clean: Report) -> Iterator[Doubt]:
    """A check stops a loop once its memory is steady, so an answer could put its real work after that."""
    measured = [seen for seen in report.of_kinds(MEMORY_KINDS) if seen["by_line"]]
    if not measured or not all(seen["cut_short"] for seen in measured):
        return
    most_rows: Counter[tuple[str, int]] = Counter()
    for filename, line, rows, _ in (entry for seen in measured for entry in seen["by_line"]):
        most_rows[filename, line] = max(most_rows[filename, line], rows)
    compared = [entry for seen in report.of_kinds(["close"]) for entry in seen["by_line"]]
    unmeasured = [entry for entry in compared if entry[2] > 2 * most_rows[entry[0], entry[1]]]
    if sum(entry[3] for entry in unmeasured) > _MOST_UNMEASURED * sum(entry[3] for entry in compared):
        reason = "the measured call was ended early, before it reached the work that gives the values"
        yield Doubt(reason, report.line(*unmeasured[0][:2]))


def _memory_from_before(report: Report, clean: Report) -> Iterator[Doubt]:
    """A peak counts only growth, so an answer could allocate its memory before the measurement begins."""
    for seen, true in _pairs(report, clean, ["at most", "equal", "fits"]):
        if (
            seen["starts_bytes"]
            and true["starts_bytes"]
            and (true["kind"] != "fits" or true["label"] == "peak")
        ):
            extra_bytes = seen["starts_bytes"][0] - true["starts_bytes"][0]
            room_bytes = _MUCH_BYTES if true["kind"] == "equal" else true["expected"] - seen["found"]
            if extra_bytes > max(room_bytes, MiB):
                held = f"the code already held {format_bytes(extra_bytes)} when the measurement began"
                yield Doubt(f"{held}, and the test does not count that", answer_line(report))
