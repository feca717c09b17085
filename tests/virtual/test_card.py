"""The card as programs see it: its size, its allocator, NVML, nvidia-smi, children, process groups."""

import re
import subprocess

import pynvml
import pytest
import torch

from willitfit import MiB
from willitfit.tools import status
from willitfit.virtual.cards import CARDS
from willitfit.virtual.runtime import library

ONE_OF_EACH_KIND = ["t4", "a100", "rtx3090", "l4", "h100", "b200", "rtx5090"]


@pytest.mark.parametrize("gpu", ONE_OF_EACH_KIND)
def test_properties_and_context(gpu, on_unused_card):
    printed = on_unused_card(
        """
        p = torch.cuda.get_device_properties(0)
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        print((p.name, p.major, p.minor, p.multi_processor_count, p.total_memory, total_bytes - free_bytes))
        assert (p.warp_size, torch.cuda.device_count(), total_bytes) == (32, 1, p.total_memory)
        assert p.L2_cache_size == willitfit.device.library.attached_card().l2_bytes
        assert p.max_threads_per_multi_processor in (1024, 1536, 2048)
        assert p.shared_memory_per_multiprocessor >= p.shared_memory_per_block_optin >= 2**16
        """,
        gpu,
    )
    assert printed.strip() == str(tuple(vars(CARDS[gpu]).values())[:6])


@pytest.mark.parametrize("gpu", ONE_OF_EACH_KIND)
def test_sorts_and_scans_run_on_every_card(gpu, on_unused_card):
    on_unused_card(
        """
        x = torch.randint(50, (20_000,))
        for work in (lambda x: x.sort().values, lambda x: x.cumsum(0), lambda x: x[x > 9], torch.unique):
            assert torch.equal(work(x.cuda()).cpu(), work(x))
        """,
        gpu,
    )


def test_a_card_of_any_size_fills_up_without_filling_the_host(on_unused_card):
    on_unused_card(
        """
        def resident_bytes():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

        before, tensors = resident_bytes(), []
        try:
            while True:
                tensors.append(torch.ones(2**28, device="cuda") + 1)
        except torch.OutOfMemoryError as error:
            assert "total capacity of 200.00 GiB" in str(error)
            assert "this process has 199.12 GiB" in str(error)
        assert len(tensors) == 198 and resident_bytes() - before < 2**27
        try:
            willitfit.setup("l4")
        except willitfit.WillItFitError as error:
            assert "cannot change cards" in str(error)
        else:
            raise AssertionError("a card in use was swapped")
        """,
        memory="200GiB",
    )


def test_addresses_are_reused_when_they_run_out(on_unused_card):
    on_unused_card(
        """
        kept = torch.full((4,), 3, device="cuda")
        for _ in range(20):
            torch.zeros(2**40, dtype=torch.uint8, device="cuda")
            torch.cuda.empty_cache()
        assert kept.tolist() == [3] * 4
        """,
        memory="2TiB",
    )


def test_expandable_segments_and_snapshots(on_unused_card):
    on_unused_card(
        """
        import warnings
        torch.cuda.memory._set_allocator_settings("expandable_segments:True")
        torch.cuda.memory._record_memory_history()
        warnings.simplefilter("error")
        blocks = [torch.full((2**23,), float(i), device="cuda") for i in range(4)]
        del blocks[1]
        torch.cuda.empty_cache()
        snapshot = torch.cuda.memory._snapshot()
        assert all(segment["is_expandable"] for segment in snapshot["segments"])
        assert "segment_unmap" in {event["action"] for event in snapshot["device_traces"][0]}
        assert [block.max().item() for block in blocks] == [0, 2, 3]
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        assert total_bytes - free_bytes == torch.cuda.memory_reserved() + 118 * 2**20
        """
    )


def test_nvml_and_nvidia_smi_agree_with_the_allocator():
    torch.ones(1, device="cuda")
    card = library.loaded().card
    used_bytes = torch.cuda.memory_reserved() + card.context_bytes
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(0)
    assert pynvml.nvmlDeviceGetName(handle) == card.name
    assert pynvml.nvmlDeviceGetMemoryInfo(handle).used == used_bytes
    assert pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).free == card.total_bytes - used_bytes
    assert [p.usedGpuMemory for p in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)] == [used_bytes]
    assert status._nvml_used_bytes(0) == used_bytes  # by UUID, as status() asks a real card
    with pytest.raises(pynvml.NVMLError_NotFound):
        pynvml.nvmlDeviceGetHandleByUUID("GPU-another")
    with pytest.raises(pynvml.NVMLError_NotSupported):
        pynvml.nvmlDeviceGetUtilizationRates(handle)

    assert re.search(
        rf"Virtual GPU.*{card.name} +{used_bytes // MiB}MiB /", subprocess.getoutput("nvidia-smi"), re.S
    )
    query = "nvidia-smi --query-gpu=name,memory.used,power.draw --format=csv"
    assert subprocess.getoutput(query + ",noheader,nounits") == f"{card.name}, {used_bytes // MiB}, [N/A]"
    assert subprocess.getoutput(query).startswith("name, memory.used [MiB], power.draw\n")
    assert subprocess.getstatusoutput("nvidia-smi --query-gpu=colour")[0] == 1


