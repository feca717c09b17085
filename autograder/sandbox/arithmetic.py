"""Counts the multiply-adds that a check asks of the GPU, whether or not their values are computed."""

import math
from collections.abc import Callable
from typing import Any

import torch

from willitfit.checks import observations

from . import torch_private


def _product(position: int) -> Callable[..., int]:
    """Each element of the result takes one row of the left factor, which is the argument at `position`."""
    return lambda result, *args: result.numel() * args[position].shape[-1]


def _attention(position: int, products: int) -> Callable[..., int]:
    return lambda _, *args: products * args[position].numel() * args[position + 1].shape[-2]


_MULTIPLY_ADDS = {
    **dict.fromkeys(["mm", "mm.out", "bmm", "bmm.out", "mv"], _product(0)),
    **dict.fromkeys(["addmm", "addmm.out", "addmm_", "baddbmm", "baddbmm.out", "baddbmm_"], _product(1)),
    "_convolution": lambda result, _, weight, *rest: result.numel() * math.prod(weight.shape[1:]),
}
for _kernel in ("efficient", "flash", "cudnn"):
    _MULTIPLY_ADDS[f"_scaled_dot_product_{_kernel}_attention"] = _attention(0, products=2)
    _MULTIPLY_ADDS[f"_scaled_dot_product_{_kernel}_attention_backward"] = _attention(1, products=4)


def start_counting() -> torch.library.Library:
    """Add to `observations.activity` for as long as the result lives."""
    library = torch.library.Library("aten", "IMPL")
    for name, formula in _MULTIPLY_ADDS.items():

        def count(result: Any, *args: Any, formula: Callable[..., int] = formula) -> None:
            if args[0].is_cuda and not args[0].is_nested:
                observations.activity.multiply_adds += formula(result, *args)

        torch_private.after_operator(library, name, count)
    return library
