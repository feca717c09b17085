"""A wide MLP on four cards under DDP, FSDP1 and FSDP2. Model-written; the .json has the source.

Start it with torchrun --standalone --nproc_per_node=4 and one of ddp, fsdp1 and fsdp2.
"""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

WIDTH = 8192


def ddp(net):
    return nn.parallel.DistributedDataParallel(net.cuda())


def fsdp1(net):
    by_layer = ModuleWrapPolicy({nn.Linear})
    return fsdp.FullyShardedDataParallel(
        net, auto_wrap_policy=by_layer, device_id=torch.cuda.current_device()
    )


def fsdp2(net):
    for layer in net[::2]:
        fsdp.fully_shard(layer)
    return fsdp.fully_shard(net.cuda())


def peak(wrap):
    parts = [part for _ in range(6) for part in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    net = wrap(nn.Sequential(*parts[:-1]))
    opt = torch.optim.Adam(net.parameters())
    wanted, x = [torch.randn(256, WIDTH).cuda() for _ in range(2)]
    for _ in range(4):
        opt.zero_grad()
        y = net(x)
        loss = nn.functional.mse_loss(y, wanted)
        loss.backward()
        opt.step()
        torch.cuda.synchronize()  # the source reads the loss here
    return torch.cuda.max_memory_allocated()


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
got = {f"{sys.argv[1]}_peak": peak({"ddp": ddp, "fsdp1": fsdp1, "fsdp2": fsdp2}[sys.argv[1]])}

if dist.get_rank() == 0:
    print(json.dumps(got))
dist.destroy_process_group()
