"""What to try first: the usual remedies for whatever is largest at the peak. `what_if` tries some."""

from ...tools.explain.oom_figures import is_fragmented
from ...units import format_bytes
from .known_allocations import HOLDERS, named_split
from .margin import is_safe_with_expandable_segments
from .run import Run

WORTH_SHARE = 0.15  # a smaller part of the peak is not worth a change to the script
COVERED_SHARE = 0.9  # a recording that missed the peak says nothing of what to change
SHOWN = 3

_TRAINING = {  # for activations, see `_for_activations`
    "optimizer state": "A smaller batch will not help. SGD with momentum keeps half of what Adam does, and "
    "Adafactor almost nothing (chapter 5).",
    "gradients": "Freeze what need not learn, train LoRA adapters, or step the optimizer inside the backward "
    "pass (chapters 9, 13 and 5).",
    "parameters": "A smaller batch will not help. Keep frozen weights in half precision, use a smaller "
    "model, or shard it over several GPUs (chapters 6, 4 and 14).",
    "temporaries": "They come and go within one pass, as large logits or attention scores do. Use a smaller "
    "batch, a chunked loss or fused attention (chapters 3 and 11).",
    "other": "That is data, and tensors that the script keeps. Leave the data set on the host and move "
    "one batch at a time; keep `loss.item()`, not `loss` (chapters 3 and 8).",
    "workspace": "That is the working memory of cuBLAS and cuDNN. cuBLAS's has a fixed size. A convolution's "
    "grows with the batch, and PyTorch takes a smaller one by itself when memory is short.",
}
_INFERENCE = _TRAINING | {
    "parameters": "Load the weights in half precision, and delete any second copy such as a checkpoint "
    "(chapter 9).",
}
_EXPANDABLE = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True against fragmentation (chapter 10)."
_NO_GRAPH = (
    "No graph is being saved there, so they are the tensors of one forward pass. Use a smaller batch for "
    "evaluation or inference, or a shorter sequence (chapters 9 and 12)."
)
_SMALL_WEIGHTS = (
    "They are in half precision or less already, and a smaller batch will not help. Quantize frozen weights "
    "to 8 or 4 bits, use a smaller model, or shard it over several GPUs (chapters 15 and 14)."
)
_IN_THE_STEP = (
    "The optimizer's step makes them, for all parameters at once. Pass it `fused=True` or `foreach=False` "
    "(chapter 5)."
)
_NO_BACKWARD = (
    "No backward pass ran, so make sure of `torch.inference_mode()`: `eval()` alone still saves them. "
    "Then use a smaller batch or a shorter sequence (chapters 9 and 12)."
)


def advise(run: Run, *, trains: bool = False, beside_measured_changes: bool = False) -> list[str]:
    """`trains` says that another run of the script came to a backward pass, even if this one did not."""
    if not run.used_gpu or run.outcome == "failed":
        return []
    advice = _for_a_leak(run)
    covers_peak = sum(run.peak_split_bytes.values()) >= COVERED_SHARE * run.peak_allocated_bytes > 0
    for_split = _for_the_split(run, trains or run.internal.usage.ran_backward) if covers_peak else {}
    # A cache or a list that grows also fragments memory, and is the thing to fix.
    advice += [sentence for kind, sentence in for_split.items() if kind in HOLDERS]
    if run.outcome == "out of memory":
        advice += _for_a_refusal(run)
    elif run.tight and is_safe_with_expandable_segments(run):
        advice.append(f"The tensors have room, and only the gaps between them make it tight. {_EXPANDABLE}")
    advice += [sentence for kind, sentence in for_split.items() if kind not in HOLDERS]
    not_tried = "(Not tried, except for the changes above.)" if beside_measured_changes else "(Not tried.)"
    return [f"{sentence} {not_tried}" for sentence in advice[:SHOWN]]


def _for_a_refusal(run: Run) -> list[str]:
    if not (run.requested_bytes and run.total_bytes):
        return []
    request = format_bytes(run.requested_bytes)
    if run.requested_bytes > (run.cap_bytes or run.total_bytes):
        room = "the script's own cap" if run.cap_bytes else "the GPU"
        return [
            f"One tensor of {request} is larger than {room}. Check the shapes at the end of the traceback, "
            "then work on it in pieces (chapter 3)."
        ]
    allocated_bytes, reserved_bytes = run.allocated_at_refusal_bytes, run.reserved_at_refusal_bytes
    assert allocated_bytes is not None and reserved_bytes is not None
    if is_fragmented(run.requested_bytes, allocated_bytes, reserved_bytes, run.room_bytes):
        return [
            f"{format_bytes(reserved_bytes - allocated_bytes)} was reserved but not in use when {request} "
            f"was refused. {_EXPANDABLE}"
        ]
    return []


def _for_a_leak(run: Run) -> list[str]:
    if not (growth := run.growth):
        return []
    made = f", made at {growth.file}:{growth.line} (`{growth.code[:100]}`)" if growth.file else ""
    end = "" if run.fits is False else f" At that rate it runs out near step {growth.runs_out_near_step:,}."
    return [
        f"Memory grows by about {format_bytes(growth.bytes_per_step)} with every step{made}.{end} "
        "Look for a list that keeps outputs or losses (chapter 8)."
    ]


def _is_inference(run: Run, trains: bool) -> bool:
    """A run that was cut short may have been on its way to a backward pass."""
    usage = run.internal.usage
    return not trains and (run.outcome == "completed" or (usage.ran_modules and not usage.built_graph))


def _for_activations(run: Run, trains: bool) -> str:
    usage = run.internal.usage
    if usage.peaked_without_graph:
        return _NO_GRAPH
    if _is_inference(run, trains):
        return _NO_BACKWARD
    additions = (
        "checkpointing" if usage.used_autocast or usage.has_small_weights else "autocast or checkpointing"
    )
    remedy = f"a smaller batch and accumulate gradients, or add {additions} (chapters 3, 6 and 7)."
    if trains:
        return f"Use {remedy}"
    return f"If this is training, use {remedy} If not, use `torch.inference_mode()` (chapter 9)."


def _for_the_split(run: Run, trains: bool) -> dict[str, str]:
    usage = run.internal.usage
    remedies = dict(_INFERENCE if _is_inference(run, trains) else _TRAINING)
    remedies["activations"] = _for_activations(run, trains)
    if usage.has_small_weights:
        remedies["parameters"] = _SMALL_WEIGHTS
    if usage.peaked_in_step:
        remedies["temporaries"] = _IN_THE_STEP
    remedies |= {name: holder.remedy for name, holder in HOLDERS.items()}
    split, peak_bytes = named_split(run), sum(run.peak_split_bytes.values())
    if run.growth:  # what has leaked is told of already
        for line in run.lines:
            if (line.file, line.number) == (run.growth.file, run.growth.line) and not line.name:
                split[line.kind] -= line.size_bytes
    return {
        kind: f"{kind[0].upper()}{kind[1:]}: {size_bytes / peak_bytes:.0%} of the peak. {remedies[kind]}"
        for kind, size_bytes in sorted(split.items(), key=lambda item: -item[1])
        if size_bytes >= WORTH_SHARE * peak_bytes and kind in remedies
    }
