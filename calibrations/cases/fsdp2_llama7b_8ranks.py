"""Llama 7B under FSDP2 on eight cards, fully checkpointed. Model-written; the .json has the source."""

import json

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
D, H, WIDE, VOCAB, T = 4096, 32, 11008, 32000, 2048


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(D))

    def forward(self, x):
        y = x.float()
        return (y * (y.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype) * self.gain


def turn(x):
    return (
        torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * angles)
        .flatten(3)
        .to(x.dtype)
    )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Norm(), Norm()
        self.q, self.k, self.v, self.o = (nn.Linear(D, D, bias=False) for _ in range(4))
        self.gate, self.up, self.down = (
            nn.Linear(D, WIDE, bias=False),
            nn.Linear(D, WIDE, bias=False),
            nn.Linear(WIDE, D, bias=False),
        )

    def work(self, x):
        y = self.first(x)
        q, k, v = (f(y).unflatten(-1, (H, -1)) for f in (self.q, self.k, self.v))
        x = x + self.o(
            F.scaled_dot_product_attention(
                *(t.transpose(1, 2) for t in (turn(q), turn(k), v)), is_causal=True
            )
            .transpose(1, 2)
            .flatten(2)
        )
        y = self.second(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))

    def forward(self, x):
        return checkpoint(self.work, x, use_reentrant=False)


with torch.device("meta"):
    net = nn.Sequential(
        nn.Embedding(VOCAB, D), *(Block() for _ in range(32)), Norm(), nn.Linear(D, VOCAB, bias=False)
    )
mesh = dist.init_device_mesh("cuda", (8,))
policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
for part in [*net[1:33], net]:
    fully_shard(part, mesh=mesh, mp_policy=policy)
net.to_empty(device="cuda")
angles = torch.ones(1, T, 1, D // H // 2, dtype=torch.complex64, device="cuda")
optimizer = torch.optim.AdamW(net.parameters(), foreach=True)
for _ in range(2):
    tokens = torch.zeros(8, T, dtype=torch.long, device="cuda")
    optimizer.zero_grad()
    logits = net(tokens).float()
    F.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
got = {"peak": torch.cuda.memory_stats()["active_bytes.all.peak"]}

print(json.dumps(got))
