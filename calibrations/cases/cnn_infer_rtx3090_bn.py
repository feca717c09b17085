"""CNN inference with BatchNorm on an RTX 3090. Model-written; the .json has the source."""

import json

import torch
from uncapped_cnn import build, peak

SIZES = [
    (32, 1),
    (32, 8),
    (32, 16),
    (32, 32),
    (32, 128),
    (32, 256),
    (64, 1),
    (64, 16),
    (64, 252),
    (128, 4),
    (128, 64),
    (128, 256),
    (224, 1),
    (224, 32),
    (224, 128),
    (256, 64),
    (368, 8),
    (384, 16),
    (512, 2),
    (512, 16),
    (512, 64),
    (512, 256),
]

got = {}
net = build(batch_norm=True)
for side, batch in SIZES:
    torch.cuda.empty_cache()
    got[f"s{side}_b{batch}_peak"] = peak(net, side, batch)
print(json.dumps(got))
