"""Wraps every CUDA kernel: PyTorch's own code runs first and allocates, then the CPU supplies values.

The wrapper stands where the kernel stood, at the very bottom of the dispatcher. Autograd, autocast,
dispatch modes and tensor subclasses are all above it and cannot tell, and it serves every thread.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...errors import WillItFitError
from .. import state, torch_private
from ..runtime import library
from . import call, cudnn, nested
from .rules import Operator, tensors_in
from .shortcuts import SHORTCUTS

Kernel = Callable[..., Any]
_NUMBERS = frozenset((bool, int, float, complex))
_thread = library.loaded().thread

# Where a thread is. The operators that a kernel calls on its way only allocate, as a rule,
# because the CPU computes the outer one as a whole.
_OUTSIDE, _INSIDE, _INSIDE_WITH_VALUES = range(3)

# These allocate, describe or choose, and compute nothing; or they make tensors that are not dense.
# addbmm_ may resize its own input, and is made of operators that are wrapped.
# If one of them does launch a kernel, the runtime refuses it.
_NOT_WRAPPED = re.compile(
    r"aten::(empty(_strided)?|set_|resize_|record_stream|is_set_to|is_pinned|_efficientzerotensor"
    r"|as_strided|view|view_as_(real|complex)|unfold|_reshape_alias|_fused_sdp_choice|_use_\w+"
    r"|addbmm_|_cudnn_rnn.*|quantize_per.*|.*(sparse|nested|quantized|jagged).*)(\..*)?"
)
# PyTorch registers these once for all devices.
_ALSO_WRAPPED = (
    "aten::copy_",
    "aten::_is_all_true",
    "aten::mode.values",
    "aten::ldexp.Tensor",
    "aten::ldexp_",
    "aten::ldexp.out",
)
# These put their number into a kind of CUDA tensor that cannot pass through Python. An ordinary
# one takes the same memory. For each: the number's position, and the overload that takes a tensor.
_NUMBER_ON_THE_CARD = {
    "aten::pow.Scalar": (0, "aten::pow.Tensor_Tensor"),
    "aten::pow.Scalar_out": (0, "aten::pow.Tensor_Tensor_out"),
    "aten::isin.Scalar_Tensor": (0, "aten::isin.Tensor_Tensor"),
    "aten::isin.Scalar_Tensor_out": (0, "aten::isin.Tensor_Tensor_out"),
    "aten::bucketize.Scalar": (0, "aten::bucketize.Tensor"),
    "aten::searchsorted.Scalar": (1, "aten::searchsorted.Tensor"),
    "aten::searchsorted.Scalar_out": (1, "aten::searchsorted.Tensor_out"),
}


def wrap_all(namespace: str) -> None:
    names = torch_private.operators_with_cuda_kernels(namespace)
    if namespace == "aten":
        names += filter(torch_private.has_kernel_for_all_devices, _ALSO_WRAPPED)
    wrappers = {
        name: _wrap(name, "CUDA", call.supply_values) for name in names if not _NOT_WRAPPED.fullmatch(name)
    }
    torch_private.replace_kernels("CUDA", wrappers)


def wrap_nested() -> None:
    for key, names in nested.OPERATORS.items():
        torch_private.replace_kernels(key, {name: _wrap(name, key, nested.supply_values) for name in names})


def _find_kernel(name: str, key: str) -> Kernel:
    if name not in _NUMBER_ON_THE_CARD:
        return cudnn.KERNELS.get(name) or torch.library.get_kernel(name, key).call_boxed
    position, overload = _NUMBER_ON_THE_CARD[name]

    def with_tensor(_keys: Any, *args: Any, **kwargs: Any) -> Any:
        other = tensors_in(args)[0]
        number = other.new_empty((), dtype=torch.result_type(other, args[position]))
        return torch_private.operator_named(overload)(
            *args[:position], number, *args[position + 1 :], **kwargs
        )

    return with_tensor


def _wrap(name: str, key: str, supply_values: Callable[..., Any]) -> Kernel:
    kernel = _find_kernel(name, key)
    operator = None
    shortcut = SHORTCUTS.get(name) if key == "CUDA" else None

    def wrapper(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal operator
        __tracebackhide__ = True  # IPython and pytest leave this frame out
        operator = operator or Operator(name)
        thread = _thread.state
        place = thread.in_operator
        if shortcut and place == _OUTSIDE and not kwargs:
            with torch_private.without_torch_function():
                if shortcut(*args):
                    return args[0]
        kernel_args = args if _NUMBERS.isdisjoint(map(type, args)) else operator.with_numbers_as_tensors(args)
        if not operator.takes_numbers:
            args = kernel_args
        try:
            if place == _INSIDE and not operator.cpu_goes_first:
                return kernel(keys, *kernel_args, **kwargs)
            if thread.refused:
                _raise_unnoticed_refusal(thread)
            thread.in_operator = _INSIDE_WITH_VALUES if operator.needs_inner_values else _INSIDE
            with torch_private.without_torch_function():
                if operator.cpu_goes_first:
                    return call.run_cpu_first(
                        operator, operator.bind(args, kwargs), partial(kernel, keys, *kernel_args, **kwargs)
                    )
                position = None
                if operator.is_random:
                    position = call.generator_position(operator.bind(args, kwargs))
                result = kernel(keys, *kernel_args, **kwargs)
                thread.in_operator = _INSIDE
                if operator.is_convolution:
                    state.activity.convolutions += 1
                if state.sizes_only_blocks and call.skip_at_a_glance(operator, args, result):
                    return result
                return supply_values(operator, operator.bind(args, kwargs), result, position)
        except RuntimeError as error:
            # A traceback keeps this frame alive. On a real card, an OOM holds no kernel's arguments.
            del args, kwargs, kernel_args
            if not thread.refused:
                raise
            raise _refusal(thread, f", which {operator.name} calls") from error
        finally:
            thread.in_operator = place

    return wrapper


def _raise_unnoticed_refusal(thread: Any) -> None:
    """Some kernels are launched with no check for errors. As on a real card, the next call reports it."""
    if thread.last_error:
        raise _refusal(thread, "")
    thread.refused = None


def _refusal(thread: Any, caller: str) -> WillItFitError:
    function, thread.refused, thread.last_error = thread.refused.decode(), None, 0
    return WillItFitError(f"the virtual GPU does not support {function}{caller}; this needs a real GPU")
