"""One call of a CUDA operator: its results get the CPU's values, or are marked as skipped."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...errors import WillItFitError
from ...units import format_bytes
from .. import state
from ..runtime import library
from . import host_views, skipping, values
from .rules import Operator, tensors_in

_thread = library.loaded().thread


def generator_position(arguments: dict[str, Any]) -> tuple[int, int]:
    """Where the CUDA generator stands, before the kernel advances it. This seeds the CPU's draw.

    So manual_seed, get_rng_state and checkpointing work, and the CPU's own stream is left alone.
    """
    generator = arguments.get("generator") or torch.cuda.default_generators[0]
    return generator.initial_seed(), generator.get_offset() if generator.device.type == "cuda" else 0


def skip_at_a_glance(operator: Operator, args: tuple[Any, ...], result: Any) -> bool:
    """The short way through `sizes_only()`, for the usual call: one that returns an array of floats."""
    results = result if type(result) is tuple else (result,)
    first = results[0]
    if not (operator.can_skip_at_a_glance and isinstance(first, Tensor) and first.is_floating_point()):
        return False
    if first.numel() < 2 or first.is_nested:
        return False
    if operator.name == "cudnn_batch_norm" and args[5]:
        results += args[3:5]  # in training it updates the running statistics
    state.activity.skipped += 1
    host_views.mark_skipped(results)
    return True


def supply_values(operator: Operator, arguments: dict[str, Any], result: Any, position: Any) -> Any:
    """Finish a call whose CUDA kernel has run and returned `result`."""
    targets = operator.targets(arguments)
    if result is None or (targets and result is targets[0]):
        results = targets
    else:
        results = tensors_in([result]) + targets
    if operator.name == "zero_" and host_views.try_to_zero(result):
        return result
    on_card = results[0].is_cuda if results else result is None
    if on_card and state.sizes_only_blocks and not skipping.is_bookkeeping(operator, arguments, results):
        return _skip(operator, arguments, result, results)

    sources = operator.sources(arguments)
    skipped_source = next(filter(host_views.is_skipped, sources), None)
    tainted = skipped_source is not None
    if not on_card and skipped_source is not None:
        skipping.note_read(skipped_source)
        if results and results[0].nbytes > skipping.SMALL_BYTES and host_views.try_to_zero(results[0]):
            return result
    if on_card and not skipping.is_affordable(operator, arguments, sources, results, tainted):
        return _skip(operator, arguments, result, results)
    if operator.name == "_local_scalar_dense":
        return result  # its kernel has read the card's memory

    for tensor in results:
        host_views.mark_written(tensor)
    try:
        computed = values.compute(operator, arguments, position)
        if isinstance(result, bool):
            return computed
        values.store(operator, result, computed, targets)
    except (RuntimeError, IndexError):
        if not tainted:  # zeros in place of a skipped result may be no valid input
            raise
    if not tainted:
        return result
    for tensor in results:
        if tensor.is_cuda and tensor.is_floating_point() and tensor.itemsize > 1:
            host_views.host_view(tensor).nan_to_num_(0, 0, 0)
    return _skip(operator, arguments, result, results)


def _skip(operator: Operator, arguments: dict[str, Any], result: Any, results: list[Tensor]) -> Any:
    state.activity.skipped += 1
    if skipping.passes_unseen(operator, arguments):
        host_views.mark_written(result)
        host_views.host_view(result).fill_(True)
    host_views.mark_skipped(results)
    return result


def run_cpu_first(operator: Operator, arguments: dict[str, Any], launch: Callable[[], Any]) -> Any:
    """For the operators whose CUDA kernel must be told the size of its result, or cannot run at all."""
    sources = operator.sources(arguments)
    skipped_source = next(filter(host_views.is_skipped, sources), None)
    outs = {name: torch.empty(0, dtype=arguments[name].dtype) for name in operator.outs}
    if operator.reads_a_count:
        if skipped_source is not None:
            skipping.note_read(skipped_source, decides_shape=True)
        computed = tensors_in([values.compute(operator, arguments | outs, None)])
        result = _launch_with_count(launch, computed[0].shape[arguments.get("dim") or 0])
    else:
        _require_affordable(operator, sources)
        state.activity.library_calls += 1
        computed = tensors_in([values.compute(operator, arguments | outs, None)])
        made = [arguments[name] for name in operator.outs] or [
            torch.empty_like(t, device="cuda") for t in computed
        ]
        result = made[0] if len(made) == 1 else tuple(made)
    for tensor, value in zip(tensors_in([result]), computed, strict=True):
        # CUDA leaves empty the results that were not asked for.
        if operator.reads_a_count and not tensor.numel() and value is not computed[0]:
            continue
        if tensor.shape != value.shape:
            tensor.resize_(value.shape)
        host_views.mark_written(tensor)
        values.store(operator, tensor, value, [])
        if skipped_source is not None:
            host_views.mark_skipped([tensor])
    return result


def _launch_with_count(launch: Callable[[], Any], count: int) -> Any:
    try:
        _thread.state.next_count = count
        return launch()
    finally:
        _thread.state.next_count = -1


def _require_affordable(operator: Operator, sources: list[Tensor]) -> None:
    largest_bytes = max(tensor.nbytes for tensor in sources)
    if largest_bytes > skipping.TENSOR_BYTES:
        raise WillItFitError(
            f"the virtual GPU runs {operator.name} on the CPU, and {format_bytes(largest_bytes)} "
            "is too big for that: use a real GPU, or set WILLITFIT_HOST_MEMORY to four times as much"
        )
