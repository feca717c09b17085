"""Generates with a model that `device_map` may put only partly on the GPU."""

import torch
from transformers import AutoModelForCausalLM

limits = {0: "250MiB", "cpu": "4GiB"}
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", device_map="auto", max_memory=limits)
print(sum(p.nbytes for p in model.parameters() if not p.is_cuda))
prompt = torch.arange(1, 9, device="cuda")[None]
model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=2)
