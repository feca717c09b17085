"""Preparing a 4-bit Mistral for QLoRA. Model-written; the .json has the source."""

import json
import tempfile

import torch
from peft import prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, MistralConfig

with tempfile.TemporaryDirectory() as folder:
    with torch.device("meta"):
        blank = AutoModelForCausalLM.from_config(
            MistralConfig(vocab_size=32768, num_hidden_layers=1), dtype=torch.bfloat16
        )
    blank.to_empty(device="cpu").save_pretrained(folder)
    del blank
    four_bit = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    net = AutoModelForCausalLM.from_pretrained(folder, quantization_config=four_bit, device_map={"": 0})
start = torch.cuda.memory_reserved()
net = prepare_model_for_kbit_training(net)
got = {"rise": torch.cuda.memory_reserved() - start}

print(json.dumps(got))
