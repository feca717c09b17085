"""TRL's SFT with LoRA, or with --dpo its DPO, each with its defaults."""

import sys

from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

MODEL, TEXT = "distilbert/distilgpt2", "A short sentence to learn. " * 40
if "--dpo" in sys.argv:
    pairs = {"prompt": ["Say something."] * 64, "chosen": [f" {TEXT}"] * 64, "rejected": [" No."] * 64}
    DPOTrainer(MODEL, args=DPOConfig("out"), train_dataset=Dataset.from_dict(pairs)).train()
else:
    data = Dataset.from_dict({"text": [TEXT] * 64})
    SFTTrainer(MODEL, SFTConfig("out"), train_dataset=data, peft_config=LoraConfig()).train()
