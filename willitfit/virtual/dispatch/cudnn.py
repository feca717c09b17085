"""Stand-ins for the part of cuDNN that cannot be answered without a card: RNNs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import state, torch_private

_RECURRENT = [
    f"aten::{cell}.{form}" for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")
]


def _flatten_weights(_keys: Any, weights: list[Tensor], *_: Any) -> Tensor:
    """Move an RNN's weights into one buffer, as `flatten_parameters()` does for cuDNN."""
    buffer = weights[0].new_zeros(sum(weight.numel() for weight in weights))
    for weight, place in zip(weights, buffer.split([weight.numel() for weight in weights]), strict=True):
        weight.set_(place.view(weight.shape).copy_(weight))
    return buffer


def _without_cudnn(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        was_enabled = torch.backends.cudnn.enabled
        state.activity.recurrent_layers += was_enabled
        torch_private.enable_cudnn(False)
        try:
            return kernel(*args, **kwargs)
        finally:
            torch_private.enable_cudnn(was_enabled)

    return run


def reroute_recurrent_layers() -> None:
    """Send RNNs down PyTorch's own CUDA path. Only cuDNN knows how much it would keep for backward."""
    kernels = {name: _without_cudnn(torch.library.get_kernel(name, "CUDA").call_boxed) for name in _RECURRENT}
    torch_private.replace_kernels("AutogradCUDA", kernels)
    torch_private.replace_kernels("CUDA", kernels | {"aten::_cudnn_rnn_flatten_weight": _flatten_weights})
