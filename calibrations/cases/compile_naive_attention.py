"""Naive attention under torch.compile. Model-written; the .json has the source."""

import json
import math

import torch

now, peak = torch.cuda.memory_allocated, torch.cuda.max_memory_allocated
got = {}


def softmax_by_hand(scores):
    grown = (scores - scores.max(dim=-1, keepdim=True)[0]).exp()
    return grown / grown.sum(dim=-1, keepdim=True)


@torch.compile
def attend(q, k, v):
    scores = torch.einsum("bqd,bkd->bqk", q, k) / math.sqrt(k.shape[-1])
    return torch.einsum("bqk,bkd->bqd", softmax_by_hand(scores), v)


def round_trip(qkv):
    y = attend(*qkv)
    loss = y.sum()
    loss.backward()
    for t in qkv:
        t.grad = None
    return y, loss


def measure(width, length):
    tag = f"d{width}_n{length}"
    torch.cuda.empty_cache()
    qkv = [torch.randn(8, length, width, device="cuda", requires_grad=True) for _ in range(3)]
    for _ in range(2):
        y, loss = round_trip(qkv)
    torch.cuda.reset_peak_memory_stats()
    attend(*qkv).sum()
    got[tag + "_forward_peak"] = peak()
    got[tag + "_idle"] = now()
    y = attend(*qkv)
    loss = y.sum()  # noqa: F841
    got[tag + "_graph_kept"] = now()
    torch.cuda.reset_peak_memory_stats()
    round_trip(qkv)
    got[tag + "_backward_peak"] = peak()


for shape in [(16, 256), (16, 1024), (16, 4096), (16, 8192), (32, 256), (64, 4096), (128, 1024), (128, 4096)]:
    measure(*shape)

print(json.dumps(got))
