"""Tells an out-of-memory error from others, and lets go of old exceptions, whose frames hold tensors.

This module does not import torch.
"""

import re
import sys

# Outside PyTorch's allocator, the error is CUDA's or a library's own.
LIBRARY_OUT_OF_MEMORY = re.compile(
    r"CUDA (?:driver |runtime )?error(?: \(2\) )?: out of memory|cudaErrorMemoryAllocation"
    r"|CUDA_ERROR_OUT_OF_MEMORY|CU(?:BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED"
    r"|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED|Cuda failure (?:2 )?'out of memory'"
    r"|Triton Error \[CUDA\]: out of memory",
    re.IGNORECASE,
)
# TorchScript and torch.compile pass the allocator's error on as a RuntimeError with the same text.
_PASSED_ON = "CUDA out of memory. Tried to allocate"


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether the GPU's memory ran out, in this error or in one that led to it."""
    torch, pending, met = sys.modules.get("torch"), [error], set()
    while torch and pending:
        error = pending.pop()
        if error is None or id(error) in met:
            continue
        met.add(id(error))
        if isinstance(error, torch.OutOfMemoryError):
            return True
        if isinstance(error, RuntimeError) and (
            _PASSED_ON in str(error) or LIBRARY_OUT_OF_MEMORY.search(str(error))
        ):
            return True
        pending.append(error.__cause__ or error.__context__)
        if isinstance(error, BaseExceptionGroup):
            pending += error.exceptions
    return False


def release_exceptions() -> None:
    """Drop the last traceback wherever Python and IPython keep it. `%debug` has nothing to show after."""
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        if hasattr(sys, name):
            delattr(sys, name)
    shell = ipython.get_ipython() if (ipython := sys.modules.get("IPython")) else None
    if shell is not None:
        shell.InteractiveTB.tb = None
        if shell.last_execution_result is not None:
            shell.last_execution_result.error_in_exec = None
