"""Fills the free blocks between live tensors, so that what comes next gets segments of its own."""

from typing import Any

import torch

from .. import torch_private
from ..units import MiB

SMALL_POOL_LIMIT_BYTES = MiB  # the allocator serves requests up to this size from a pool of their own


def segments_of(stream: torch.cuda.Stream) -> list[dict[str, Any]]:
    return [
        segment
        for segment in torch_private.segments()
        if (segment["device"], segment["stream"]) == (stream.device.index, stream.cuda_stream)
    ]


def fill_holes(stream: torch.cuda.Stream) -> list[torch.Tensor]:
    """Occupy a stream's free blocks.

    One surviving tensor keeps its whole segment reserved. The holes around it would be memory that a
    budget does not count, and a tensor that nearly fills a hole is charged for all of it. The
    tensors that fill them are the ballast.
    """
    sizes_bytes = []
    for segment in segments_of(stream):
        if any(segment["segment_pool_id"]):  # a private pool, such as a CUDA graph's
            continue
        for hole_bytes in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
            if segment["segment_type"] == "small":
                whole, rest_bytes = divmod(hole_bytes, SMALL_POOL_LIMIT_BYTES)
                sizes_bytes += [SMALL_POOL_LIMIT_BYTES] * whole + [rest_bytes]
            elif hole_bytes > SMALL_POOL_LIMIT_BYTES:
                sizes_bytes.append(hole_bytes)
    largest_first = sorted(filter(None, sizes_bytes), reverse=True)
    with torch.cuda.stream(stream):
        return [torch.empty(size, dtype=torch.uint8, device=stream.device) for size in largest_first]
