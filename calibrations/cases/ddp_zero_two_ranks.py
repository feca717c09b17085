"""DDP with ZeroRedundancyOptimizer on two ranks. Model-written; the .json has the source."""

import json

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

dist.init_process_group("gloo")
top = torch.cuda.max_memory_allocated
stack = nn.Sequential(*(nn.Linear(2000, 2000, device="cuda") for _ in range(20)))
got = {"model": top()}
wrapped = nn.parallel.DistributedDataParallel(stack, device_ids=[0])
got["wrapped"] = top()
optimizer = ZeroRedundancyOptimizer(wrapped.parameters(), torch.optim.Adam, foreach=False)
guess, truth = wrapped(torch.randn(20, 2000, device="cuda")), torch.randn(20, 2000, device="cuda")
nn.functional.mse_loss(guess, truth).backward()
got["backward"] = top()
optimizer.step()
got["step"] = top()
dist.destroy_process_group()

print(json.dumps(got))
