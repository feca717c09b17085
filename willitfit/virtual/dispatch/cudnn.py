"""Stand-ins for the parts of cuDNN that cannot be answered without a card: attention and RNNs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import state, torch_private

_RECURRENT = [
    f"aten::{cell}.{form}" for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")
]


def _attention(
    _keys: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Any,
    compute_log_sumexp: bool,
    *options: Any,
    **_: Any,
) -> Any:
    """Allocate what PyTorch allocates around cuDNN's attention. cuDNN's own scratch is not known."""
    state.activity.library_calls += 1
    generator = torch.cuda.default_generators[0]
    if options and options[0]:  # with dropout
        generator.set_offset(generator.get_offset() + 4)
    seed, offset = (query.new_empty((), dtype=torch.int64) for _ in range(2))
    layout = sorted(range(4), key=lambda dim: -query.stride()[dim])
    shape = (*query.shape[:3], value.shape[3])
    output = torch.empty_permuted(shape, layout, dtype=query.dtype, device=query.device)
    logsumexp = query.new_empty((*shape[:3], 1), dtype=torch.float32) if compute_log_sumexp else None
    return output, logsumexp, None, None, query.shape[2], key.shape[2], seed, offset, None


def _attention_backward(
    _keys: Any, _grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> Any:
    state.activity.library_calls += 1
    return tuple(map(torch.empty_like, (query, key, value)))


# These replace the CUDA kernel, and get their values from a twin as it would have.
KERNELS: dict[str, Callable[..., Any]] = {
    "aten::_scaled_dot_product_cudnn_attention": _attention,
    "aten::_scaled_dot_product_cudnn_attention_backward": _attention_backward,
}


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
