"""CNN inference on Tesla T4, torch 2.11.0+cu130. Model-written; the .json has the source."""

import json

import torch
from torch import nn

torch.backends.cudnn.allow_tf32 = False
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


def stage(c_in, c_out, kernel, stride):
    conv = nn.Conv2d(c_in, c_out, kernel, stride, kernel // 2, bias=False)
    return conv, nn.ReLU(inplace=True)


def build():
    layers = [*stage(3, 32, 7, 2), nn.MaxPool2d(3, 2, 1)]
    for shape in (32, 64, 5, 1), (64, 128, 3, 2), (128, 256, 1, 1), (256, 256, 3, 2), (256, 512, 1, 1):
        layers += stage(*shape)
    layers += (
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 256),
        nn.ReLU(inplace=True),
        nn.Linear(256, 100),
    )
    return nn.Sequential(*layers).cuda().eval()


@torch.inference_mode()
def peak(net, side, batch):
    x = torch.randn(batch, 3, side, side, device="cuda")
    net(x)
    net(x)
    torch.cuda.reset_peak_memory_stats()
    net(x)
    return torch.cuda.max_memory_allocated()


got = {}
net = build()
for side, batch in SIZES:
    torch.cuda.empty_cache()
    got[f"s{side}_b{batch}_peak"] = peak(net, side, batch)
print(json.dumps(got))
