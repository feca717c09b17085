"""Puts the allocator in the same state whatever ran before, so that the same code gives the same bytes."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from .. import torch_private
from ..errors import WillItFitError
from ..units import MiB
from . import counters

SMALL_POOL_LIMIT_BYTES = MiB  # the allocator serves requests up to this size from a pool of their own


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise WillItFitError("there is no GPU to measure: call willitfit.setup() before `import torch`")


def warm_up() -> None:
    """Make cuBLAS take its workspaces now, and not in the middle of a measurement.

    The first matrix product on each thread allocates one for good: 8.1 MiB on a T4, 32 MiB on an
    H100. The backward pass has a thread of its own, and a bias brings in cuBLASLt.
    """
    with torch.inference_mode(False), torch.enable_grad():
        weight = torch.ones(16, 16, device="cuda", requires_grad=True)

        def products(matrix: torch.Tensor) -> torch.Tensor:
            return torch.addmm(matrix[0], matrix, matrix) @ matrix

        def on_backward_thread(gradient: torch.Tensor) -> None:
            products(gradient)  # as a checkpointed block does when it runs again

        weight.register_hook(on_backward_thread)
        products(weight).sum().backward()
    torch_private.wait_for_autograd()


def fill_holes() -> list[torch.Tensor]:
    """Occupy the free blocks that `empty_cache()` cannot give back.

    One surviving tensor pins its whole segment. The holes around it would be room that a budget
    does not count, and a tensor that nearly fills a hole is charged for all of it.
    """
    here = (torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream)
    sizes_bytes = []
    for segment in torch.cuda.memory_snapshot():
        if (segment["device"], segment["stream"]) != here or any(segment["segment_pool_id"]):
            continue
        for hole_bytes in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
            if segment["segment_type"] == "small":
                whole, rest_bytes = divmod(hole_bytes, SMALL_POOL_LIMIT_BYTES)
                sizes_bytes += [SMALL_POOL_LIMIT_BYTES] * whole + [rest_bytes]
            elif hole_bytes > SMALL_POOL_LIMIT_BYTES:
                sizes_bytes.append(hole_bytes)
    return [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sorted(sizes_bytes, reverse=True)]


@contextmanager
def settled() -> Iterator[None]:
    """Run a block with no garbage, no cached block and no workspace still to come."""
    gc.collect()
    with counters.unwatched():
        torch.cuda.empty_cache()  # or a workspace could land in a huge cached segment, and pin it
        with suppress(torch.OutOfMemoryError):  # under a tight cap; the block may need no product
            warm_up()
        torch.cuda.empty_cache()
        before_bytes = torch.cuda.memory_allocated()
        ballast = fill_holes()
        ballast_bytes = torch.cuda.memory_allocated() - before_bytes
        counters.add_ballast(ballast_bytes)
    try:
        yield
    finally:
        with counters.unwatched():
            ballast.clear()
            counters.add_ballast(-ballast_bytes)
