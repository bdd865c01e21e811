"""A bare loop with micro-batches: bare_loop.py ddp|fsdp GLOBAL_BATCH. Outside a job, one batch."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import ptc.torch
from tests.frameworks import probe

DATA = torch.tensor([probe.tokens(index) for index in range(40)])
GLOBAL_BATCH = int(sys.argv[2])
EPOCHS = -(-8 * GLOBAL_BATCH // len(DATA))

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(40, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 40))


def loss_of(batch):
    return nn.functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])


if "PTC_JOB" not in os.environ:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    order = ptc.SampleOrder(len(DATA), GLOBAL_BATCH, epochs=EPOCHS)
    for step in order.steps:
        loss = loss_of(DATA[order.batch(step)])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        probe.record(step + 1, ids=order.batch(step), loss=loss.item())
    sys.exit()

with ptc.torch.Training() as training:
    if sys.argv[1] == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=training.mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    training.restore({"model": model, "optimizer": optimizer})
    sampler = ptc.torch.Sampler(training, len(DATA), global_batch=GLOBAL_BATCH, epochs=EPOCHS)
    for step in sampler.loader(DATA, micro_batch=2):
        total, ids = torch.zeros(()), []
        for batch, weight in step:
            loss = loss_of(batch) * weight
            loss.backward()
            total += loss.detach()
            ids += batch[:, 0].tolist() if weight else []
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)
        probe.record(training.step + 1, ids=ids, loss=total.item() / dist.get_world_size())
        probe.gate(training.step + 1)
        training.end_step()
    dist.destroy_process_group()
