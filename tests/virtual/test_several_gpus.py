"""One process with several cards: each has books of its own, and values cross between them."""

import pytest

from willitfit import WillItFitError, setup

OOM = """
        def failure(work):
            try:
                work()
            except torch.OutOfMemoryError as error:
                return str(error)
"""


def test_each_card_has_its_own_memory_and_context(on_unused_card):
    on_unused_card(
        OOM
        + """
        import pynvml, subprocess
        from willitfit import GiB, MiB, device
        query = "nvidia-smi --query-gpu=index,memory.used --format=csv,noheader,nounits"
        above = int(subprocess.getoutput(query).split()[1])  # what our parent processes use
        assert torch.cuda.device_count() == 3
        kept = [torch.empty(size * MiB, dtype=torch.uint8, device=i) for i, size in [(0, 700), (2, 500)]]
        assert [device.context_bytes(i) for i in range(3)] == [118 * MiB, 0, 118 * MiB]
        message = failure(lambda: kept[0].to(2))
        assert "GPU 2 has a total capacity of 1024.00 MiB of which 406.00 MiB is free" in message
        assert "this process has 618.00 MiB" in message

        pynvml.nvmlInit()
        uuids = [f"GPU-{torch.cuda.get_device_properties(i).uuid}" for i in range(3)]
        handles = list(map(pynvml.nvmlDeviceGetHandleByUUID, uuids))
        assert [pynvml.nvmlDeviceGetMemoryInfo(h).used // MiB for h in handles] == [818, 0, 618]
        assert [len(pynvml.nvmlDeviceGetComputeRunningProcesses(h)) for h in handles] == [1, 0, 1]
        assert subprocess.getoutput(query).splitlines() == [f"0, {above + 818}", "1, 0", "2, 618"]
        assert subprocess.getoutput(query + " -i 2") == "2, 618"
        assert subprocess.getoutput("nvidia-smi").count("618MiB") == 2

        del kept[1]
        torch.cuda.empty_cache()
        assert [torch.cuda.mem_get_info(i)[0] // MiB for i in (0, 2)] == [206, 906]
        torch.cuda.memory._set_allocator_settings("expandable_segments:True")
        kept.append(torch.empty(800 * MiB, dtype=torch.uint8, device=1))
        assert [torch.cuda.mem_get_info(i)[0] // MiB for i in range(3)] == [206, 106, 906]
        del kept[1]
        torch.cuda.empty_cache()
        assert torch.cuda.mem_get_info(1)[0] == 906 * MiB
        try:
            torch.ones(1, device=3)
        except RuntimeError as error:
            assert "invalid device ordinal" in str(error)
        else:
            raise AssertionError("there is a fourth card")
        """,
        memory="1GiB",
        gpus=3,
    )


def test_a_checkpoint_loads_onto_the_card_that_it_was_saved_from(on_unused_card):
    on_unused_card(
        OOM
        + """
        import io
        file = io.BytesIO()
        torch.save(torch.arange(2**23, device=0), file)
        full = torch.empty(850 * 2**20, dtype=torch.uint8, device=0)
        torch.cuda.set_device(1)
        assert "GPU 0 has" in failure(lambda: torch.load(io.BytesIO(file.getvalue())))
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cuda:1")
        assert (loaded[-1].item(), torch.cuda.memory_allocated(1)) == (2**23 - 1, 2**26)
        """,
        memory="1GiB",
        gpus=2,
    )


def test_a_model_split_over_two_cards_and_one_copied_to_both_train_as_on_the_cpu(on_unused_card):
    on_unused_card(
        """
        import copy
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
        x = torch.randn(6, 2, 4, 4)
        split, whole = copy.deepcopy(model).cuda(), copy.deepcopy(model).cuda()
        split[3].to(1)
        outputs = [model(x), split[3](split[:3](x.cuda()).to(1)), nn.DataParallel(whole)(x)]
        assert [str(output.device) for output in outputs] == ["cpu", "cuda:1", "cuda:0"]
        results = []
        for output, net in zip(outputs, (model, split, whole)):
            output.square().sum().backward()
            results.append([output, *(p.grad for p in net.parameters())])
            torch.testing.assert_close(results[-1], results[0], check_device=False)
            assert not willitfit.values_skipped(*results[-1])
        assert torch.equal(x.cuda().transpose(0, 2).to(1, torch.float64).cpu(), x.transpose(0, 2).double())
        try:
            x.cuda(0) + x.cuda(1)
        except RuntimeError as error:
            assert "cuda:0" in str(error) and "cuda:1" in str(error)
        else:
            raise AssertionError("tensors of two cards were added")
        """,
        gpus=2,
    )


