"""PyTorch's operator database says whether `measure` foresees every call that takes a cuBLAS workspace."""

import gc
import itertools
from contextlib import nullcontext, suppress

import pytest
import torch
from torch.utils._pytree import tree_leaves

from willitfit import MiB, WillItFitError, measure, torch_private
from willitfit.measuring import counters


def forward_and_backward(operator, sample):
    arguments = (sample.input, sample.args, sample.kwargs)
    results = tree_leaves(operator(sample.input, *sample.args, **sample.kwargs))
    outputs, leaves = (
        [each for each in values if getattr(each, "requires_grad", False) and each.layout == torch.strided]
        for values in (results, tree_leaves(arguments))
    )
    if outputs and leaves:
        torch.autograd.grad([each.abs().sum() for each in outputs], leaves, allow_unused=True)


def workspace_bytes(operator, sample, tool):
    """The workspaces are what PyTorch frees when it is asked to clear them."""
    torch._C._cuda_clearCublasWorkspaces()
    with tool() as measured:
        forward_and_backward(operator, sample)
    torch_private.wait_for_autograd()
    gc.collect()
    held_bytes = counters.requested_bytes()
    torch._C._cuda_clearCublasWorkspaces()
    return held_bytes - counters.requested_bytes(), measured


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_each_operator_takes_the_workspaces_of_plain_pytorch_and_no_measurement_counts_them():
    from torch.testing._internal.common_methods_invocations import op_db

    gc.collect()
    gc.freeze()
    compared, users, wrong = set(), set(), set()
    try:
        for operator in (each for each in op_db if torch.float32 in each.supported_dtypes("cuda")):
            has_gradient = operator.supports_autograd
            samples = list(itertools.islice(operator.sample_inputs("cuda", torch.float32, has_gradient), 40))
            for sample in samples[:: len(samples) // 6 or 1]:
                try:
                    plain_bytes, _ = workspace_bytes(operator, sample, nullcontext)
                except Exception:  # benchmarks/virtual_op_db.py judges what the virtual GPU refuses
                    with suppress(WillItFitError):  # the next kernel reports a refused launch once more
                        torch.zeros(1, device="cuda")
                    continue
                measured_bytes, measured = workspace_bytes(operator, sample, measure)
                compared.add(operator.full_name)
                if plain_bytes >= MiB:
                    users.add(operator.full_name)
                if measured_bytes != plain_bytes or measured.held_bytes >= MiB:
                    wrong.add(operator.full_name)
    finally:
        gc.unfreeze()
    print(f"{len(compared)} operators compared, of which {len(users)} take a workspace")
    assert wrong == set() and len(compared) > 600
