"""Which batches of timm's models fit at inference. Model-written; the .json has the source."""

import gc
import json

import timm
import torch

torch.backends.cudnn.benchmark = True
timm.layers.set_fast_norm()
ROWS = [
    ("efficientnet_b4", 384, 512, 768),
    ("convnext_tiny", 384, 768, 1024),
    ("regnety_160", 288, 512, 768),
    ("tf_efficientnetv2_m", 480, 768, 1024),
    ("maxvit_tiny_tf_512", 512, 128, 192),
    ("tf_efficientnet_b7", 600, 128, 192),
    ("vgg16", 224, 1024, 0),
    ("resnet50", 288, 1024, 0),
]


def attempt(name, side, batch):
    net = timm.create_model(name).cuda().eval()
    images = torch.randn(batch, 3, side, side, device="cuda")
    # The source makes 60 passes, and a later one can fail in the cache that the first has left. Its torch
    # kept autocast's copies of the weights in inference mode, as later releases do only under no_grad.
    for _ in range(4):
        with torch.no_grad(), torch.autocast("cuda"):
            net(images)


got = {}
for name, side, *batches in ROWS:
    for batch in filter(None, reversed(batches)):
        gc.collect()
        torch.cuda.empty_cache()
        try:
            attempt(name, side, batch)
            got[f"{name}_b{batch}_oom"] = 0
        except torch.OutOfMemoryError:
            got[f"{name}_b{batch}_oom"] = 1

print(json.dumps(got))
