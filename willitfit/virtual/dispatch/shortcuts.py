"""The commonest in-place calls, in forms whose CUDA kernel allocates nothing and so need not run.

Each function does the call's whole work and returns True, or leaves it to the usual way.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import state
from . import host_views

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype in _FLOATS and tensor.is_contiguous() and tensor.numel() > 1


def _skip(tensor: Tensor) -> bool:
    if not (state.sizes_only_blocks and _is_plain(tensor)):
        return False
    state.activity.skipped += 1
    host_views.mark_skipped((tensor,))
    return True


def _add(tensor: Tensor, other: Any) -> bool:
    if type(other) is Tensor:
        alike = state.sizes_only_blocks and _is_plain(other) and other.shape == tensor.shape
        return bool(alike) and other.dtype == tensor.dtype and _skip(tensor)
    # Each batch norm counts its batches.
    is_counter = type(other) is int and tensor.is_cuda and tensor.dtype == torch.int64 and not tensor.dim()
    if not is_counter or host_views.is_skipped(tensor):
        return False
    host_views.mark_written(tensor)
    ctypes.c_int64.from_address(tensor.data_ptr()).value += other
    return True


SHORTCUTS: dict[str, Callable[..., bool]] = {"aten::relu_": _skip, "aten::add_.Tensor": _add}