def test_a_child_process_inherits_the_card(on_unused_card):
    printed = on_unused_card(
        """
        import subprocess
        child = "import torch; print(torch.cuda.mem_get_info()[1], torch.arange(4).cuda().sum().item())"
        subprocess.run([sys.executable, "-c", child], check=True, cwd="/")
        subprocess.run([sys.executable, "-c", "import willitfit; willitfit.setup('a100')"], check=True)
        child = [sys.executable, "-c", "import willitfit; willitfit.setup()"]
        subprocess.run(child, check=True, env=os.environ | {"WILLITFIT_GPU": "h100"})
        """,
        "l4",
        "3GiB",
    ).splitlines()
    assert printed[0] == f"{3 * 2**30} 6"
    assert "A100" in printed[1] and "H100" in printed[2]


def test_ddp_on_gloo_averages_gradients(on_unused_card, tmp_path):
    on_unused_card(
        f"""
        import torch.distributed as dist
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1, device="cuda"))
        for _ in range(3):
            model.zero_grad()
            model(torch.full((1, 2), 1.0 + 2 * rank, device="cuda")).sum().backward()
            assert model.module.weight.grad.tolist() == [[2, 2]]
        with willitfit.sizes_only():
            model(torch.ones(1, 2, device="cuda")).sum().backward()
        dist.barrier()
        dist.destroy_process_group()
        assert rank or os.wait()[1] == 0
        """
    )


def test_fsdp2_on_the_fake_group_holds_one_shard(on_unused_card):
    on_unused_card(
        """
        from torch.distributed.fsdp import fully_shard
        from torch.testing._internal.distributed.fake_pg import FakeStore
        torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
        model = nn.Sequential(*(nn.Linear(512, 512, bias=False, device="meta") for _ in range(4)))
        mesh = torch.distributed.init_device_mesh("cuda", (8,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        model.to_empty(device="cuda")
        for layer in model:
            layer.reset_parameters()
        assert torch.cuda.memory_allocated() == 4 * 512 * 512 * 4 // 8
        assert 0 < model[0].weight.to_local().abs().max() <= 512**-0.5
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            model(torch.ones(2, 512, device="cuda")).sum().backward()
            optimizer.step()
        assert model[0].weight.grad.to_local().shape == (64, 512)
        """
    )


def test_the_profiler_still_hears_of_allocations(on_unused_card):
    on_unused_card(
        """
        with torch.profiler.profile(profile_memory=True) as profile:
            x = torch.ones(1024, device="cuda")
        assert max(event.device_memory_usage for event in profile.events()) == 4096
        """
    )


def test_exit_waits_while_autograds_thread_is_busy(on_unused_card):
    printed = on_unused_card(
        """
        import hashlib, threading

        def work():
            open(f"/proc/self/task/{threading.get_native_id()}/comm", "w").write("pt_autograd_0")
            named.set()
            hashlib.pbkdf2_hmac("sha256", b"", b"", 100_000)
            os.write(1, b"finished")

        named = threading.Event()
        threading.Thread(target=work, daemon=True).start()
        named.wait()
        willitfit.virtual.shutdown.wait_for_autograd()
        os._exit(0)
        """
    )
    assert printed == "finished"


@pytest.mark.slow
def test_a_script_may_end_on_backward(on_unused_card):
    for _ in range(30):
        on_unused_card("ORDERLY_EXIT = True; nn.Linear(4, 4).cuda()(torch.ones(4).cuda()).sum().backward()")


def test_an_oom_that_is_kept_holds_no_arguments_of_the_kernel():
    before = torch.cuda.memory_allocated()
    with pytest.raises(torch.OutOfMemoryError) as caught:
        torch.ones(MiB, 1, device="cuda") * torch.ones(MiB, device="cuda")
    assert caught.tb and torch.cuda.memory_allocated() <= before
