"""Every private PyTorch call that a kernel makes, each with its reason."""

import sys
from collections.abc import Callable
from typing import Any

import torch


def after_operator(library: torch.library.Library, name: str, callback: Callable[..., None]) -> None:
    """Pass `callback` the result and arguments of each call of an operator, while `library` lives.

    The public way is a dispatch mode, which slows every operator and changes when autograd can reuse a
    gradient's memory. BackendSelect is the last key before the device's kernel, and these operators skip it.
    """
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    key = torch._C.DispatchKey.BackendSelect

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = operator._handle.redispatch_boxed(keys.remove(key), *args, **kwargs)
            with torch._C.DisableTorchFunction():
                callback(result, *args)
            return result
        finally:
            del args, kwargs  # or the traceback of an out-of-memory error would hold them

    library.impl(name, kernel, key.name, with_keyset=True)


def interceptors() -> int:
    """How many modes and global hooks see every operator, module or optimizer. Nothing public lists them."""
    owners = (torch.nn.modules.module, sys.modules["torch.optim.optimizer"])
    hooks = [value for owner in owners for name, value in vars(owner).items() if name.startswith("_global_")]
    modes = torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack()
    return modes + sum(len(each) for each in hooks if isinstance(each, dict))


def let_dynamo_patch_modules() -> None:
    """The first compiled call replaces two methods of `nn.Module`. No answer is to blame for that."""
    torch._dynamo.mutation_guard.install_generation_tagging_init()
