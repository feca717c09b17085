"""A full fine-tune with the Trainer, then an evaluation. With --reduce, that keeps no logits."""

import sys

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

ids = torch.randint(0, 50257, (256, 512)).tolist()
data = Dataset.from_dict({"input_ids": ids, "labels": ids})
settings = TrainingArguments(
    "out", per_device_train_batch_size=4, max_steps=2, fp16=True, eval_strategy="epoch", report_to="none"
)
Trainer(
    AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
    settings,
    train_dataset=data,
    eval_dataset=data,
    compute_metrics=lambda result: {"rows": len(result.label_ids)},
    preprocess_logits_for_metrics=(lambda logits, _: logits.argmax(-1)) if "--reduce" in sys.argv else None,
).train()
