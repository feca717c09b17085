"""The bytes behind a CUDA tensor: a CPU view of them, and the runtime's record of what they hold.

Nothing here asks a tensor for its storage. That adds a reference, and autograd then copies
gradients that it would have reused, which would change the very figures that we are here to get.
"""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from .. import torch_private
from ..runtime import library

_runtime = library.loaded()


@functools.cache
def _whole_card(dtype: torch.dtype) -> Tensor:
    storage = torch_private.host_storage(_runtime.arena_start, _runtime.arena_end - _runtime.arena_start)
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage)


def host_view(tensor: Tensor) -> Tensor:
    """A CPU tensor over the same bytes."""
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    offset = (tensor.data_ptr() - _runtime.arena_start) // tensor.itemsize
    view = _whole_card(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)
    if tensor.is_conj():
        view = view.conj()
    return torch_private.negated_view(view) if tensor.is_neg() else view


def span_bytes(tensor: Tensor) -> int:
    """From a tensor's first byte to its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def is_skipped(tensor: Tensor) -> bool:
    return bool(_runtime.skipped_blocks.value and _runtime.is_skipped(tensor.data_ptr(), span_bytes(tensor)))


def mark_skipped(results: Iterable[object]) -> None:
    skip = _runtime.skip
    for result in results:
        if isinstance(result, Tensor):
            skip(result.data_ptr(), span_bytes(result))


def mark_written(tensor: Tensor) -> None:
    span = span_bytes(tensor)
    _runtime.wrote(tensor.data_ptr(), span, span == tensor.nbytes)


def growth_bytes(tensor: Tensor) -> int:
    """How much more host RAM it takes to give this tensor values."""
    return min(tensor.nbytes, _runtime.growth(tensor.data_ptr(), span_bytes(tensor)))


def written_bytes() -> int:
    """The host RAM that the values of all live tensors take."""
    return _runtime.written_bytes.value


def try_to_zero(tensor: Tensor) -> bool:
    """Zero a tensor of any size, at no cost. This works only if its elements lie side by side."""
    is_dense = span_bytes(tensor) == tensor.nbytes
    if is_dense:
        _runtime.zero(tensor.data_ptr(), tensor.nbytes)
    return is_dense
