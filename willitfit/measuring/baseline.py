"""Puts the allocator in the same state whatever ran before, so that the same code gives the same bytes."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from .. import torch_private
from ..errors import WillItFitError
from ..units import MiB
from . import counters

SMALL_POOL_LIMIT_BYTES = MiB  # the allocator serves requests up to this size from a pool of their own

# The GPU, thread and stream of each settled block that is open; None if its warm-up ran out of memory.
_warm: list[tuple[int, int, int] | None] = []


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise WillItFitError("there is no GPU to measure: call willitfit.setup() before `import torch`")


def warm_up() -> None:
    """Make cuBLAS take its workspaces before a measurement, and not in the middle of it.

    The first matrix product on each thread allocates one and keeps it: 8.1 MiB on a T4, 32 MiB on an
    H100. The backward pass has a thread of its own, and a bias brings in cuBLASLt.
    """

    def products() -> None:
        matrix = torch.ones(16, 16, device="cuda")
        torch.addmm(matrix[0], matrix, matrix) @ matrix

    products()
    torch_private.on_autograd_thread(products)


def fill_holes(index: int) -> list[torch.Tensor]:
    """Occupy the free blocks that `empty_cache()` cannot give back.

    One surviving tensor keeps its whole segment reserved. The holes around it would be memory that a
    budget does not count, and a tensor that nearly fills a hole is charged for all of it. The
    tensors that fill them are the ballast.
    """
    here = (index, torch.cuda.current_stream(index).cuda_stream)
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
    largest_first = sorted(filter(None, sizes_bytes), reverse=True)
    return [torch.empty(size, dtype=torch.uint8, device=f"cuda:{index}") for size in largest_first]


@contextmanager
def settled(device: counters.Device = None, *, fill: bool = True) -> Iterator[None]:
    """Run a block with no garbage, no cached block and no workspace still to come, and with `fill` no hole.

    A block inside another one is settled again, since the outer block's code may have left garbage,
    cached blocks and holes. Only the workspaces are known to be there.
    """
    index = counters.index_of(device)
    here = (index, threading.get_ident(), torch.cuda.current_stream(index).cuda_stream)
    warm = here in _warm
    torch_private.wait_for_autograd(index)
    gc.collect()
    torch.cuda.empty_cache()  # first, or a workspace could land in a huge cached segment and keep it reserved
    if not warm:
        with counters.own_work(index), torch.cuda.device(index):
            with suppress(torch.OutOfMemoryError):  # under a tight cap; the block may need no product
                warm_up()
                warm = True
            torch.cuda.empty_cache()
    with counters.ballast(index, lambda: fill_holes(index) if fill else []):
        _warm.append(here if warm else None)
        try:
            yield
        finally:
            _warm.remove(here if warm else None)
