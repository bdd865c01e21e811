"""DDP steps of a small model, for `overhead.py`: accelerate_steps.py stock|ptc STEPS."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.bench.adapters import clock

if sys.argv[1] == "ptc":
    from ptc.integrations.accelerate import Accelerator
else:
    from accelerate import Accelerator

STEPS, BATCH, WIDTH = int(sys.argv[2]), 16 * clock.SCALE, 512

accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
data = list(torch.randint(256, (STEPS * BATCH * accelerator.num_processes, 65)))
layers = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU())]
model = nn.Sequential(nn.Embedding(256, WIDTH), *layers, nn.Linear(WIDTH, 256))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
model, optimizer, loader, scheduler = accelerator.prepare(
    model, optimizer, DataLoader(data, BATCH, shuffle=True), scheduler
)
step = 0
for batch in loader:
    with accelerator.accumulate(model):
        logits = model(batch[:, :-1]).flatten(0, 1)
        accelerator.backward(nn.functional.cross_entropy(logits, batch[:, 1:].flatten()))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        step += 1
        clock.tick(step)
accelerator.end_training()
