"""One process as rank 0 of several: what a torchrun script finds, holds and is told."""

import pytest

DIST = """
        import torch.distributed as dist
"""


@pytest.mark.parametrize(
    ("backend", "device"), [("nccl", "cuda"), ("gloo", "cuda"), ("cpu:gloo,cuda:nccl", "cpu")]
)
def test_collectives_answer_as_if_every_rank_held_the_same(on_unused_card, backend, device):
    on_unused_card(
        DIST
        + f"""
        import warnings
        warnings.simplefilter("error", willitfit.errors.SkippedValuesWarning)
        dist.init_process_group("{backend}")
        assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (0, 4, "{backend}")
        torch.set_default_device("{device}")
        for op, expected in dict(SUM=[8, 12], PRODUCT=[16, 81], MAX=[2, 3], MIN=[2, 3], AVG=[2, 3]).items():
            for dtype in (torch.int32, torch.bfloat16):
                dist.all_reduce(x := torch.tensor([2, 3], dtype=dtype), getattr(dist.ReduceOp, op))
                assert x.tolist() == expected, (op, x)
        dist.all_gather_into_tensor(whole := torch.empty(8), torch.tensor([1.0, 2]))
        assert whole.tolist() == [1, 2] * 4
        dist.reduce_scatter_tensor(part := torch.empty(2), torch.arange(1.0, 9))
        assert part.tolist() == [4, 8]
        dist.all_to_all_single(whole, torch.arange(1.0, 9))
        assert whole.tolist() == [1, 2] * 4
        dist.scatter(part, list(torch.arange(5.0, 13).chunk(4)))
        dist.reduce(part, 0)
        assert part.tolist() == [20, 24]
        torch.set_default_device("cpu")
        for gather in (lambda: dist.all_gather_object(got, "a"), lambda: dist.gather_object("a", got)):
            got = [None] * 4
            gather()
            assert got == ["a"] * 4
        dist.broadcast_object_list(got)
        dist.barrier()
        dist.monitored_barrier(dist.new_group(backend="gloo"))
        dist.destroy_process_group()
        """,
        ranks=4,
    )


@pytest.mark.parametrize("device_id", [None, 0])
def test_subgroups_have_their_own_sizes(on_unused_card, device_id):
    on_unused_card(
        DIST
        + f"""
        dist.init_process_group(device_id={device_id})
        mesh = dist.init_device_mesh("cuda", (2, 4))
        dist.new_group([5, 6])
        for group, size in zip([*mesh.get_all_groups(), dist.new_group([0, 1, 2]), None], [2, 4, 3, 8]):
            dist.all_reduce(x := torch.ones(1, device="cuda"), group=group)
            assert x.item() == size
        dist.recv(x, 1)
        assert willitfit.values_skipped(x)
        """,
        ranks=8,
    )


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_ddp_holds_a_bucket_and_gives_this_ranks_gradients(on_unused_card, backend):
    on_unused_card(
        DIST
        + f"""
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":0:0"
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("{backend}")
        layer = nn.Linear(512, 512, bias=False, device="cuda")
        model = nn.parallel.DistributedDataParallel(layer)
        assert torch.cuda.memory_allocated() == 2 * layer.weight.nbytes
        for _ in range(3):
            model.zero_grad()
            model(torch.full((1, 512), 3.0, device="cuda")).sum().backward()
            assert torch.cuda.memory_allocated() == 3 * layer.weight.nbytes
            assert layer.weight.grad.unique().tolist() == [3]
            assert not willitfit.values_skipped(layer.weight.grad)
        with willitfit.sizes_only():
            model(torch.ones(1, 512, device="cuda")).sum().backward()
        assert willitfit.values_skipped(layer.weight.grad)
        assert [willitfit.device.context_bytes(i) > 0 for i in range(4)] == [True, False, False, False]
        """,
        ranks=4,
    )


@pytest.mark.parametrize(
    "shard",
    [
        "model = fsdp.FullyShardedDataParallel(model, auto_wrap_policy=by_layer)",
        "model = [fsdp.fully_shard(part) for part in (*model, model)][-1]",
    ],
    ids=["FSDP", "FSDP2"],
)
def test_fsdp_holds_a_shard_with_values_and_without(on_unused_card, shard):
    program = """
        import contextlib
        from torch.distributed import fsdp
        by_layer = fsdp.wrap.ModuleWrapPolicy({nn.Linear})
        dist.init_process_group("nccl")
        with willitfit.sizes_only() if SIZES_ONLY else contextlib.nullcontext():
            model = nn.Sequential(*(nn.Linear(512, 512, bias=False, device="cuda") for _ in range(4)))
            SHARD
            assert torch.cuda.memory_allocated() == 4 * 2**20 // 8
            optimizer, losses = torch.optim.Adam(model.parameters(), 1e-5), []
            for _ in range(3):
                optimizer.zero_grad()
                losses.append(model(torch.ones(2, 512, device="cuda")).square().mean())
                losses[-1].backward()
                optimizer.step()
        print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
        assert willitfit.values_skipped(*losses) if SIZES_ONLY else 0 < losses[2] < losses[0]
    """.replace("SHARD", shard)
    with_values, without = (on_unused_card(DIST + program.replace("SIZES_ONLY", on), ranks=8) for on in "01")
    assert with_values == without


