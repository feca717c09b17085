"""CNN inference on NVIDIA H100 PCIe, torch 2.14.0+cu130. Model-written; the .json has the source."""

import json

import torch
from uncapped_cnn import build, peak

SIZES = [
    (32, 1),
    (32, 256),
    (64, 64),
    (64, 111),
    (64, 128),
    (64, 256),
    (80, 64),
    (80, 111),
    (80, 256),
    (128, 16),
    (128, 32),
    (128, 64),
    (128, 128),
    (128, 256),
    (208, 8),
    (208, 16),
    (208, 32),
    (208, 64),
    (208, 256),
    (224, 32),
    (224, 256),
    (256, 64),
    (512, 2),
    (512, 256),
]

got = {}
net = build()
for side, batch in SIZES:
    torch.cuda.empty_cache()
    got[f"s{side}_b{batch}_peak"] = peak(net, side, batch)
print(json.dumps(got))
