"""ResNet-50 and ViT-B/16 under DDP and FSDP on two L40S cards. Model-written; the .json has the source.

Start it with torchrun --standalone --nproc_per_node=2 and a configuration, such as vit_b_16_full_fp16.
"""

import json
import os
import sys
from functools import partial

import torch
import torch.distributed as dist
import torchvision
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy
from torch.nn import functional as F

BLOCKS = torchvision.models.resnet.Bottleneck, torchvision.models.vision_transformer.EncoderBlock
STRATEGIES = {"full": "FULL_SHARD", "gradop": "SHARD_GRAD_OP", "noshard": "NO_SHARD"}


def wrap(net, way, extras):
    if way == "single":
        return net
    if way == "ddp":
        return torch.nn.parallel.DistributedDataParallel(net, device_ids=[torch.cuda.current_device()])
    halves = fsdp.MixedPrecision(
        param_dtype=torch.float16, reduce_dtype=torch.float32, buffer_dtype=torch.float32
    )
    net = fsdp.FullyShardedDataParallel(
        net,
        sharding_strategy=fsdp.ShardingStrategy[STRATEGIES[way]],
        auto_wrap_policy=partial(size_based_auto_wrap_policy, min_num_params=10**6),
        mixed_precision=halves if "fp16" in extras else None,
        cpu_offload=fsdp.CPUOffload(offload_params="offload" in extras),
        device_id=torch.cuda.current_device(),
        use_orig_params=True,
    )
    if "ckpt" in extras:
        apply_activation_checkpointing(net, check_fn=lambda part: isinstance(part, BLOCKS))
    return net


def peak(name, way, *extras):
    net = wrap(torchvision.models.get_model(name).cuda(), way, extras)
    opt = torch.optim.Adam(net.parameters())
    images = torch.randn(32, 3, 224, 224, device="cuda")
    labels = torch.randint(1000, (32,), device="cuda")
    for step in range(6):
        if step == 3:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        opt.zero_grad()
        for _ in range(4 if "accum4" in extras and step >= 3 else 1):
            loss = F.cross_entropy(net(images), labels)
            loss.backward()
        opt.step()
        if step >= 3:
            torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated()


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
name = "resnet50" if sys.argv[1].startswith("resnet50") else "vit_b_16"
got = {f"{sys.argv[1]}_peak": peak(name, *sys.argv[1].removeprefix(f"{name}_").split("_"))}

if dist.get_rank() == 0:
    print(json.dumps(got))
dist.destroy_process_group()