def test_a_script_that_spawns_its_ranks_runs_the_first_here_and_opens_no_socket(on_unused_card):
    on_unused_card(
        DIST
        + """
        from pathlib import Path

        def main(rank, size):
            dist.init_process_group("nccl", "tcp://localhost:12355", rank=rank, world_size=size)
            dist.barrier()
            sockets = [file for file in Path("/proc/self/fd").iterdir() if file.is_socket()]
            ran.append((rank, dist.get_world_size(), sockets))

        ran, count = [], torch.cuda.device_count()
        torch.multiprocessing.spawn(main, (count,), count)
        assert ran == [(0, 2, [])]
        """,
        ranks=2,
    )


def test_state_that_other_ranks_hold_is_not_saved(on_unused_card, tmp_path):
    printed = on_unused_card(
        DIST
        + f"""
        from torch.distributed import checkpoint, fsdp, optim
        dist.init_process_group("nccl")
        checkpoint.save(fsdp.fully_shard(nn.Linear(8, 8)).state_dict(), checkpoint_id="{tmp_path}/saved")
        print(os.listdir("{tmp_path}/saved"), *willitfit.virtual.state.notes)
        model = fsdp.FullyShardedDataParallel(nn.Linear(8, 8).cuda(), use_orig_params=True)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(8).cuda()).sum().backward()
        optimizer.step()
        zero = optim.ZeroRedundancyOptimizer(nn.Linear(8, 8).cuda().parameters(), torch.optim.Adam)
        print(model.optim_state_dict(model, optimizer)["state"], willitfit.virtual.state.notes[-1])
        try:
            zero.consolidate_state_dict()
        except willitfit.WillItFitError as error:
            print(error)
        """,
        ranks=2,
    )
    assert printed.startswith("[] A distributed checkpoint was not written")
    assert "{} FSDP's optimizer state was left empty" in printed
    assert "only rank 0 runs: stop before it saves" in printed


def test_more_ranks_than_a_machine_has_cards(on_unused_card):
    program = """
        print(torch.cuda.device_count(), *map(os.environ.get, ["WORLD_SIZE", "LOCAL_WORLD_SIZE", "RANK"]))
        willitfit.setup()
    """
    printed = on_unused_card(program, ranks=64)
    assert printed.startswith("8 64 8 0\nUsing a virtual Tesla T4 (14.56 GiB) as rank 0 of 64")
    assert "losses are not" in printed


def test_a_script_that_would_wait_is_told_of_the_flag(on_unused_card):
    printed = on_unused_card(
        DIST
        + """
        def attempt(*args, **kwargs):
            try:
                dist.init_process_group(*args, **kwargs)
            except willitfit.device.RanksNeeded as error:
                print(error)

        willitfit.virtual.ranks.peers.PATIENCE_SECONDS = 0.1
        attempt("nccl")
        attempt("nccl", "tcp://localhost:12355?rank=0&world_size=3")
        os.environ.update(RANK="0", WORLD_SIZE="4", MASTER_ADDR="localhost", MASTER_PORT="12355")
        attempt()
        attempt("gloo")
        join = lambda rank: dist.init_process_group("nccl", rank=rank, world_size=2)
        for main in (join, lambda rank: rank and torch.cuda.set_device(rank)):
            try:
                torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
            except willitfit.device.RanksNeeded as error:
                print(error)
        willitfit.setup(ranks=2, gpus=1, quiet=True)
        attempt("nccl", world_size=5)
        """
    )
    assert [line.partition("run --ranks ")[2][0] for line in printed.splitlines()] == list("N344225")


def test_a_group_of_one_needs_no_flag(on_unused_card):
    on_unused_card(
        DIST
        + """
        dist.init_process_group("nccl", rank=0, world_size=1)
        dist.all_reduce(x := torch.ones(2, device="cuda"))
        assert x.tolist() == [1, 1]
        """
    )
