"""Values for the nested tensors that nn.TransformerEncoder makes of a padded batch at inference.

A nested tensor is one dense buffer and a table of shapes on the host, so the buffer stands in for it.
The operators that `rules` does not list for this call dense ones, or are refused.
"""

import copy
from typing import Any

from torch import Tensor

from .. import torch_private
from .call import supply_values as supply_plain_values
from .operators import Operator


def _buffers(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_buffers, value))
    return value.values() if isinstance(value, Tensor) and value.is_nested else value


def supply_values(operator: Operator, arguments: dict[str, Any], result: Any, position: Any) -> Any:
    nested = {name: value for name, value in arguments.items() if getattr(value, "is_nested", False)}

    def call(**flat: Any) -> Any:
        rebuilt = {name: torch_private.nested_like(tensor, flat[name]) for name, tensor in nested.items()}
        return _buffers(operator.call(**flat | rebuilt))

    on_buffers = copy.copy(operator)
    on_buffers.call, on_buffers.runs_on_cpu = call, True
    supply_plain_values(
        on_buffers, {name: _buffers(value) for name, value in arguments.items()}, _buffers(result), position
    )
    return result
