"""The small CNN as four cases measure it, with the whole card to itself."""

import torch
from torch import nn

torch.backends.cudnn.allow_tf32 = False


def stage(c_in, c_out, kernel, stride, batch_norm):
    conv = nn.Conv2d(c_in, c_out, kernel, stride, kernel // 2, bias=False)
    norms = [nn.BatchNorm2d(c_out)] if batch_norm else []
    return conv, *norms, nn.ReLU(inplace=True)


def build(batch_norm=False):
    layers = [*stage(3, 32, 7, 2, batch_norm), nn.MaxPool2d(3, 2, 1)]
    for shape in (32, 64, 5, 1), (64, 128, 3, 2), (128, 256, 1, 1), (256, 256, 3, 2), (256, 512, 1, 1):
        layers += stage(*shape, batch_norm)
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
