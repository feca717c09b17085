"""QLoRA, as PEFT's guide to quantization has it."""

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

nf4 = BitsAndBytesConfig(
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant=True,
    bnb_4bit_compute_dtype=torch.bfloat16,
)
model = AutoModelForCausalLM.from_pretrained(
    "distilbert/distilgpt2", quantization_config=nf4, device_map="auto"
)
model = get_peft_model(prepare_model_for_kbit_training(model), LoraConfig(task_type="CAUSAL_LM")).train()
print(sum(p.nbytes for p in model.parameters()))
optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
for _ in range(100):
    ids = torch.randint(50257, (8, 512), device="cuda")
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
