"""CNN inference on Tesla T4, torch 2.11.0+cu130. Model-written; the .json has the source."""

import json

import torch
from uncapped_cnn import build, peak

SIZES = [
    (352, 8),
    (352, 29),
    (80, 128),
    (272, 56),
    (384, 16),
    (512, 256),
    (32, 16),
    (32, 4),
    (512, 1),
    (64, 64),
    (80, 2),
    (80, 1),
    (400, 179),
    (32, 1),
    (80, 16),
    (256, 32),
    (224, 16),
    (64, 2),
    (352, 128),
    (224, 64),
    (128, 179),
    (512, 32),
    (272, 8),
    (64, 1),
]

got = {}
net = build()
for side, batch in SIZES:
    torch.cuda.empty_cache()
    got[f"s{side}_b{batch}_peak"] = peak(net, side, batch)
print(json.dumps(got))
