"""CNN inference on Tesla T4, torch 2.11.0+cu126. Model-written; the .json has the source."""

import json

import torch
from uncapped_cnn import build, peak

SIZES = [
    (32, 1),
    (32, 8),
    (32, 16),
    (32, 128),
    (32, 252),
    (64, 1),
    (64, 8),
    (64, 64),
    (64, 128),
    (112, 64),
    (112, 128),
    (128, 1),
    (128, 64),
    (224, 16),
    (224, 32),
    (224, 33),
    (224, 229),
    (256, 16),
    (256, 33),
    (272, 16),
    (512, 8),
    (512, 16),
    (512, 33),
    (512, 256),
]

got = {}
for side, batch in SIZES:  # the source starts a process for each size
    net = build()
    got[f"s{side}_b{batch}_peak"] = peak(net, side, batch)
    del net
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
print(json.dumps(got))