def test_operators_use_the_generator_and_the_memory_of_their_own_card(on_unused_card):
    on_unused_card(
        """
        draws = [torch.rand(4, device=1).cpu() for _ in range(2)]
        assert not torch.equal(*draws)
        assert torch.linalg.inv(torch.eye(2, device=1)).device.index == 1
        """,
        gpus=2,
    )


def test_data_parallel_takes_the_same_bytes_with_values_and_without(on_unused_card):
    program = """
        import contextlib
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":0:0"
        with willitfit.sizes_only() if {sizes_only} else contextlib.nullcontext():
            model = nn.DataParallel(nn.Linear(1024, 1024, bias=False).cuda())
            model(torch.ones(8, 1024)).sum().backward()
        assert willitfit.values_skipped(model.module.weight.grad) == {sizes_only}
        print(*(torch.cuda.max_memory_allocated(i) for i in range(2)))
    """
    peaks = [on_unused_card(program.format(sizes_only=on), gpus=2).split() for on in (False, True)]
    assert peaks[0] == peaks[1]
    # The first card holds the weights, their gradient and the sum. The copy goes before backward.
    assert [int(peak) // 2**22 for peak in peaks[0]] == [3, 1]


def test_collectives_between_the_cards_of_one_process(on_unused_card):
    on_unused_card(
        """
        from torch.cuda import nccl
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.int64):
            parts = [(torch.randn(999) * 30 * torch.logspace(-8, 0, 999)).to(dtype) for _ in range(3)]
            whole = torch.stack(parts).to(torch.float64 if dtype.is_floating_point else torch.int64)
            for number, expected in enumerate([whole.sum(0), whole.prod(0), whole.amax(0), whole.amin(0)]):
                on_cards = [part.to(i) for i, part in enumerate(parts)]
                nccl.all_reduce(on_cards, op=number)
                for result in on_cards:
                    torch.testing.assert_close(result.cpu(), expected.to(dtype))
        inputs = [torch.arange(3.0, device=i) + 10 * i for i in range(3)]
        outputs = [torch.empty(1, device=i) for i in range(3)]
        nccl.reduce_scatter(inputs, outputs)
        assert [output.item() for output in outputs] == [30, 33, 36]
        nccl.all_gather(outputs, inputs)
        assert [tensor.tolist() for tensor in inputs] == [[30, 33, 36]] * 3
        """,
        gpus=3,
    )


def test_cuda_visible_devices_chooses_among_the_cards(on_unused_card):
    on_unused_card(
        """
        import subprocess
        query = "nvidia-smi --query-gpu=memory.used --format=csv,noheader,nounits"
        above = subprocess.getoutput(query).split()[0]  # what our parent processes use
        os.environ["CUDA_VISIBLE_DEVICES"] = "2,0"
        x = torch.ones(1, device=0)
        assert torch.cuda.device_count() == 2
        assert subprocess.getoutput(query).split() == [above, "0", "120"]
        child = "import willitfit; willitfit.setup(); import os; print(os.environ['CUDA_VISIBLE_DEVICES'])"
        printed = subprocess.check_output([sys.executable, "-c", child], text=True)
        assert printed.startswith("Using 3 virtual Tesla T4 GPUs (14.56 GiB each)")
        assert printed.endswith("2,0\\n")
        """,
        gpus=3,
    )


def test_managed_memory_is_counted_apart(on_unused_card):
    on_unused_card(
        """
        import ctypes
        runtime, pointer = ctypes.CDLL(None), ctypes.c_void_p()
        free_bytes, _ = torch.cuda.mem_get_info()
        for _ in range(2):
            assert runtime.cudaMallocManaged(ctypes.byref(pointer), ctypes.c_size_t(2**31), 1) == 0
            ctypes.memset(pointer, 1, 4096)
            assert torch.cuda.mem_get_info()[0] == free_bytes
            assert runtime.cudaFree(pointer) == 0
        assert willitfit.device.managed_bytes() == 2**31
        """,
        memory="1GiB",
    )


@pytest.mark.parametrize(
    "option", [{"gpus": 0}, {"gpus": 17}, {"gpus": "2"}, {"ranks": 2.5}, {"ranks": True}]
)
def test_a_count_that_cannot_be(option):
    with pytest.raises(WillItFitError, match="takes a whole number from 1 to"):
        setup(**option)


def test_the_count_is_fixed_once_torch_has_asked(on_unused_card):
    printed = on_unused_card(
        """
        torch.cuda.is_available()
        try:
            willitfit.setup(gpus=2)
        except willitfit.WillItFitError as error:
            print(error)
        """
    )
    assert "cannot change cards: restart Python" in printed
