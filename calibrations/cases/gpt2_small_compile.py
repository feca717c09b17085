"""GPT-2 small in bf16 under torch.compile. Model-written; the .json has the source."""

import gc
import json

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS, LENGTH = 768, 12, 1024
torch.set_float32_matmul_precision("high")


def forget():
    """Stand in for the fresh process that the source gives each configuration."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH))
        self.norm_a, self.norm_b = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, h):
        q, k, v = self.qkv(self.norm_a(h)).view(*h.shape[:2], 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(
            q, k, v, dropout_p=0.1 if self.training else 0.0, is_causal=True
        )
        h = F.dropout(self.out(mixed.transpose(1, 2).contiguous().view(h.shape)), 0.1, self.training) + h
        return F.dropout(self.feed(self.norm_b(h)), 0.1, self.training) + h


class Decoder(nn.Module):
    def __init__(self, vocab):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocab, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.Sequential(*[Layer() for _ in range(12)])
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocab, bias=False)

    def forward(self, ids):
        h = self.tokens(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.norm(self.layers(F.dropout(h, 0.1, self.training))))


def reserved_after_an_epoch(vocab, batch):
    net = torch.compile(Decoder(vocab)).to("cuda").to(torch.bfloat16)
    opt = torch.optim.AdamW(net.parameters(), fused=True)

    def batch_loss():
        ids, labels = [torch.randint(vocab, (batch, LENGTH)).to("cuda") for _ in range(2)]
        logits = net(ids)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    for step in range(12):
        opt.zero_grad()
        loss = batch_loss()
        loss.backward()
        opt.step()
        if step % 10 == 0:
            net.eval()
            with torch.no_grad():
                batch_loss()
                batch_loss()
            net.train()
    net.eval()
    ids = torch.randint(vocab, (1, 4)).to("cuda")
    with torch.no_grad():
        for _ in range(50):
            logits = net(ids[:, -LENGTH:])[:, -1]
            ids = torch.cat((ids, logits.argmax(-1, keepdim=True)), 1)
    return torch.cuda.memory_reserved()


got = {}
for vocab, batch in (50257, 8), (50304, 8), (50304, 32):
    got[f"v{vocab}_b{batch}_reserved"] = reserved_after_an_epoch(vocab, batch)
    torch.compiler.reset()
    forget()

print(json.dumps(got))
