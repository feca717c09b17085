"""QR of a very tall matrix. Model-written; the .json has the source."""

import json

import torch

column = torch.randn(58_720_256, 1, device="cuda")
tall = column @ torch.randn(1, 36, device="cuda")
basis = torch.linalg.qr(tall).Q
got = {"peak": torch.cuda.max_memory_reserved()}

print(json.dumps(got))
