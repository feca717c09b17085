"""cuDNN loads its engines at the first convolution, which is inside a forked and confined kernel."""

from dataclasses import replace

import pytest

from willitfit_grader.sandbox import bubblewrap, landlock
from willitfit_grader.sandbox.launcher import Launcher
from willitfit_grader.sandbox.session import Limits

GIVEN = ["import types, torch, willitfit\nlab = types.SimpleNamespace(outcomes=[])"]
CONVOLVE = """
from willitfit.virtual import workspaces
with willitfit.sizes_only():
    x, weight = torch.empty(32, 64, 56, 56, device="cuda"), torch.empty(64, 64, 3, 3, device="cuda")
    y = torch.nn.functional.conv2d(x, weight, padding=1)
print((torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) // x.nbytes, *workspaces.unknowns())
"""


@pytest.mark.parametrize("sandbox", ["landlock", pytest.param("bubblewrap", marks=pytest.mark.slow)])
def test_a_convolution_has_its_workspace_in_every_kernel(sandbox, master, course):
    if not (landlock.abi() if sandbox == "landlock" else bubblewrap.works()):
        pytest.skip(f"this machine has no {sandbox}")
    with Launcher(sandbox, Limits(), [], master.path, [course]) as launcher:
        for _ in range(2):
            session = launcher.kernel()
            session.limits = replace(session.limits, ram_bytes=Limits().ram_bytes)
            assert "error" not in session.ask("given", 120, cells=GIVEN)
            session.ask("begin", 10)
            assert "error" not in session.ask("run", 60, source=CONVOLVE, cell=1, line=1)
            # Winograd's engine, which cuDNN drops if cuBLASLt does not answer
            assert session.printed == b"4 cublaslt_engines\n"
            session.close()
