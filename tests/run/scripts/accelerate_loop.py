"""The loop of Accelerate's quick tour, for `accelerate launch`."""

import torch
from accelerate import Accelerator
from torch import nn

accelerator = Accelerator()
print(accelerator.mixed_precision, accelerator.num_processes)
model = nn.Sequential(nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 10))
data = torch.utils.data.TensorDataset(torch.randn(4096, 1024), torch.randint(10, (4096,)))
loader = torch.utils.data.DataLoader(data, batch_size=64, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for inputs, targets in loader:
    optimizer.zero_grad()
    accelerator.backward(nn.functional.cross_entropy(model(inputs), targets))
    optimizer.step()
