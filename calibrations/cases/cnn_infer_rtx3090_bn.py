"""CNN inference with BatchNorm on an RTX 3090. Model-written; the .json has the source."""

import json

import torch
from torch import nn

torch.backends.cudnn.allow_tf32 = False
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


def stage(c_in, c_out, kernel, stride):
    conv = nn.Conv2d(c_in, c_out, kernel, stride, kernel // 2, bias=False)
    return conv, nn.BatchNorm2d(c_out), nn.ReLU(inplace=True)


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
