"""The memory that a real GPU may need beyond the measured peak, and whether the card leaves that much.

Each allowance is our estimate of something that the virtual GPU cannot know. None of them changes a figure
or turns a "fits" into a "does not fit". A run that leaves less room than their sum is called tight, and a
card or a value is recommended only if it is not.
"""

from dataclasses import replace
from typing import NamedTuple

from ...units import MiB
from .run import Run

CONTEXT_BYTES = 512 * MiB  # the contexts that are known run from 118 to 768 MiB
# Users report 544 to 688 MB for a process group (NVIDIA/nccl#964), and 1.6 GB for the first (#864).
NCCL_BYTES = 1536 * MiB
# The allocator chooses between equal free blocks by their addresses, which a real driver orders otherwise.
PLACEMENT_SHARE = 0.01
SQUEEZED_SHARE = 0.15  # the least that is allowed for gaps, where the allocator has to give its cache back
# The virtual GPU has kept 2.6 times what cuDNN keeps for an LSTM, and lacks cuDNN's workspace for it.
RNN_FACTOR = 3

STEADY_KINDS = ("parameters", "gradients", "optimizer state")  # the rest of a peak comes and goes
_SMALL_GAPS = ("batch_norms", "cublaslt_engines", "recurrent_layers")  # the last has its own allowance


class Allowance(NamedTuple):
    cause: str
    size_bytes: int


class Margin(NamedTuple):
    spare_bytes: int
    allowances: list[Allowance]  #: largest first

    @property
    def size_bytes(self) -> int:
        return sum(each.size_bytes for each in self.allowances)

    @property
    def slack_bytes(self) -> int:
        """Below zero, the run is tight."""
        return self.spare_bytes - self.size_bytes


def margin_of(run: Run) -> Margin:
    """A run is safe if all that it reserved fits with room to spare, or else if its tensors do by far."""
    peak_bytes = run.peak_allocated_bytes
    margins = [Margin(run.room_bytes - peak_bytes, _allowances(run, _stuck_bytes(run)))]
    if not run.internal.had_alloc_retries:
        allowances = _allowances(run, int(PLACEMENT_SHARE * peak_bytes))
        margins.append(Margin(run.room_bytes - run.most_reserved_bytes, allowances))
    return max(margins, key=lambda margin: margin.slack_bytes)


def _stuck_bytes(run: Run) -> int:
    """What may be stuck in partly used segments, once the allocator has had to give its cache back.

    Which segments those are is chance, so a run that went well proves little. A small tensor can land in the
    segment that a large one has left, and keep all of it from going back. That segment may be as large as the
    part of the peak that comes and goes. Expandable segments go back page by page, and are spared this.
    """
    least_bytes = int(SQUEEZED_SHARE * run.peak_allocated_bytes)
    return least_bytes if run.internal.has_expandable_segments else max(least_bytes, _passing_bytes(run))


def is_safe_with_expandable_segments(run: Run) -> bool:
    internal = replace(run.internal, has_expandable_segments=True)
    return margin_of(replace(run, internal=internal)).slack_bytes >= 0


def _allowances(run: Run, placement_bytes: int) -> list[Allowance]:
    internal, found = run.internal, []
    if internal.unsettled_bytes:
        found.append(Allowance("further fragmentation", internal.unsettled_bytes))
    if run.virtual:
        found.append(Allowance("another placement of the blocks", placement_bytes))
        found += _outside_the_allocator(run)
        # A workspace is seldom larger than the largest tensor that its operator works on.
        tensor_bytes = max((line.size_bytes // max(1, line.count) for line in run.lines), default=0)
        if "trials" in internal.unknown_workspaces:
            found.append(Allowance("the workspace of cudnn.benchmark's winner", tensor_bytes))
        if set(internal.unknown_workspaces) - {"trials", *_SMALL_GAPS}:
            found.append(Allowance("a missing workspace", tensor_bytes))
        if has_rnn(run):
            size_bytes = (RNN_FACTOR - 1) * _passing_bytes(run)
            found.append(Allowance("cuDNN's own RNN kernels", size_bytes))
    return sorted((each for each in found if each.size_bytes > 0), key=lambda each: -each.size_bytes)


def _outside_the_allocator(run: Run) -> list[Allowance]:
    """These come out of the card, and not out of a cap that the script has set itself."""
    card = run.internal.card
    beyond_cap_bytes = (run.total_bytes or 0) - (card.context_bytes if card else 0) - run.room_bytes
    found = []
    if card and card.context_from:
        found.append(Allowance("this card's true CUDA context", CONTEXT_BYTES - beyond_cap_bytes))
    if run.ranks > 1 or run.internal.usage.used_data_parallel:
        found.append(Allowance("NCCL's buffers", NCCL_BYTES - beyond_cap_bytes))
    return found


def has_rnn(run: Run) -> bool:
    return "recurrent_layers" in run.internal.unknown_workspaces


def may_fit_after_all(run: Run) -> bool:
    """Whether a run that ran out of memory might not have, had its RNN run on cuDNN."""
    if not has_rnn(run):
        return False
    passing_bytes = _passing_bytes(run)
    least_bytes = (
        run.peak_allocated_bytes - passing_bytes + (passing_bytes + (run.requested_bytes or 0)) / RNN_FACTOR
    )
    return least_bytes <= run.room_bytes


def is_near_miss(run: Run, roomy: Run) -> bool:
    """Whether a script that did not fit has tensors that would, as its run with enough memory shows."""
    card = run.internal.card
    slack_bytes = card.context_bytes if card and card.context_from else 0
    tensors_bytes = roomy.peak_allocated_bytes - roomy.peak_split_bytes.get("workspace", 0)
    return (
        bool(run.virtual and run.fits is False and roomy.fits)
        and tensors_bytes <= run.room_bytes + slack_bytes
    )


def _passing_bytes(run: Run) -> int:
    return run.peak_allocated_bytes - sum(run.peak_split_bytes.get(kind, 0) for kind in STEADY_KINDS)
