"""Grouped-query attention with a float mask. Model-written; the .json has the source."""

import json

import torch
from torch.nn.functional import scaled_dot_product_attention as attend


def rise(tokens, repeat=False, dtype=torch.half):
    q = torch.randn(1, 28, tokens, 128, dtype=dtype, device="cuda")
    k, v = (torch.randn(1, 28 if repeat else 4, tokens, 128, dtype=dtype, device="cuda") for _ in "kv")
    mask = torch.full((tokens, tokens), -torch.inf, dtype=dtype, device="cuda").triu_(1)
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    attend(q, k, v, mask, enable_gqa=not repeat)
    return torch.cuda.max_memory_allocated() - start


got = {
    "gqa_4000": rise(4000),
    "gqa_8000": rise(8000),
    "repeated_16000": rise(16000, True),
    "repeated_fp32_16000": rise(16000, True, torch.float32),
}
try:
    rise(16000)
    got["oom_gqa_16000"] = 0
except torch.OutOfMemoryError:
    got["oom_gqa_16000"] = 1

print(json.dumps(got))
