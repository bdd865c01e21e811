"""A bare loop that knows nothing of accumulation: every turn is a step to it.

It clears gradients first, clips with PyTorch's own call, and leaves its schedulers unprepared.
"""

import os
import sys

import torch
from torch.utils.data import DataLoader

from tests.frameworks import probe
from tests.frameworks.scripts import accelerate_parts as parts

if "PTC_JOB" in os.environ:
    from ptc.integrations.accelerate import Accelerator
else:
    from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
torch.manual_seed(3)
model = parts.Model()
optimizer = torch.optim.AdamW(model.parameters(), 0.02)
each_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
each_epoch = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
loader = DataLoader(parts.samples(29), 8 // accelerator.num_processes, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
assert len(next(iter(loader))) > 0
step_of = parts.step_counter(accelerator)

for epoch in range(int(sys.argv[1])):
    for batch in loader:
        step = step_of()
        model.zero_grad() if step % 2 else optimizer.zero_grad()
        loss = model(batch).mean()
        accelerator.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        each_step.step()
        probe.record(step, ids=batch[:, 0].tolist())
        if accelerator.sync_gradients:
            mean = accelerator.reduce(loss.detach(), "mean").item()
            probe.record(step, loss=mean, rate=optimizer.param_groups[0]["lr"])
            probe.gate(step)
    each_epoch.step()
    accelerator.save_model(model, probe.folder() / f"epoch_{epoch}")

torch.distributed.destroy_process_group()
