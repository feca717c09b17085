"""What an optimizer keeps, and what its step allocates, found by running that step on meta tensors.

A table of copies would be wrong: they depend on weight decay, `maximize`, `foreach`, the order of the
weights and PyTorch's version. Meta tensors have sizes and no memory, so any model's optimizer can run.
"""

import inspect
import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from .. import torch_private
from ..errors import WillItFitError


class _Tally:
    """The bytes of the meta storages that are alive, apart from those that it is given."""

    def __init__(self, given: list[torch.Tensor]) -> None:
        self.now_bytes = self.peak_bytes = 0
        self._known = weakref.WeakSet(tensor.untyped_storage() for tensor in given)

    def note(self, result: Any) -> None:
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                storage = tensor.untyped_storage()
                if storage not in self._known:
                    self._known.add(storage)
                    self._add(storage.nbytes())
                    weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size_bytes: int) -> None:
        self.now_bytes += size_bytes
        self.peak_bytes = max(self.peak_bytes, self.now_bytes)


def _group_bytes(kind: type[Optimizer], group: dict[str, Any]) -> tuple[int, int]:
    weights = [torch.empty_like(each, device="meta") for each in group["params"] if each.requires_grad]
    if not weights:
        return 0, 0
    gradients = [torch.empty_like(weight) for weight in weights]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    # On a GPU, `foreach` is the default. A fused step keeps the same state, and makes no temporary.
    chosen = group | {"foreach": group.get("foreach") is not False, "fused": False, "capturable": False}
    accepted = inspect.signature(kind).parameters.keys() - {"params"}
    options: dict[str, Any] = {
        name: float(value) if isinstance(value, torch.Tensor) else value
        for name, value in chosen.items()
        if name in accepted
    }
    tally = _Tally(weights + gradients)
    with torch_private.AfterEachOperator(tally.note):
        twin = kind(weights, **options)
        twin.step()
        state_bytes = tally.peak_bytes = tally.now_bytes
        twin.step()
    return state_bytes, 0 if group.get("fused") else tally.peak_bytes - state_bytes


def optimizer_bytes(optimizer: Optimizer) -> tuple[int, int]:
    """The bytes of its state, and the most that a step allocates beside it. `optimizer` is not changed."""
    name = type(optimizer).__name__
    kind = next(
        each
        for each in type(optimizer).__mro__
        if each is object or each.__module__.startswith("torch.optim")
    )
    if kind in (Optimizer, object):  # another library's kernels must not be given tensors with no memory
        raise WillItFitError(
            f"only the optimizers of torch.optim can be estimated; for {name}, use trace_step()"
        )
    try:
        groups = [_group_bytes(kind, group) for group in optimizer.param_groups]
    except (RuntimeError, TypeError) as error:
        raise WillItFitError(
            f"a step that depends on values cannot be estimated; for {name}, use trace_step()"
        ) from error
    return sum(state for state, _ in groups), max(temporary for _, temporary in groups)
