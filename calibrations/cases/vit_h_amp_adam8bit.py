"""ViT-H fine-tuning with bitsandbytes' 8-bit Adam. Model-written; the .json has the source."""

import json

import bitsandbytes
import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.LayerNorm(1280), nn.LayerNorm(1280)
        self.qkv, self.out, self.up, self.down = (
            nn.Linear(i, o) for i, o in [(1280, 3840), (1280, 1280), (1280, 5120), (5120, 1280)]
        )

    def forward(self, x):
        q, k, v = self.qkv(self.a(x)).unflatten(-1, (3, 16, 80)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.b(x))))


class Huge(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 1280, 14, 14), nn.Linear(1280, 45)
        self.summary, self.places = (
            nn.Parameter(torch.zeros(1, 1, 1280)),
            nn.Parameter(torch.zeros(257, 1280)),
        )
        self.body = nn.Sequential(*(Block() for _ in range(32)), nn.LayerNorm(1280))

    def forward(self, images):
        x = torch.cat([self.summary.expand(len(images), -1, -1), self.patches(images).flatten(2).mT], 1)
        return self.head(self.body(x + self.places)[:, 0])


with torch.device("cuda"):
    net = Huge()

BATCH = 4
optimizer = bitsandbytes.optim.Adam8bit(net.parameters())
for _ in range(3):
    with torch.autocast("cuda", torch.bfloat16):
        loss = F.cross_entropy(
            net(torch.randn(BATCH, 3, 224, 224, device="cuda")),
            torch.zeros(BATCH, dtype=torch.long, device="cuda"),
        )
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
got = {"peak": torch.cuda.max_memory_allocated()}

print(json.dumps(got))
