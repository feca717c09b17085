"""Twins for cuDNN's convolutions and spatial transformers, and for the depthwise kernels."""

from typing import Any

import torch
from torch import Tensor

from .registry import twin_of

aten = torch.ops.aten


def _convolve(call: dict[str, Any], groups: int) -> Tensor:
    transposed = "output_padding" in call
    geometry = (
        call["stride"],
        call["padding"],
        call["dilation"],
        transposed,
        call.get("output_padding", [0]),
    )
    return aten.convolution(call["self"], call["weight"], call.get("bias"), *geometry, groups)


@twin_of("cudnn_convolution", "cudnn_convolution_transpose")
def _convolution(**call: Any) -> Tensor:
    return _convolve(call, call["groups"])


@twin_of("_conv_depthwise2d", "conv_depthwise3d")
def _depthwise_convolution(**call: Any) -> Tensor:
    return _convolve(call, call["self"].shape[1])


@twin_of("cudnn_grid_sampler")
def _grid_sampler(self: Tensor, grid: Tensor) -> Tensor:
    return aten.grid_sampler_2d(self, grid, 0, 0, True)  # bilinear, zero padding, aligned corners


@twin_of("cudnn_grid_sampler_backward")
def _grid_sampler_backward(self: Tensor, grid: Tensor, grad_output: Tensor) -> Any:
    return aten.grid_sampler_2d_backward(grad_output, self, grid, 0, 0, True, [True, True])
