"""The virtual GPU: PyTorch's CUDA build on a runtime that keeps the books and launches no kernels.

Read in this order: `attachment` puts it in place, `runtime/` stands in for CUDA, and `dispatch/` gives
each operator its values. `state` is the record of what was left out.
"""
