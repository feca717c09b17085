"""Finds the CUDA tensors inside a value, and where their bytes lie."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch

from .. import torch_private


@contextmanager
def no_collection() -> Iterator[None]:
    """Keep the garbage collector from freeing tensors while we look: our own objects would set it off."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def live_instances(*classes: type) -> list[Any]:
    """Every object of these classes in the process. PyTorch alone makes 300,000 others, so it is slow."""
    subclasses: Callable[[type], list[type]] = type.__subclasses__
    wanted, newest = set[type](), set(classes)
    while newest:
        wanted |= newest
        newest = {subclass for kind in newest for subclass in subclasses(kind)} - wanted
    objects = gc.get_objects()
    # By exact type: isinstance() would run the code of every proxy object.
    return list(compress(objects, map(wanted.__contains__, map(type, objects))))


def cuda_tensors(value: Any, depth: int = 4) -> Iterator[torch.Tensor]:
    """The dense CUDA tensors in `value`: through lists, tuples and dicts, and wrappers such as DTensor."""
    if isinstance(value, torch.Tensor):
        if torch_private.is_fake(value):
            return
        if hasattr(value, "__tensor_flatten__"):
            yield from cuda_tensors([getattr(value, name) for name in value.__tensor_flatten__()[0]])
        elif value.is_sparse:
            yield from cuda_tensors(torch_private.sparse_parts(value))
        elif value.is_cuda and value.layout == torch.strided:
            yield value
    elif depth and isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from cuda_tensors(item, depth - 1)


def address_of(tensor: torch.Tensor) -> int:
    """An address inside the tensor's block, or 0 if it has none.

    Not `untyped_storage()`: its extra reference stops autograd from adding gradients in place.
    """
    try:
        return tensor.data_ptr()
    except (RuntimeError, ValueError):  # a tensor under vmap, or a lazy module's parameter
        return 0


def storage_bytes(value: Any) -> int:
    """The bytes of the storages behind the CUDA tensors in `value`, each counted once."""
    storages = [tensor.untyped_storage() for tensor in cuda_tensors(value) if address_of(tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
