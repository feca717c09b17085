"""The absent ranks' part in the collectives that `native/nccl.c` cannot answer: gloo's, and NCCL's gather.

PyTorch's own operator runs first. Then its outputs get what they would if every rank held the same.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...errors import WillItFitError
from ..torch_private import replace_kernels
from . import torch_private

_BACKEND = "absent_ranks"
_silent_groups: set[str] = set()


def in_place_of_gloo(backend: str) -> Any:
    _register()
    return dist.Backend(backend.lower().replace("gloo", _BACKEND))


@functools.cache
def answer_gathers() -> None:
    """NCCL sees a gather as so many lone messages, whose contents it cannot know."""
    for key in ("CPU", "CUDA"):
        replace_kernels(key, {"c10d::gather_": _then(_gather, "c10d::gather_", key, on_nccl_too=True)})


@functools.cache
def _register() -> None:
    dist.Backend.register_backend(_BACKEND, _make_backend, extended_api=True, devices=["cpu", "cuda"])
    for key in ("CPU", "CUDA"):
        replace_kernels(key, {name: _then(answer, name, key) for name, answer in _ANSWERS.items()})
    barrier = torch.library.get_kernel("c10d::monitored_barrier_", "CPU").call_boxed

    def monitored_barrier(keys: Any, tensor: Tensor, group: Any, *rest: Any) -> None:
        if not _is_silent(dist.ProcessGroup.unbox(group), "CPU"):
            barrier(keys, tensor, group, *rest)

    replace_kernels("CPU", {"c10d::monitored_barrier_": monitored_barrier})


def _make_backend(options: Any, _backend_options: Any) -> Any:
    _silent_groups.add(options.group_id)
    return torch_private.silent_backend(options.group_rank, options.group_size)


def _is_silent(group: Any, key: str) -> bool:
    backend = torch_private.backend_of(group, torch.device(key.lower()))
    return group.group_name in _silent_groups and torch_private.is_silent(backend)


def _then(answer: Callable[..., None], name: str, key: str, *, on_nccl_too: bool = False) -> Any:
    kernel = torch.library.get_kernel(name, key).call_boxed

    def run(keys: Any, *args: Any) -> Any:
        result = kernel(keys, *args)
        at = next(at for at, argument in enumerate(args) if isinstance(argument, torch.ScriptObject))
        group = dist.ProcessGroup.unbox(args[at])
        if _is_silent(group, key) or (on_nccl_too and dist.get_backend(group) != "fake"):
            answer(group, *args[:at], args[at + 1])
            if name == "c10d::allreduce_":  # DDP takes the gradients from the work's future
                return result[0], torch_private.finished_work(result[0])
        return result

    return run


def _gather(_group: Any, outputs: list[list[Tensor]], inputs: list[Tensor], _root: int) -> None:
    for output in outputs[0] if outputs else []:
        output.detach().copy_(inputs[0].detach())


def _scatter(group: Any, outputs: list[Tensor], inputs: list[list[Tensor]], _root: int) -> None:
    if inputs:
        outputs[0].detach().copy_(inputs[0][group.rank()].detach())


def _reduce(group: Any, tensors: list[Tensor], reduction: Any) -> None:
    """The other reductions of equal values give that value."""
    kind = torch_private.reduction_of(reduction)
    for tensor in map(Tensor.detach, tensors):
        if kind == dist.ReduceOp.SUM and tensor.dtype != torch.bool:
            tensor.mul_(group.size())
        elif kind == dist.ReduceOp.PRODUCT and tensor.dtype != torch.bool:
            tensor.pow_(group.size())
        elif kind == dist.ReduceOp.BXOR and group.size() % 2 == 0:
            tensor.zero_()


def _reduce_scatter(group: Any, outputs: list[Tensor], inputs: list[Any], reduction: Any) -> None:
    for output, whole in zip(outputs, inputs, strict=True):
        parts = whole.reshape(group.size(), *output.shape) if isinstance(whole, Tensor) else whole
        output.detach().copy_(parts[group.rank()].detach())
    _reduce(group, outputs, reduction)


def _reduce_scatter_one(group: Any, output: Tensor, whole: Tensor, reduction: Any) -> None:
    _reduce_scatter(group, [output], [whole], reduction)


def _all_to_all(group: Any, output: Tensor, whole: Tensor, output_sizes: list[int]) -> None:
    if len(set(output_sizes)) > 1 or output.shape != whole.shape:
        raise WillItFitError("with --ranks, an all-to-all of unequal parts needs the nccl backend")
    output.detach().view(group.size(), -1).copy_(whole.detach().view(group.size(), -1)[group.rank()])


_ANSWERS: dict[str, Callable[..., None]] = {
    "c10d::allreduce_": _reduce,
    "c10d::allreduce_coalesced_": _reduce,
    "c10d::reduce_": _reduce,
    "c10d::reduce_scatter_": _reduce_scatter,
    "c10d::reduce_scatter_tensor_coalesced_": _reduce_scatter,
    "c10d::_reduce_scatter_base_": _reduce_scatter_one,
    "c10d::scatter_": _scatter,
    "c10d::alltoall_base_": _all_to_all,
}
