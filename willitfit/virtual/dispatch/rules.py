"""What the virtual GPU needs to know about one operator, read from its schema and its name."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import torch_private

# In-place operators whose result does not depend on what was there before.
_OVERWRITES = (
    r"(_foreach_)?(copy|zero)_|fill_"
    r"|(uniform|normal|random|bernoulli|exponential|geometric|cauchy|log_normal)_"
)
# These size their results by a count that their CUDA kernel reads back from the card.
_READS_A_COUNT = r"nonzero|_unique2?|unique_(dim|consecutive|dim_consecutive)"
# These size or check their results by calling other operators, which therefore need values too.
_NEEDS_INNER_VALUES = r"bincount|repeat_interleave|segment_reduce|normal"
# These kernels cannot run. cuSOLVER, MAGMA and cuFFT plan their work by asking the card, and mode
# and torchvision's nms read whole arrays back from it.
_NEEDS_A_LIBRARY = (
    r"_fft_.*|_?linalg_(?!vector_norm|cross|matrix_exp|powsum).*|_?cholesky.*|geqrf|ormqr|triangular_solve"
    r"|mode|nms"
)
# Half precision is slow on the CPU, or missing. CUDA's kernels accumulate in float32 anyway.
_WORKS_IN_FLOAT32 = r".*(mm|mv|dot|conv|attention|_norm(_|$)|_pool|_cell|upsample|grid_sampler|loss|cdist).*"
_CUDNN_CONVOLUTION = r"cudnn_convolution.*|convolution_backward"

_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among some arguments or results, those in lists included."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple) and value and type(value[0]) is not int:
            found += tensors_in(value)
    return found


class Operator:
    def __init__(self, full_name: str) -> None:
        self.full_name = full_name
        self.name = full_name.partition("::")[2].partition(".")[0]
        self.call = torch_private.operator_named(full_name)
        arguments = torch_private.schema_of(full_name).arguments
        self.names = [argument.name for argument in arguments]
        self.defaults = {a.name: a.default_value for a in arguments if a.has_default_value()}
        self.written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
        self.outs = [a.name for a in arguments if a.is_out]
        self.overwritten = {*self.outs, "self"} if self._is(_OVERWRITES) else set(self.outs)
        # Batch norm updates its running statistics although its schema does not say so.
        if (
            "running_mean" in self.names
            and "backward" not in self.name
            and "running_mean" not in self.written
        ):
            self.written += ["running_mean", "running_var"]
        self.tensor_positions = [
            position
            for position, argument in enumerate(arguments)
            if str(argument.type) in ("Tensor", "Optional[Tensor]") and not argument.kwarg_only
        ]
        self.takes_numbers = torch_private.takes_numbers_as_tensors(full_name)
        self.runs_on_cpu = torch_private.has_cpu_kernel(full_name)
        self.is_random = torch.Tag.nondeterministic_seeded in self.call.tags or "generator" in self.names
        self.reads_a_count = self._is(_READS_A_COUNT)
        self.needs_inner_values = self._is(_NEEDS_INNER_VALUES)
        self.needs_a_library = self._is(_NEEDS_A_LIBRARY)
        self.cpu_goes_first = self.reads_a_count or self.needs_a_library
        returns_what_it_writes = (
            self.written in ([], ["self"], self.outs) or full_name == "aten::cudnn_batch_norm"
        )
        self.can_skip_at_a_glance = returns_what_it_writes and self.name not in ("copy_", "zero_")
        self.works_in_float32 = self._is(_WORKS_IN_FLOAT32)
        self.is_convolution = self._is(_CUDNN_CONVOLUTION)

    def _is(self, pattern: str) -> bool:
        return re.fullmatch(pattern, self.name) is not None

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments that were passed, by name."""
        return dict(zip(self.names, args, strict=False), **kwargs)

    def targets(self, arguments: dict[str, Any]) -> list[Tensor]:
        """The tensors that a call changes in place."""
        names = self.written
        if "running_mean" in names and not arguments.get("training", True):
            names = self.outs
        return tensors_in(map(arguments.get, names)) if names else []

    def sources(self, arguments: dict[str, Any]) -> list[Tensor]:
        """The tensors whose values a call reads."""
        if not self.overwritten:
            return tensors_in(arguments.values())
        return tensors_in([value for name, value in arguments.items() if name not in self.overwritten])

    def with_numbers_as_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The 2 in `x * 2` is a tensor in C++ but reaches Python as a number. Make it a tensor again.

        Such a tensor never widens a result as an ordinary one can, so it gets the result's dtype.
        """
        for position in self.tensor_positions:
            if position < len(args) and type(number := args[position]) in _NUMBER_DTYPES:
                with torch_private.without_torch_function():
                    dtype = torch.result_type(tensors_in(args)[0], number)
                    tensor = _one(dtype) if self.takes_numbers else _scalar(number).to(dtype)
                args = (*args[:position], tensor, *args[position + 1 :])
        return args


def _scalar(number: complex) -> Tensor:
    return torch.scalar_tensor(number, dtype=_NUMBER_DTYPES[type(number)])


@functools.cache
def _one(dtype: torch.dtype) -> Tensor:
    """Serves for any number when only the CUDA kernel sees it, since that computes nothing."""
    with torch.inference_mode(False):
        return torch.ones((), dtype=dtype)
