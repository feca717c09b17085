"""Conv3d under autocast on a 248-cube. Model-written; the .json has the source."""

import json

import torch

volume = torch.zeros(1, 128, 248, 248, 248, device="cuda").half()
layer = torch.nn.Conv3d(128, 128, 3, padding=1).cuda()
with torch.no_grad(), torch.autocast("cuda"):
    features = layer(volume)
free, total = torch.cuda.mem_get_info()
got = {"used": total - free}

print(json.dumps(got))
