"""Says why an out-of-memory error happened, and what to try, from the figures in its message."""

from dataclasses import dataclass, field

from ..display.barcharts import Bar, BarChart
from ..display.panel import Note, Panel, Part, View
from ..measuring.call_counts import helper
from ..units import GiB, MiB, format_bytes
from .oom_messages import Message, read_message

# Some memory is always stranded in the cache. Below this share of the card, winning it back buys little.
NOTABLE_SHARE = 0.1
LARGEST_CONTEXT_BYTES = int(1.5 * GiB)  # contexts reached 1.3 GiB before CUDA loaded kernels lazily
SEGMENT_SLACK_BYTES = 20 * MiB  # a request can need a new segment this much larger than itself

_SHRINK = [
    "Lower the batch size, and accumulate gradients to keep the same step.",
    "Then try autocast, activation checkpointing, or an optimizer with less state.",
    "If earlier steps fitted, look for a leak: stored losses or outputs, or validation without no_grad.",
]
_SHAPES = "Check the shapes on the last line of the traceback: a broadcast may have made a huge result."
_LOOK = "Run nvidia-smi to see who else is on the card: often it is an old notebook kernel."
_EXPAND = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before Python starts."


@dataclass(repr=False)
class Diagnosis(Message, View):
    """A message's figures, and what they mean."""

    cause: str = "unknown"  #: "too big", "fragmented", "another process", "cap", "host" or "unknown"
    summary: str = ""
    advice: list[str] = field(default_factory=list)  #: what to try, best first

    def panel(self) -> Panel:
        parts: list[Part] = [Note(self.summary)]
        if self.total_bytes and self.allocated_bytes is not None:
            pieces = [
                ("allocated", self.allocated_bytes),
                ("cached", self.cached_bytes or 0),
                ("other", _outside_bytes(self)),
                ("refused", self.requested_bytes or 0),
            ]
            limit = (self.allowed_bytes, "the cap") if self.cause == "cap" else (self.total_bytes, "the card")
            parts.append(BarChart([Bar("wanted", list(pieces))], *limit))
        parts += [Note(f"{number}. {advice}") for number, advice in enumerate(self.advice, 1)]
        return Panel(f"Cause: {self.cause}", parts, "Figures from the message")


def _outside_bytes(message: Message) -> int:
    """What is in use on the card, but not by this process's allocator."""
    total, free = message.total_bytes or 0, message.free_bytes
    if free is None or free > total or message.allocated_bytes is None:
        return 0
    return max(0, total - free - message.allocated_bytes - (message.cached_bytes or 0))


def _strangers_bytes(message: Message) -> int:
    """The same, if it is more than a CUDA context explains; otherwise 0."""
    outside, total = _outside_bytes(message), message.total_bytes or 0
    others = total - (message.free_bytes or 0) - (message.process_bytes or total)
    notable = NOTABLE_SHARE * total
    large = others > notable or outside > max(notable, min(LARGEST_CONTEXT_BYTES, total / 2))
    return outside if large else 0


def _too_big(message: Message, requested: int, total: int, allocated: int) -> tuple[str, list[str]]:
    asked, card = format_bytes(requested), format_bytes(total)
    if requested > total:
        return f"One tensor of {asked} was asked for, and the whole card has {card}.", [
            _SHAPES,
            "If the size is meant, do that operation in chunks, or with a smaller batch.",
        ]
    summary = f"Tensors already took {format_bytes(allocated)} of {card}, and {asked} more did not fit."
    if requested < NOTABLE_SHARE * total:
        summary += " That request is only the last straw: the work may need far more."
    advice = list(_SHRINK)
    if (message.pool_bytes or 0) > allocated / 2:
        pools = format_bytes(message.pool_bytes or 0)
        advice.insert(0, f"CUDA graphs hold {pools}: capture fewer shapes, or turn them off.")
    return summary, advice


def _diagnose(message: Message) -> tuple[str, str, list[str]]:
    requested, total, allocated = message.requested_bytes, message.total_bytes, message.allocated_bytes
    if message.backend == "host":
        summary = "The computer's own RAM ran out, not the GPU's."
        return (
            "host",
            summary,
            ["Load the data in pieces, use fewer DataLoader workers, or check the shapes."],
        )
    if requested is not None and not total and requested >= 2**60:
        return "too big", "One tensor of more than an exabyte was asked for.", [_SHAPES]
    if requested is None or not total or (allocated is None and requested <= total):
        summary = (
            "Memory ran out, but the message has too few figures to say why. One with none comes from an "
            "old PyTorch, or from CUDA itself, which could not make its context or a library's workspace."
        )
        return "unknown", summary, [_LOOK, *_SHRINK[:1]]

    allocated, cached, allowed = allocated or 0, message.cached_bytes or 0, message.allowed_bytes
    free = message.free_bytes if message.free_bytes is not None and message.free_bytes <= total else 0
    strangers, asked = _strangers_bytes(message), format_bytes(requested)
    stranded = f"{format_bytes(cached)} is reserved but in no tensor"
    if allocated + requested > total:
        return "too big", *_too_big(message, requested, total, allocated)
    if (
        allowed
        and allocated + cached + requested + SEGMENT_SLACK_BYTES > allowed
        and requested <= free + cached
    ):
        summary = (
            f"This process may reserve only {format_bytes(allowed)}, and {asked} more would pass that. "
            f"The card itself has {format_bytes(free)} free."
        )
        advice = ["Raise the cap (set_per_process_memory_fraction), if it is yours to raise.", *_SHRINK[:2]]
        if allocated + requested <= allowed and cached > NOTABLE_SHARE * allowed:
            summary += f" The cache is fragmented too: {stranded}."
            advice.insert(1, _EXPAND)
        return "cap", summary, advice
    refused_with_room = free >= requested + SEGMENT_SLACK_BYTES
    if (
        cached > max(NOTABLE_SHARE * total, strangers)
        and requested <= cached + free
        and not refused_with_room
    ):
        summary = f"There is room in total: {stranded}. But no single piece of it is as large as {asked}."
        return "fragmented", summary, [_EXPAND, "Run the largest batch first, or keep shapes the same."]
    odd = f" The driver refused {asked} though it reported {format_bytes(free)} free." * refused_with_room
    if strangers and requested <= free + strangers:
        summary = f"{format_bytes(strangers)} of the card is in use, but not by this PyTorch.{odd}"
        if (message.process_bytes or 0) - allocated - cached > strangers / 2 and (
            message.process_bytes or 0
        ) <= total:
            advice = [
                "Most of that is in this very process: look for TensorFlow, JAX or CuPy beside PyTorch."
            ]
            return "another process", summary, advice
        return (
            "another process",
            summary,
            [_LOOK, "Or choose an idle card with CUDA_VISIBLE_DEVICES.", _SHRINK[0]],
        )
    if refused_with_room:
        advice = [
            _LOOK,
            "On Windows and WSL, check the host's RAM and page file: they back the GPU's memory.",
        ]
        return "unknown", odd.strip(), advice
    return "too big", *_too_big(message, requested, total, allocated)


@helper
def explain(error: str | BaseException) -> Diagnosis:
    """Diagnose an out-of-memory error, or any text that has one in it, such as a traceback or a log.

    Raises `WillItFitError` if there is none.
    """
    message = read_message(str(error))
    cause, summary, advice = _diagnose(message)
    return Diagnosis(**vars(message), cause=cause, summary=summary, advice=advice)
