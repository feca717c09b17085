"""What an answer has to leave as it found it, and the errors that it has to let through."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from .assertions import CheckFailed, require


@contextmanager
def unchanged(*tensors: torch.Tensor, what: str = "a tensor that the answer was given") -> Iterator[None]:
    """Fail if the block changes the values, the dtype or the device of one of these tensors."""
    before = [tensor.detach().clone() for tensor in tensors]
    yield
    for new, old in zip(tensors, before, strict=True):
        require(new.device == old.device, f"{what} was moved to {new.device}")
        require(new.dtype == old.dtype, f"{what} was converted to {new.dtype}")
        require(torch.equal(new, old), f"{what} was changed")


@contextmanager
def still_trainable(model: nn.Module) -> Iterator[None]:
    """Fail if the block leaves a parameter frozen, or autograd turned off."""
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    yield
    cause = "`with torch.no_grad():` stops the graph, and changes nothing afterwards"
    require(torch.is_grad_enabled(), "autograd was left turned off", cause=cause)
    for name, parameter in trainable.items():
        require(parameter.requires_grad, f"the parameter {name} was left frozen")


@contextmanager
def same_mode(model: nn.Module) -> Iterator[None]:
    """Fail if the block moves a part of the model from training mode to eval mode, or back."""
    modes = {module: module.training for module in model.modules()}
    yield
    for module, was_training in modes.items():
        before, after = ("training", "eval") if was_training else ("eval", "training")
        message = f"the model arrived in {before} mode, and was left in {after} mode"
        require(module.training == was_training, message)


def assert_raises(error_type: type[Exception], work: Callable[[], object], what: str) -> None:
    """Fail unless `work()` lets an error of this type through. `what` names the reason for the error."""
    try:
        work()
    except (CheckFailed, NotImplementedError):  # a blank answer's error is a RuntimeError too
        raise
    except error_type:
        return
    raise CheckFailed(f"{what} raised no error", "the answer has to let that error through")
