"""Decides what kind of memory each recorded allocation was, from its label and its lifetime."""

import math
from bisect import bisect_right
from itertools import pairwise

from .ledger import Allocation
from .recorder import Mark, Recorder

KINDS = ("parameters", "gradients", "optimizer state", "activations", "temporaries", "other", "workspace")


def _within(spans: list[range], event: int) -> range | None:
    index = bisect_right(spans, event, key=lambda span: span.start) - 1
    return spans[index] if index >= 0 and event in spans[index] else None


def programs_allocations(recorder: Recorder) -> list[Allocation]:
    """All but the ballast and the rehearsals of `measure()` and `budget()`. The workspaces do stay."""
    return [
        each
        for each in recorder.ledger.allocations
        if each.label == "workspace" or not (each.label == "ballast" or _within(recorder.own_work, each.born))
    ]


def kinds_of(allocations: list[Allocation], marks: list[Mark], convolutions: list[range]) -> list[str]:
    starts = [mark.event for mark in marks]
    # Where the last backward pass or optimizer step ended. One that was cut short has no end.
    ends = [b.event for a, b in pairwise(marks) if a.phase in ("backward", "step") and not b.phase]
    settled = max(ends, default=-1)

    def kind_of(allocation: Allocation) -> str:
        if allocation.label in KINDS:
            return allocation.label
        # A convolution takes its workspace last and returns it first. A copy of its input lives longer.
        span = _within(convolutions, allocation.born) if allocation.died == allocation.born + 1 else None
        if span and allocation.died < span.stop:
            return "workspace"
        kept = allocation.died == math.inf
        after = bisect_right(starts, allocation.born)  # the first mark after its birth
        phase = marks[after - 1].phase if after else ""
        outlives_phase = allocation.died >= starts[after] if after < len(starts) else kept
        if phase in ("forward", "recompute"):
            if allocation.label == "output":
                return "activations"
            if kept and allocation.born < settled:
                return "other"  # a backward pass came and went, and did not release it
            return "activations" if outlives_phase else "temporaries"
        if phase:
            return "other" if kept and allocation.born < settled else "temporaries"
        if not kept and marks[bisect_right(starts, allocation.died) - 1].phase == "backward":
            return "activations"  # saved by code that is in no module
        return "other" if outlives_phase or not after else "temporaries"

    return [kind_of(allocation) for allocation in allocations]
