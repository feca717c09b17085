"""Which work is too big for the host, and the warning for a program that reads a skipped result.

The rule looks at sizes alone, never at a clock, so a program skips the same work on every machine.
A skipped result reads as zeros. Small operators go on computing from it, which keeps a loss finite
and a loop's bookkeeping right, but their results are marked as skipped too.
"""

import math
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import SkippedValuesWarning
from ...units import GiB, KiB, MiB, parse_bytes
from .. import state
from . import host_views
from .rules import Operator

# The host RAM that values may take. The limits on one operator grow with it.
HOST_BYTES = parse_bytes(os.environ.get("WILLITFIT_HOST_MEMORY") or GiB)
TENSOR_BYTES = HOST_BYTES // 4
MULTIPLY_ADDS = 16 * HOST_BYTES
SMALL_BYTES = MiB
TINY_BYTES = 64 * KiB

_LEFT_FACTOR = {"mm": "self", "bmm": "self", "addmm": "mat1", "baddbmm": "batch1", "addbmm": "batch1"}
_LEFT_FACTOR |= {"_addmm_activation": "mat1", "_int_mm": "self", "_cdist_forward": "x1"}
_LIBRARY_FOLDERS = (str(Path(torch.__file__).parent) + os.sep, str(Path(__file__).parents[1]) + os.sep)


def is_bookkeeping(operator: Operator, arguments: dict[str, Any], results: list[Tensor]) -> bool:
    """What `sizes_only()` still computes, because programs branch on it: masks, indices and scalars."""
    for result in results:
        if result.is_floating_point() or result.is_complex():
            if result.numel() > 1:
                is_upload = operator.name == "copy_" and not getattr(arguments["src"], "is_cuda", False)
                return is_upload and result.nbytes <= KiB
            return all(tensor.numel() <= 1 for tensor in operator.sources(arguments) + results)
    return all(tensor.nbytes <= 4 * SMALL_BYTES for tensor in operator.sources(arguments) + results)


def passes_unseen(operator: Operator, arguments: dict[str, Any]) -> bool:
    """Whether a skipped call is a sanity check, such as `isfinite(logits).all()`, and so reads as true."""
    is_large_check = operator.name == "all" and arguments["self"].numel() > SMALL_BYTES // 4
    return (is_large_check and "dim" not in arguments) or operator.name == "_is_all_true"


def is_affordable(
    operator: Operator, arguments: dict[str, Any], sources: list[Tensor], results: list[Tensor], tainted: bool
) -> bool:
    """Whether to compute a call. It is `tainted` if one of its sources was skipped."""
    # A lookup touches no more of its table than it returns.
    touched = results if operator.name in ("index", "index_select", "gather") else sources + results
    largest_bytes = max((tensor.nbytes for tensor in touched), default=0)
    if largest_bytes <= TINY_BYTES:
        return True
    if tainted:
        result_bytes = sum(result.nbytes for result in results)
        if result_bytes > SMALL_BYTES or largest_bytes > 4 * SMALL_BYTES:
            return False
    if largest_bytes > TENSOR_BYTES or _multiply_adds(operator, arguments, results) > MULTIPLY_ADDS:
        return False
    growth_bytes = sum(map(host_views.growth_bytes, results))
    # Small results have room of their own, so that large tensors left lying around do not starve them.
    room_bytes = HOST_BYTES + (TENSOR_BYTES // 2 if largest_bytes <= 4 * SMALL_BYTES else 0)
    return growth_bytes <= TINY_BYTES or host_views.written_bytes() + growth_bytes <= room_bytes


def _multiply_adds(operator: Operator, arguments: dict[str, Any], results: list[Tensor]) -> int:
    """The work in the operators that do far more than one step for each element."""
    name = operator.name.removesuffix("_")
    if name in _LEFT_FACTOR:
        return results[0].numel() * arguments[_LEFT_FACTOR[name]].shape[-1]
    if "conv" in name and "weight" in arguments:
        image = arguments.get("grad_output", results[0] if results else arguments["weight"])
        if "transpose" in name or arguments.get("transposed"):
            image = arguments.get("input", arguments.get("self"))
        return image.numel() * math.prod(arguments["weight"].shape[1:])
    if "attention" in name and "key" in arguments:
        return 2 * arguments["query"].numel() * max(arguments["key"].shape[1:-1])
    return 0


def note_read(tensor: Tensor, *, decides_shape: bool = False) -> None:
    """Warn, once for each line of the program, that it has read a value that was never computed."""
    state.activity.skipped_reads += 1
    if not state.sizes_only_blocks:
        cause = "it comes from work that was too big for this computer, or that ran in sizes_only()"
    elif decides_shape or tensor.dtype == torch.bool:
        cause = "sizes_only() is on"
    else:
        return  # a loss that is only logged is what sizes_only() is for
    effect = "A tensor's shape depends on it, so memory figures from here on may be too low"
    if not decides_shape:
        effect = "Memory figures hold unless the program takes another path because of it"
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        if frame.f_globals.get("__name__") == "torch.nn.init":
            return  # trunc_normal_ asks whether to draw again, and nothing hangs on the answer
        frame, level = frame.f_back, level + 1
    # Python forgets which warnings it has shown whenever a filter changes, so we remember.
    line = (frame.f_code.co_filename, frame.f_lineno)
    if line not in _warned_lines:
        message = f"This line reads a value that the virtual GPU did not compute: {cause}. {effect}."
        warnings.warn(message, SkippedValuesWarning, stacklevel=level)
        _warned_lines.add(line)


_warned_lines: set[tuple[str, int]] = set()
