"""Compares an answer's training with a plain loop's."""

import torch
from torch import nn


def weights_of(model: nn.Module) -> torch.Tensor:
    """A copy of all the parameters, as one float64 vector on the CPU.

    Subtract two of these for the update. Comparing the weights themselves would hide a wrong update
    behind their size.
    """
    return torch.cat([parameter.detach().cpu().double().flatten() for parameter in model.parameters()])
