"""What happens when PyTorch calls a CUDA operator on the virtual GPU.

`wrap` stands in each kernel's place, and `call` finishes the call by the operator's row in `rules`:
`skipping` decides whether it gets values, `values` computes them on the CPU, and `stand_ins` fills in
for those that it does not get. `reads` records where the program used one of those. `launches`,
`triton_kernels` and `inductor` deal with kernels that are not PyTorch's own.
"""

from ...import_hook import after_import


def install() -> None:
    """Call this once, just after torch has been imported."""
    from . import cudnn, inductor, launches, triton_kernels, wrap

    wrap.wrap_all("aten")
    wrap.wrap_nested()
    cudnn.reroute_recurrent_layers()
    launches.watch()
    inductor.keep_caches_apart()
    after_import("torchvision", lambda: wrap.wrap_all("torchvision"))
    after_import("bitsandbytes", launches.wrap_bitsandbytes)
    after_import("triton", triton_kernels.replace_launcher)
    after_import("triton.backends.nvidia.driver", triton_kernels.replace_driver)
    after_import("torch._inductor.async_compile", inductor.replace_kernels)
    after_import("torch._inductor.compile_fx", inductor.turn_timing_off)
