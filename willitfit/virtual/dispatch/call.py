"""One call of a CUDA operator: its results get the CPU's values, or are marked as skipped."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...errors import WillItFitError
from ...units import format_bytes
from .. import state
from ..runtime import library
from . import host_views, reads, skipping, stand_ins, values
from .operators import Operator, tensors_in

_thread = library.loaded().thread


def generator_position(arguments: dict[str, Any]) -> tuple[int, int]:
    """Where the CUDA generator stands, before the kernel advances it. This seeds the CPU's draw.

    So manual_seed, get_rng_state and checkpointing work, and the CPU's own stream is left alone.
    """
    gpu = next((t.device.index for t in tensors_in(arguments.values()) if t.is_cuda), 0)
    generator = arguments.get("generator") or torch.cuda.default_generators[gpu]
    return generator.initial_seed(), generator.get_offset() if generator.device.type == "cuda" else 0


def skip_floats(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> bool:
    """In `sizes_only()`, finish a call that returns an array of floats, as most do. False for any other.

    Such a result is never computed there, so the call's inputs need not be looked at.
    """
    results = result if type(result) is tuple else (result,)
    first = results[0]
    if not (operator.floats_need_no_values and isinstance(first, Tensor) and first.is_floating_point()):
        return False
    if first.numel() < 2 or first.is_nested:
        return False
    state.activity.skipped += 1
    host_views.mark(results)
    if not operator.returns_what_it_writes:
        host_views.mark(operator.targets(operator.bind(args, kwargs)))
    return True


def supply_values(operator: Operator, arguments: dict[str, Any], result: Any, position: Any) -> Any:
    """Finish a call whose CUDA kernel has run and returned `result`."""
    rule, targets = operator.rule, operator.targets(arguments)
    if result is None or (targets and result is targets[0]):
        results = targets
    else:
        results = tensors_in([result]) + targets
    if rule.zeroes and host_views.try_to_zero(result):
        return result
    on_card = results[0].is_cuda if results else result is None
    if on_card and state.sizes_only_blocks and not skipping.is_bookkeeping(operator, arguments, results):
        stand_ins.fill(operator, arguments, results, inherited=None)
        return result

    sources = operator.sources(arguments)
    marks = host_views.marks_of(sources)
    unknown = bool(marks & host_views.UNKNOWN)
    if on_card and not skipping.is_affordable(operator, arguments, sources, results, unknown):
        stand_ins.fill(operator, arguments, results, inherited=None)
        return result
    if rule.returns_to_python:
        if marks:
            reads.note_value("item", marks, sources[0].dtype, result)
        return result  # its kernel has read the card's memory
    if marks and results and not on_card:
        reads.note_value("cpu", marks, sources[0].dtype)
        if unknown and results[0].nbytes > skipping.SMALL_BYTES and host_views.try_to_zero(results[0]):
            return result

    for tensor in results:
        host_views.mark_written(tensor)
    try:
        computed = values.compute(operator, arguments, position)
        if isinstance(result, bool):
            result = computed
        else:
            values.store(operator, result, computed, targets)
    except (RuntimeError, IndexError, WillItFitError):
        if not marks:  # zeros in place of a skipped result may be no valid input
            raise
        marks |= host_views.UNKNOWN
    if marks and isinstance(result, bool):
        reads.note_value(operator.name, marks, torch.bool, result)
    elif marks:
        for tensor in results:
            if tensor.is_cuda and tensor.is_floating_point() and tensor.itemsize > 1:
                host_views.host_view(tensor).nan_to_num_(0, 0, 0)
        stand_ins.fill(operator, arguments, results, inherited=marks)
    return result


def note_shape(operator: Operator, arguments: dict[str, Any]) -> None:
    """For an operator whose inputs' values decide the shape of its result."""
    if marks := host_views.marks_of(operator.sources(arguments)):
        reads.note_shape(operator.name.strip("_2"), marks, operator.rule.adds_up)


def run_cpu_first(operator: Operator, arguments: dict[str, Any], launch: Callable[[], Any]) -> Any:
    """For the operators whose CUDA kernel must be told the size of its result, or cannot run at all."""
    rule, sources = operator.rule, operator.sources(arguments)
    marks = host_views.marks_of(sources)
    if rule.shape_from_values:
        note_shape(operator, arguments)
    outs = {name: torch.empty(0, dtype=arguments[name].dtype) for name in operator.outs}
    if rule.reads_a_count:
        computed = tensors_in([values.compute(operator, arguments | outs, None)])
        result = _launch_with_count(launch, computed[0].shape[arguments.get("dim") or 0])
    else:
        state.activity.library_calls += 1
        computed = _library_results(operator, arguments | outs, sources, marks)
        made = [arguments[name] for name in operator.outs] or [
            torch.empty_like(t, device=sources[0].device) for t in computed
        ]
        result = made[0] if len(made) == 1 else tuple(made)
    for tensor, value in zip(tensors_in([result]), computed, strict=True):
        # CUDA leaves empty the results that were not asked for.
        if rule.reads_a_count and not tensor.numel() and value is not computed[0]:
            continue
        if tensor.shape != value.shape:
            tensor.resize_(value.shape)
        if value.is_meta:
            host_views.mark([tensor])
            continue
        host_views.mark_written(tensor)
        values.store(operator, tensor, value, [])
        if marks:
            host_views.mark([tensor], marks)
    return result


def _launch_with_count(launch: Callable[[], Any], count: int) -> Any:
    try:
        _thread.state.next_count = count
        return launch()
    finally:
        _thread.state.next_count = -1


def _library_results(
    operator: Operator, arguments: dict[str, Any], sources: list[Tensor], marks: int
) -> list[Tensor]:
    """The CPU's results, or only their shapes if the input is too big or was not computed."""
    largest_bytes = max(tensor.nbytes for tensor in sources)
    too_big = largest_bytes > skipping.TENSOR_BYTES
    if (marks or too_big) and not operator.rule.shape_from_values:
        with contextlib.suppress(NotImplementedError):
            shapes = tensors_in([values.shapes(operator, arguments)])
            state.activity.skipped += 1
            return shapes
    if too_big:
        raise WillItFitError(
            f"the virtual GPU runs {operator.name} on the CPU, and {format_bytes(largest_bytes)} "
            "is too big for that: use a real GPU, or set WILLITFIT_HOST_MEMORY to four times as much"
        )
    return tensors_in([values.compute(operator, arguments, None)])
