"""One run of a script, as plain data. It passes between processes, and most of it goes into the JSON file.

A `Run` holds what was seen and is never changed: whoever learns more makes a new one with
`dataclasses.replace`. What further runs add to it, such as the largest batch size, is in `answers`.
Nothing in this package imports torch, so a `Run` can also be built from a recording.
"""

from dataclasses import dataclass, field
from typing import Literal

from ...virtual.cards import Card
from ...virtual.series import Trace
from ..dry_run import Effects

Outcome = Literal["completed", "out of memory", "failed"]


@dataclass(frozen=True)
class PeakLine:
    """A source line, and what it had allocated that was alive at the peak."""

    file: str
    number: int
    code: str
    kind: str
    size_bytes: int
    count: int
    caller: str
    name: str = ""  #: such as "KV cache", where the memory has a better name than its kind

    @property
    def place(self) -> str:
        if not self.file:
            return "inside PyTorch"
        return f"{self.file}:{self.number}" + (f" (from {self.caller})" if self.caller else "")


@dataclass(frozen=True)
class Unknown:
    """Something that the memory depended on, and that this run could not know."""

    reason: str
    file: str
    line: int
    way_out: str
    inside: str | None = None  #: "module:line", if a library made the read


@dataclass(frozen=True)
class Growth:
    bytes_per_step: int
    file: str
    line: int
    code: str
    runs_out_near_step: int


@dataclass(frozen=True)
class GpuFigures:
    index: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    refused_requests: int
    peak_split_bytes: dict[str, int]


@dataclass
class ObservedUsage:
    """What the script's models and optimizers were seen to do. The advice depends on it."""

    ran_modules: bool = False
    built_graph: bool = False
    ran_backward: bool = False
    evaluated: bool = False  #: a module ran in eval mode, with no graph
    last_had_grad: bool = False  #: whether gradients were enabled in the last module that ran
    used_autocast: bool = False
    used_data_parallel: bool = False
    has_small_weights: bool = False  #: most of them are not in float32
    saved: bool = False
    peaked_in_step: bool = False  #: the peak came inside an optimizer's step
    peaked_without_graph: bool = False  #: the peak came in a forward pass that saved no graph


@dataclass
class Internal:
    """What the other parts of `run` need from a run, and the JSON file leaves out."""

    command: str = ""
    subcommand: str = "run"
    counted: str = "allocated"  #: what the peak counts. A snapshot has only the bytes "requested".
    origin: str = ""  #: where the figures come from, if they were not measured here
    card: Card | None = None  #: the virtual card, or the nearest one to the real card
    card_words: str = ""  #: as the verdict names it, such as "a virtual Tesla T4 as rank 0 of 4"
    usage: ObservedUsage = field(default_factory=ObservedUsage)
    failure: str = ""  #: why the outcome is "failed", as a clause: "the script was interrupted"
    caught_errors: int = 0  #: out-of-memory errors that reached the script
    had_children: bool = False  #: whether it started processes that may have used the GPU
    had_alloc_retries: bool = False  #: whether the allocator ever had to give its cache back to find room
    has_expandable_segments: bool = False
    was_interrupted: bool = False  #: by Ctrl-C
    stepped_by_hand: bool = False  #: its steps were not those of a `torch.optim` optimizer
    provisos: list[str] = field(default_factory=list)  #: further conditions on a fit, to follow "but only"
    values_tried: str = ""  #: the stand-ins that it was run on, as a phrase
    is_upper_bound: bool = False  #: shapes that depend on values took their largest size
    unsettled_bytes: int = 0  #: what further steps might add, if the allocator never repeated itself
    unknown_workspaces: list[str] = field(default_factory=list)  #: keys of `virtual.workspaces.unknowns()`
    change_code: dict[str, str] = field(default_factory=dict)  #: for each change that took effect
    change_refusals: dict[str, str] = field(default_factory=dict)
    plot_html: str = ""
    output: str = ""  #: the end of what the script printed, if that was hidden
    imported: list[str] = field(default_factory=list)
    host_bytes: int = 0


@dataclass(frozen=True)
class Run:
    """docs/run.md says what each field means. `verdict.judged` sets those of the verdict from the others."""

    script: str
    device: str
    virtual: bool
    exit_status: int
    arguments: list[str] = field(default_factory=list)
    torch: str = ""
    cudnn: str | None = None
    fits: bool | None = None
    tight: bool = False
    margin_bytes: int = 0
    verdict: str = ""
    outcome: Outcome = "failed"
    unknowns: list[Unknown] = field(default_factory=list)
    stand_ins: list[str] = field(default_factory=list)
    used_gpu: bool = False
    steps: int = 0
    stopped_early: bool = False
    not_reached: list[str] = field(default_factory=list)
    growth: Growth | None = None
    total_bytes: int | None = None
    cap_bytes: int | None = None
    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    offloaded_bytes: int = 0
    managed_bytes: int = 0
    refused_requests: int = 0
    requested_bytes: int | None = None
    allocated_at_refusal_bytes: int | None = None
    reserved_at_refusal_bytes: int | None = None
    peak_stage: str | None = None
    peak_split_bytes: dict[str, int] = field(default_factory=dict)
    lines: list[PeakLine] = field(default_factory=list)
    ranks: int = 1
    gpu_index: int = 0
    gpus: list[GpuFigures] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    effects: Effects | None = None  #: None if the run was real
    trace: Trace = field(default_factory=Trace, repr=False)  #: where it used values that were not computed
    internal: Internal = field(default_factory=Internal, repr=False)

    @property
    def room_bytes(self) -> int:
        """The most that the script's allocator could reserve."""
        card = self.internal.card
        usable_bytes = (self.total_bytes or 0) - (card.context_bytes if card else 0)
        return min(usable_bytes, self.cap_bytes or usable_bytes)

    @property
    def most_reserved_bytes(self) -> int:
        """The highest peak of reserved memory on any of its GPUs."""
        return max((gpu.peak_reserved_bytes for gpu in self.gpus), default=0)

    def meets(self, budget_bytes: int | None) -> bool:
        """Whether the script is known to fit, and within the budget if there is one."""
        return self.fits is True and (budget_bytes is None or self.peak_allocated_bytes <= budget_bytes)
