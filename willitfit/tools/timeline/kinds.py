"""Decides what kind of memory each recorded allocation was, from its label and its lifetime."""

import math
from bisect import bisect_right
from itertools import pairwise

from .ledger import Allocation
from .recorder import Mark

KINDS = ("parameters", "gradients", "optimizer state", "activations", "temporaries", "other")
CUBLAS_WORKSPACE_BYTES = 8_519_680  # on cards before the H100


def kinds_of(allocations: list[Allocation], marks: list[Mark]) -> list[str]:
    starts = [mark.event for mark in marks]
    # Where the last backward pass or optimizer step ended. One that was cut short has no end.
    ends = [b.event for a, b in pairwise(marks) if a.phase in ("backward", "step") and not b.phase]
    settled = max(ends, default=-1)

    def kind_of(allocation: Allocation) -> str:
        if allocation.label in KINDS:
            return allocation.label
        kept = allocation.died == math.inf
        if kept and allocation.size_bytes == CUBLAS_WORKSPACE_BYTES:
            return "other"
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
