"""`train.py RECORDS LAST_STEP`: a loop with every kind of state that `Training` keeps.

It uses only what the first release has, since every release runs it. All ranks take the same batch,
so that the mesh changes nothing but what is recorded as "own".
"""

import json
import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import ptc
import ptc.torch


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4)
        self.hidden = nn.Linear(4, 4, bias=False)
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 7)
        self.head.weight = self.embed.weight
        self.passes = 0

    def forward(self, tokens):
        self.passes += 1
        return self.head(self.norm(self.hidden(self.embed(tokens))))

    def get_extra_state(self):
        return {"passes": self.passes}

    def set_extra_state(self, state):
        self.passes = state["passes"]


def numbers(tensors):
    whole = [each.full_tensor() if isinstance(each, DTensor) else each for each in tensors]
    return torch.cat([each.detach().double().flatten() for each in whole]).tolist()


with ptc.torch.Training(device="cpu") as training:
    rank = training.job.rank
    torch.manual_seed(0)
    model = Model()
    if training.job.data_size > 1:
        fully_shard(model, mesh=training.mesh["dp"])
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    optimizer = torch.optim.AdamW(
        [{"params": matrices}, {"params": vectors, "weight_decay": 0.0, "lr": 0.02}], lr=0.05
    )
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.7)
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(100 + rank)
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "total": torch.zeros((), dtype=torch.float64),
        "nested": {"sums": [torch.zeros(3, dtype=torch.bfloat16), (torch.zeros(2), 0)], "seen": {}},
        "tags": {"names": set(), "array": np.zeros(2)},
        "draws": ptc.PerRank([]),
    }
    training.restore(state)

    while (step := training.step + 1) <= int(sys.argv[2]):
        tokens = (torch.arange(6) * step + step // 2) % 7
        loss = nn.functional.cross_entropy(model(tokens), (tokens + 1) % 7)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

        nested, tags = state["nested"], state["tags"]
        state["total"] += loss.detach()
        nested["sums"][0] += step
        nested["sums"][1] = (nested["sums"][1][0] + step / 4, nested["sums"][1][1] + 1)
        nested["seen"][step] = f"step {step}"
        tags["names"].add(f"name {step}")
        tags["array"] += step
        state["draws"].value.append([torch.rand(()).item(), np.random.rand(), random.random()])

        moments = [optimizer.state[each] for each in model.parameters()]
        record = {
            "numbers": {
                "loss": [loss.item(), state["total"].item()],
                "parameters": numbers(model.parameters()),
                "buffers": numbers(model.buffers()),
                "moments": numbers(each[name] for each in moments for name in sorted(each)),
                "rates": scheduler.get_last_lr(),
                "nested": numbers([nested["sums"][0], nested["sums"][1][0]]),
            },
            "values": [
                model.passes,
                repr(sorted(nested["seen"].items())),
                nested["sums"][1][1],
                sorted(tags["names"]),
                tags["array"].tolist(),
            ],
            "own": state["draws"].value,
        }
        Path(sys.argv[1], f"{step}-{rank}.json").write_text(json.dumps(record))
        training.end_step()
