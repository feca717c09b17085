"""One fp32 Conv3d over four full-HD frames. Model-written; the .json has the source."""

import json

import torch

torch.backends.cudnn.deterministic = True
layer = torch.nn.Conv3d(256, 64, 3).cuda()
frames = torch.rand(1, 256, 4, 1090, 1922, device="cuda")
got = {"before": torch.cuda.memory_allocated()}
features = layer(frames)
got |= {"after": torch.cuda.memory_allocated(), "peak": torch.cuda.max_memory_allocated()}

print(json.dumps(got))
