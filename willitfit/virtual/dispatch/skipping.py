"""Which work is too big for the host, and which is still done in `sizes_only()`.

The rule looks at sizes alone, never at a clock, so a program skips the same work on every machine.
A skipped result reads as zeros. Small operators go on computing from it, which keeps a loss finite
and a loop's bookkeeping right, but their results are marked as skipped too.
"""

import math
import os
from typing import Any

from torch import Tensor

from ...units import GiB, KiB, MiB, parse_bytes
from . import host_views
from .operators import Operator

# The host RAM that values may take. The limits on one operator grow with it.
HOST_BYTES = parse_bytes(os.environ.get("WILLITFIT_HOST_MEMORY") or GiB)
TENSOR_BYTES = HOST_BYTES // 4
MULTIPLY_ADDS = 16 * HOST_BYTES
SMALL_BYTES = MiB
TINY_BYTES = 64 * KiB


def is_bookkeeping(operator: Operator, arguments: dict[str, Any], results: list[Tensor]) -> bool:
    """What `sizes_only()` still computes, because programs branch on it: masks, indices and scalars."""
    for result in results:
        if result.is_floating_point() or result.is_complex():
            if result.numel() > 1:
                is_upload = operator.rule.copies and not getattr(arguments["src"], "is_cuda", False)
                return is_upload and result.nbytes <= KiB
            return all(tensor.numel() <= 1 for tensor in operator.sources(arguments) + results)
    sources = operator.sources(arguments)
    is_small = all(tensor.nbytes <= 4 * SMALL_BYTES for tensor in sources + results)
    # A one-hot mask of experts may be large.
    return is_small or host_views.marks_of(sources) & ~host_views.CHOICE == host_views.ROUTING


def is_affordable(
    operator: Operator, arguments: dict[str, Any], sources: list[Tensor], results: list[Tensor], tainted: bool
) -> bool:
    """Whether to compute a call. It is `tainted` if one of its sources was skipped."""
    touched = results if operator.rule.looks_up else sources + results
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
    rule = operator.rule
    if rule.left_factor:
        return results[0].numel() * arguments[rule.left_factor].shape[-1]
    if rule.convolves:
        image = arguments.get("grad_output", results[0] if results else arguments["weight"])
        if "output_padding" in operator.names and arguments.get("transposed", True):
            image = arguments.get("input", arguments.get("self"))
        return image.numel() * math.prod(arguments["weight"].shape[1:])
    if rule.attends:
        return 2 * arguments["query"].numel() * max(arguments["key"].shape[1:-1])
    return 0
