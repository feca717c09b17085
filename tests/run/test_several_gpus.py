"""`--gpus`, `--ranks` and launchers."""

import pytest

GiB = 2**30
DDP = """
import torch, torch.distributed as dist
dist.init_process_group("nccl")
print(dist.get_rank(), dist.get_world_size())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024).cuda())
optimizer = torch.optim.Adam(model.parameters())
while True:
    model(torch.randn(8, 1024, device="cuda")).sum().backward()
    optimizer.step()
"""


def test_each_gpu_has_its_figures_and_the_fullest_decides(run):
    source = "import torch\nkept = [torch.empty(2**28 * n, device=f'cuda:{n - 1}') for n in (1, 2)]\n"
    ran = run(source, "--gpus", "3")
    assert [gpu["peak_allocated_bytes"] for gpu in ran.report["gpus"]] == [GiB, 2 * GiB, 0]
    assert (ran.report["gpu_index"], sum(ran.report["peak_split_bytes"].values())) == (1, 2 * GiB)
    assert ran.says("Fits on 3 × virtual Tesla T4") and ran.says("cuda:1 2.00 GiB")
    full = run(source + "torch.empty(2**28 * 14, device='cuda:0')", "--gpus", "2").report
    assert (full["fits"], full["gpu_index"]) == (False, 0) and "on cuda:0" in full["verdict"]
    assert "--gpus N" in run(source).report["verdict"]


def test_the_split_survives_data_parallel_s_threads(run):
    source = """
        import sys, torch
        from torch import nn
        sys.setswitchinterval(1e-5)
        layers = [layer for _ in range(40) for layer in (nn.Linear(256, 256), nn.Tanh())]
        model = nn.DataParallel(nn.Sequential(*layers).cuda())
        for _ in range(3):
            model(torch.ones(2**15, 256, device="cuda")).sum().backward()
    """
    for gpu in run(source, "--gpus", "2", "--sizes-only").report["gpus"]:
        assert sum(gpu["peak_split_bytes"].values()) == gpu["peak_allocated_bytes"]


@pytest.mark.slow
def test_torchrun_is_rank_0_of_its_processes(run):
    words = ["--standalone", "--nproc-per-node", "4", "script.py"]
    ran = run(DDP, "--sizes-only", "--steps", "2", script="torchrun", arguments=words, fresh=True)
    assert (ran.stdout, ran.report["fits"], ran.report["ranks"]) == ("0 4\n", True, 4)
    assert ran.says("as rank 0 of 4") and ran.says("NCCL's own buffers")


def test_ranks(run):
    ran = run(DDP, "--sizes-only", "--steps", "2", "--ranks", "2")
    assert (ran.stdout, ran.report["fits"]) == ("0 2\n", True) and ran.says("NCCL's own buffers")


def test_a_script_that_needs_ranks_is_told_the_flag(run):
    ran = run(DDP)
    assert (ran.status, ran.report["fits"]) == (1, None) and ran.says("--ranks") and not ran.says("Traceback")
    assert "--ranks N" in run("import os; os.environ['LOCAL_RANK']").report["verdict"]
