"""A video VAE's Conv3d, repeated, in fp32 and bf16. Model-written; the .json has the source."""

import json

import torch

got = {}


def trial(name, dtype):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    clip, kernel, offset = (
        torch.randn(s, device="cuda").to(dtype) for s in [(1, 96, 6, 626, 626), (96, 96, 3, 3, 3), (96,)]
    )
    got[name + "_before"] = torch.cuda.max_memory_allocated()
    for _ in range(4):
        result = torch.nn.functional.conv3d(clip, kernel, offset)  # noqa: F841
    got[name + "_peak"] = torch.cuda.max_memory_allocated()


trial("fp32", torch.float32)
trial("bf16", torch.bfloat16)

print(json.dumps(got))
