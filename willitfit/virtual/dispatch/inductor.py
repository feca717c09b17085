"""`torch.compile`. The wrapper that Inductor generates makes every allocation itself, and runs as it is.

Only its Triton kernels are left out, and the choices that it would make by timing them.
"""

import atexit
import os
import shutil
import tempfile
from typing import Any

from .. import state, torch_private
from ..runtime import library
from . import triton_kernels

# What Inductor decides by timing kernels, or builds round compiled ones.
_OVERRIDES = {
    "shape_padding": False,
    "max_autotune": False,
    "max_autotune_gemm": False,
    "max_autotune_pointwise": False,
    "coordinate_descent_tuning": False,
    "benchmark_fusion": False,
    "benchmark_kernel": False,
    "benchmark_combo_kernel": False,
    "triton.multi_kernel": 0,
    "triton.autotune_at_compile_time": False,
    "triton.cudagraphs": False,
    "cpp_wrapper": False,
}


def keep_caches_apart() -> None:
    """A real run must never load a graph that was compiled here. Call this before Dynamo is imported."""
    folder = str(library.loaded().folder)
    if not os.access(folder, os.W_OK):
        folder = tempfile.mkdtemp(prefix="willitfit-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ.update(
        TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor",
        TRITON_CACHE_DIR=f"{folder}/triton",
        TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE="0",
        TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE="0",
        TORCHINDUCTOR_COMPILE_THREADS="1",  # its workers would have nothing to compile
    )


class _Kernel:
    def __init__(self, source: str) -> None:
        self.source = source

    def run(self, *args: Any, **kwargs: Any) -> None:
        triton_kernels.skip("torch.compile", self.source, args, kwargs)


def replace_kernels() -> None:
    torch_private.replace_inductor_kernels(_Kernel)


def turn_timing_off() -> None:
    def with_overrides(options: dict[str, Any], uses_cuda_graphs: bool) -> dict[str, Any]:
        state.note(
            "torch.compile ran with padding and autotuning off, because Inductor decides them by timing "
            "kernels. On a real GPU they can add padded copies of matrices, and a spike while compiling."
        )
        if uses_cuda_graphs:
            state.note(
                "CUDA graphs were off. On a real GPU they keep a memory pool, which is not counted here."
            )
        return options | _OVERRIDES

    torch_private.change_inductor_options(with_overrides)
