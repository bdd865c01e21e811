"""ZeRO-2 steps of a small model, for `overhead.py`: deepspeed_steps.py stock|ptc STEPS."""

import os
import sys

import deepspeed
import torch
from torch import nn

from tests.bench.adapters import clock

if sys.argv[1] == "ptc":
    from ptc.integrations.deepspeed import initialize
else:
    from deepspeed import initialize

# Optional, and minutes to compile.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

STEPS, BATCH, WIDTH = int(sys.argv[2]), 16 * clock.SCALE, 512
CONFIG = {
    "train_micro_batch_size_per_gpu": BATCH,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**7},
    "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
}

torch.manual_seed(0)
data = list(torch.randint(256, (STEPS * BATCH * int(os.environ["WORLD_SIZE"]), 65)))
layers = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU())]
model = nn.Sequential(nn.Embedding(256, WIDTH), *layers, nn.Linear(WIDTH, 256))
engine, _, loader, _ = initialize(model=model, training_data=data, config=CONFIG)
for batch in loader:
    logits = engine(batch[:, :-1])
    engine.backward(nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()))
    engine.step()
    clock.tick(engine.global_steps)
