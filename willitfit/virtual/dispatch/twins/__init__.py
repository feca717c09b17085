"""CPU twins for the operators that exist only on CUDA, or that return something else there.

A twin takes the operator's arguments by name, as CPU tensors, and returns its results in order.
None, or a result left off the end, stands for a buffer whose content nothing reads.
"""

from . import attention, convolution, layers, normalization, recurrent
from .registry import TWINS

__all__ = ["TWINS", "attention", "convolution", "layers", "normalization", "recurrent"]
