"""Fine-tunes the UNet of Stable Diffusion 1.5, built from its configuration, in mixed precision."""

import sys

import torch
from diffusers import DDPMScheduler, UNet2DConditionModel

with torch.device("cuda"):
    unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
if "checkpointing" in sys.argv:
    unet.enable_gradient_checkpointing()
optimizer = torch.optim.AdamW(unet.parameters(), 1e-5, fused="fused optimizer" in sys.argv or None)
scheduler, scaler = DDPMScheduler(), torch.amp.GradScaler()
for _ in range(100):
    latents, text = torch.randn(4, 4, 64, 64, device="cuda"), torch.randn(4, 77, 768, device="cuda")
    noise, times = torch.randn_like(latents), torch.randint(1000, (4,), device="cuda")
    with torch.autocast("cuda", torch.float16):
        guess = unet(scheduler.add_noise(latents, noise, times), times, text).sample
        loss = torch.nn.functional.mse_loss(guess.float(), noise)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
