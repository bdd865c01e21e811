"""Trains a small model with dropout on a GPU, and notes each step's loss in a file.

Usage: python -m tests.gpu.cuda_worker FILE STEPS [early]
"""

import sys
import time

import torch

import ptc.torch

path, steps, *early = sys.argv[1:]
with ptc.torch.Training(early=bool(early), save_steps=20) as training, open(path, "a", 1) as losses:
    assert training.device.type == "cuda"
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 512), torch.nn.Dropout(0.1), torch.nn.Linear(512, 1)]
    model = torch.nn.Sequential(*layers).to(training.device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    training.restore({"model": model, "optimizer": optimizer})
    while training.step < int(steps):
        inputs = torch.randn(32, 64, device=training.device)
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(training.step, loss.item().hex(), file=losses)
        time.sleep(0.05 if "rescaled" in path else 0)
        training.end_step()
