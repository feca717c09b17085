"""What to try first: the remedies for whatever is largest at the peak."""

from typing import TYPE_CHECKING

from ..units import MiB, format_bytes
from .report import Report

if TYPE_CHECKING:
    from ..tools.timeline.timeline import Timeline

WORTH_SHARE = 0.15  # a smaller part of the peak is not worth a change to the script
FRAGMENTED_SHARE = 0.1  # a full card always has some holes, and closing a few would only put the error off
SHOWN = 3

_TRAINING = {
    "activations": "Use a smaller batch and accumulate gradients, or add autocast or checkpointing "
    "(chapters 3, 6 and 7).",
    "optimizer state": "A smaller batch will not help. SGD with momentum keeps half of what Adam does, and "
    "Adafactor almost nothing (chapter 5).",
    "gradients": "Freeze what need not learn, train LoRA adapters, or step the optimizer inside the backward "
    "pass (chapters 9, 11 and 5).",
    "parameters": "A smaller batch will not help. Keep frozen weights in half precision, use a smaller "
    "model, or shard it over several cards (chapters 6, 4 and 12).",
    "temporaries": "They come and go within one pass, as large logits or attention scores do. Use a smaller "
    "batch, a chunked loss or fused attention (chapters 3 and 11).",
    "other": "That is data, and tensors that the script keeps. Leave the data set on the host and move "
    "one batch at a time; keep `loss.item()`, not `loss` (chapters 3 and 8).",
}
_INFERENCE = _TRAINING | {
    "activations": "No backward pass ran, so make sure of `torch.inference_mode()`: `eval()` alone still "
    "saves them. Then use a smaller batch or a shorter sequence (chapters 9 and 11).",
    "parameters": "Load the weights in half precision, and delete any second copy such as a checkpoint "
    "(chapter 9).",
}
_IN_THE_STEP = (
    "The optimizer's step makes them, for all parameters at once. Pass it `fused=True` or `foreach=False` "
    "(chapter 5)."
)
_NOT_YET = (
    "If this is training, use a smaller batch and accumulate gradients, or add autocast or checkpointing "
    "(chapters 3, 6 and 7). If not, use `torch.inference_mode()` (chapter 9)."
)


def advise(report: Report, timeline: "Timeline | None") -> list[str]:
    if not report.used_gpu:
        return []
    advice = _for_a_refusal(report) if report.fits is False else []
    if timeline and report.peak_split_bytes:
        advice += _for_a_leak(timeline) + _for_the_split(report, timeline)
    advice = advice[:SHOWN]
    if report.fits is False and not report.cap_bytes:
        advice.append("To see how much the whole run needs, give a virtual card room: add `--memory 1TiB`.")
    return advice


def _for_a_refusal(report: Report) -> list[str]:
    if not (report.requested_bytes and report.total_bytes):
        return []
    request = format_bytes(report.requested_bytes)
    if report.requested_bytes > (report.cap_bytes or report.total_bytes):
        room = "the script's own cap" if report.cap_bytes else "the card"
        return [
            f"One tensor of {request} is larger than {room}. Check the shapes at the end of the traceback, "
            "then work on it in pieces (chapter 3)."
        ]
    idle_bytes = (report.reserved_at_refusal_bytes or 0) - (report.allocated_at_refusal_bytes or 0)
    if idle_bytes > max(report.requested_bytes, FRAGMENTED_SHARE * report.peak_reserved_bytes):
        return [
            f"{format_bytes(idle_bytes)} was reserved but not in use, more than the {request} refused. "
            "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True against fragmentation (chapter 10)."
        ]
    return []


def _for_a_leak(timeline: "Timeline") -> list[str]:
    """From the second step on, a healthy loop ends each step where it ended the one before."""
    levels_bytes = [stage.allocated_bytes for stage in timeline.stages if stage.name.startswith("step ")][1:]
    rises = sum(after > before for before, after in zip(levels_bytes, levels_bytes[1:], strict=False))
    if len(levels_bytes) < 4 or rises < 0.9 * (len(levels_bytes) - 1):
        return []
    each_bytes = (levels_bytes[-1] - levels_bytes[0]) / (len(levels_bytes) - 1)
    if each_bytes < MiB / 16:
        return []
    return [
        f"Memory grows by about {format_bytes(each_bytes)} with every step, so a longer run will run out. "
        "Look for a list of outputs or losses (chapter 8)."
    ]


def _for_the_split(report: Report, timeline: "Timeline") -> list[str]:
    remedies = dict(_TRAINING)
    if not any(stage.name.startswith("backward") for stage in timeline.stages):
        # A run that was cut short may have been on its way to a backward pass.
        remedies = dict(_INFERENCE) if report.fits else remedies | {"activations": _NOT_YET}
    if timeline.peak_stage.startswith("step"):
        remedies["temporaries"] = _IN_THE_STEP
    return [
        f"{kind.capitalize()}: {size_bytes / timeline.peak_bytes:.0%} of the peak. {remedies[kind]}"
        for kind, size_bytes in sorted(report.peak_split_bytes.items(), key=lambda item: -item[1])
        if size_bytes >= WORTH_SHARE * timeline.peak_bytes
    ]
