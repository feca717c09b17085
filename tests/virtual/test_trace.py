"""Values change nothing in what is allocated: random nets leave the same trace of allocator events."""

import pytest

TRAIN_RANDOM_NETS = """
    import contextlib, gc, hashlib, itertools, random
    from torch.utils.checkpoint import checkpoint
    from willitfit.virtual import torch_private
    from willitfit.virtual.dispatch import cudnn
    from willitfit.virtual.runtime import library

    gc.disable()  # when it runs depends on how many Python objects were made

    def allow_launches(*_):
        library.loaded().thread.state.in_operator = 1

    if MODE == "unwrapped":  # PyTorch's kernels as they come, with no Python under the dispatcher
        torch_private._libraries.clear()
        cudnn.reroute_recurrent_layers()
        allow_launches()

    class Lambda(nn.Module):
        def __init__(self, function, inner):
            super().__init__()
            self.function, self.inner = function, inner

        def forward(self, x):
            return self.function(self.inner, x)

    def layer(rng, depth):
        plain = [
            lambda: nn.Linear(16, 16), lambda: nn.Conv1d(8, 8, 3, padding=1), lambda: nn.BatchNorm1d(8),
            lambda: nn.LayerNorm(16), nn.GELU, nn.Dropout, lambda: nn.MaxPool1d(3, 1, 1),
            lambda: nn.Sequential(nn.Linear(16, 16), nn.ReLU(inplace=True)),
            lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
            lambda: Lambda(lambda inner, x: inner(x)[0], nn.GRU(16, 16, batch_first=True)),
        ]
        around = [
            lambda inner, x: x + inner(x), lambda inner, x: inner(inner(x)),
            lambda inner, x: inner(x) * 0.5 - x,
            lambda inner, x: checkpoint(inner, x, use_reentrant=False),
            lambda inner, x: torch.cat([inner(x), x], 2)[..., ::2],
        ]
        if depth and rng.random() < 0.5:
            return Lambda(rng.choice(around), layer(rng, depth - 1))
        return rng.choice(plain)()

    for seed in range(20):
        rng = random.Random(seed)
        torch.cuda.memory._record_memory_history(context=None)
        with willitfit.sizes_only() if MODE == "sizes only" else contextlib.nullcontext():
            model = nn.Sequential(nn.Linear(16, 16), *(layer(rng, 2) for _ in range(4))).cuda()
            options = rng.choice([{}, {"foreach": False}, {"fused": True}])
            optimizer = rng.choice([torch.optim.SGD, torch.optim.AdamW])(model.parameters(), 1e-3, **options)
            for step in range(3):
                with torch.autocast("cuda", enabled=seed % 3 == 0):
                    batch = torch.randn(rng.randint(2, 9), 8, 16, device="cuda")
                    loss = model(batch).float().square().mean()
                if MODE == "unwrapped":
                    loss.register_hook(allow_launches)
                loss.backward()
                if step:
                    optimizer.step()
                    optimizer.zero_grad()
        assert MODE != "values" or (loss.item() > 0 and not willitfit.values_skipped(loss))
        events = torch.cuda.memory._snapshot()["device_traces"][0]
        trace = [(event["action"], event["addr"], event["size"]) for event in events if "addr" in event]
        # Autocast empties its cache in the order of a hash table, which differs from run to run.
        runs = itertools.groupby(trace, lambda event: event[0].startswith("free"))
        trace = [event for frees, run in runs for event in (sorted(run) if frees else run)]
        print(seed, len(trace), hashlib.sha256(repr(trace).encode()).hexdigest())
        torch.cuda.memory._record_memory_history(None)
"""


@pytest.mark.parametrize("gpu", ["t4", pytest.param("a100", marks=pytest.mark.slow)])
def test_the_trace_is_the_same_with_values_on_and_off(gpu, on_unused_card):
    unwrapped, values, sizes = (
        on_unused_card(f"    MODE = {mode!r}{TRAIN_RANDOM_NETS}", gpu).splitlines()
        for mode in ("unwrapped", "values", "sizes only")
    )
    assert len(unwrapped) == 20 and all(int(line.split()[1]) > 100 for line in unwrapped)
    assert values == unwrapped
    assert sizes == unwrapped
