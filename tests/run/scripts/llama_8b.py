"""A Llama of 8 billion parameters, built on the host from its configuration. It trains LoRA, or generates."""

import resource
import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

config = LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_key_value_heads=8,
    max_position_embeddings=8192,
)
model = AutoModelForCausalLM.from_config(config).to(torch.bfloat16).cuda()
if "--generate" in sys.argv:
    prompts = torch.randint(1000, 100_000, (8, 4096), device="cuda")
    mask = torch.ones_like(prompts)
    tokens = model.eval().generate(prompts, attention_mask=mask, max_new_tokens=4, do_sample=True)
    assert tokens.shape == (8, 4100)
else:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    for _ in range(2):
        ids = torch.randint(100_000, (1, 1024), device="cuda")
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
