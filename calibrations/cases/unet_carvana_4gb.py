"""U-Net on half-size Carvana on a 4 GB card. Model-written; the .json has the source."""

import json
import re
import sys

import torch
import torch.nn.functional as F
from torch import nn


def pair(i, o):
    return nn.Sequential(
        *(m for c in (i, o) for m in (nn.Conv2d(c, o, 3, padding=1), nn.BatchNorm2d(o), nn.ReLU(True)))
    )


downs = nn.ModuleList(pair(i, o) for i, o in [(3, 64), (64, 128), (128, 256), (256, 512), (512, 512)])
ups = nn.ModuleList(pair(i, o) for i, o in [(1024, 256), (512, 128), (256, 64), (128, 64)])
head = nn.Conv2d(64, 1, 1)
optimizer = torch.optim.RMSprop(
    nn.ModuleList([downs, ups, head]).cuda().parameters(), momentum=0.9, foreach=False
)


def segment(x):
    skips = []
    for level, block in enumerate(downs):
        skips.append(x := block(F.max_pool2d(x, 2) if level else x))
    for block, skip in zip(ups, skips[-2::-1], strict=True):
        x = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
        x = F.pad(x, (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]))
        x = block(torch.cat([skip, x], 1))
    return head(x)


try:
    for _ in range(3):
        loss = F.binary_cross_entropy_with_logits(
            segment(torch.rand(1, 3, 640, 959, device="cuda")), torch.zeros(1, 1, 640, 959, device="cuda")
        )
        optimizer.zero_grad(set_to_none=False)
        loss.backward()
        optimizer.step()
    got = {"oom": 0}
except torch.OutOfMemoryError as error:
    number, unit = re.search(r"allocate ([\d.]+) (.)iB", str(error)).groups()
    got = {
        "oom": 1,
        "request": round(float(number) * 1024 ** " KMG".index(unit)),
        "allocated": torch.cuda.memory_allocated(),
    }
    if "--raise" in sys.argv:
        print(json.dumps(got))
        raise

print(json.dumps(got))
