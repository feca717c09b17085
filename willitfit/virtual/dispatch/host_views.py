"""The bytes behind a CUDA tensor: a CPU view of them, and the runtime's record of what they hold.

Nothing here asks a tensor for its storage. That adds a reference, and autograd then copies
gradients that it would have reused, which would change the very figures that we are here to get.
"""

import functools
from collections.abc import Iterable
from ctypes import PYFUNCTYPE, c_int, c_size_t, c_void_p

import torch
from torch import Tensor

from .. import torch_private
from ..runtime import library

# The marks that a block's bytes can carry. All but the first stand for a stand-in; see `stand_ins`.
UNKNOWN, FINITE, ROUTING, TOKEN = 1, 2, 4, 8
CHOICE = 16  # with ROUTING: the numbers of the experts themselves, and not a mask or a count of them

_runtime = library.loaded()
# These are in native/blocks.c.
_marks = PYFUNCTYPE(c_int, c_void_p, c_size_t)(("wif_marks", _runtime.library))
_mark = PYFUNCTYPE(None, c_void_p, c_size_t, c_int)(("wif_mark", _runtime.library))
_wrote = PYFUNCTYPE(None, c_void_p, c_size_t, c_int)(("wif_wrote", _runtime.library))
_zero = PYFUNCTYPE(None, c_void_p, c_size_t)(("wif_zero", _runtime.library))
_growth = PYFUNCTYPE(c_size_t, c_void_p, c_size_t)(("wif_growth", _runtime.library))
_written_bytes = c_size_t.in_dll(_runtime.library, "wif_written_bytes")
_marked_blocks = c_size_t.in_dll(_runtime.library, "wif_skipped_blocks")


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


def marks_of(tensors: Iterable[Tensor]) -> int:
    """The marks on any of these tensors. With none, their values are the program's own."""
    marks = 0
    if _marked_blocks.value:
        for tensor in tensors:
            marks |= _marks(tensor.data_ptr(), span_bytes(tensor))
    return marks


def is_skipped(tensor: Tensor) -> bool:
    return bool(marks_of((tensor,)))


def mark(results: Iterable[object], marks: int = UNKNOWN) -> None:
    for result in results:
        if isinstance(result, Tensor):
            _mark(result.data_ptr(), span_bytes(result), marks)


def mark_all() -> None:
    """Each live block is unknown from here on, until we write it."""
    _runtime.library.wif_mark_all()


def mark_written(tensor: Tensor) -> None:
    span = span_bytes(tensor)
    _wrote(tensor.data_ptr(), span, span == tensor.nbytes)


def growth_bytes(tensor: Tensor) -> int:
    """How much more host RAM it takes to give this tensor values."""
    return min(tensor.nbytes, _growth(tensor.data_ptr(), span_bytes(tensor)))


def written_bytes() -> int:
    """The host RAM that the values of all live tensors take."""
    return _written_bytes.value


def try_to_zero(tensor: Tensor) -> bool:
    """Zero a tensor of any size, at no cost. This works only if its elements lie side by side."""
    is_dense = span_bytes(tensor) == tensor.nbytes
    if is_dense:
        _zero(tensor.data_ptr(), tensor.nbytes)
    return is_dense
