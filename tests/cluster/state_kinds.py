"""Trains many kinds of state side by side, on any number of data ranks.

Usage: state_kinds.py STEPS

All ranks train on the same samples, so a kind's result is that of one rank that never stopped. What
differs by rank or depends on the mesh is recorded as it is `held` at each step and `loaded`.
"""

import copy
import sys

import torch
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel
from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor
from torchao.optim import AdamW8bit

import ptc.torch
from tests.frameworks import probe

torch.compile = lambda function, **_: function  # torchao compiles each update.


def inputs(step, width=3):
    return (torch.arange(4.0 * width).view(4, width) + step).sin()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def small():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4))


def sharded(model, mesh):
    """As scripts do, it shards only if there are several ranks."""
    return fully_shard(model, mesh=mesh) if mesh.size() > 1 else model


def update(model, optimizer, batch):
    loss = (model(batch) - 1).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


class Average:
    """Makes its copies of the weights at step 2, as a dict and as a list."""

    def __init__(self):
        self.state = {}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state

    @torch.no_grad()
    def update(self, model):
        named = dict(model.named_parameters())
        if not self.state:
            self.state["named"] = {name: weight.clone() for name, weight in named.items()}
            self.state["listed"] = [weight.clone() for weight in named.values()]
        copies = [*self.state["named"].values(), *self.state["listed"]]
        for average, weight in zip(copies, [*named.values()] * 2, strict=True):
            average.lerp_(weight, 0.1)
        return sum(whole(average).square().mean().item() for average in copies)


class ByRows(torch.optim.Optimizer):
    """Its moments have another shape than their parameters, and a bias keeps its in a list."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            own = self.state[weight]
            if weight.ndim == 2:
                own["rows"] = weight.grad.square().mean(1, keepdim=True) + own.get("rows", 1)
                change = weight.grad / own["rows"]
            else:
                own["recent"] = [*own.get("recent", [])[-1:], weight.grad.clone()]
                change = own["recent"][0] + own["recent"][-1]
            weight -= self.param_groups[0]["lr"] * change


def zero(mesh):
    model = DistributedDataParallel(small())
    weights = list(model.parameters())
    groups = [{"params": weights[:1], "lr": 0.03}, {"params": weights[1:]}]
    optimizer = ZeroRedundancyOptimizer(groups, torch.optim.Adam, lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

    def step(number):
        loss = update(model, optimizer, inputs(number))
        scheduler.step()
        return loss

    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}, step


def lazy_average(mesh):
    model, average = sharded(small(), mesh), Average()
    optimizer = ByRows(model.parameters(), {"lr": 0.01})

    def step(number):
        loss = update(model, optimizer, inputs(number))
        return loss + (average.update(model) if number >= 2 else 0)

    return {"model": model, "optimizer": optimizer, "average": average}, step


def lazy_table(mesh):
    """A DTensor that is like no parameter, and grows."""
    state = {"table": None}

    def step(number):
        rows = torch.ones(1, 2) if state["table"] is None else whole(state["table"])
        rows = torch.cat([rows, rows[-1:] * 0.5 + number])
        state["table"] = distribute_tensor(rows, mesh, [Shard(0)])
        return rows.sum().item()

    return state, step


def masters(mesh):
    """Sharded master weights that only the optimizer holds."""
    model = fully_shard(small(), mesh=mesh)
    copies = [weight.detach().double() for weight in model.parameters()]
    optimizer = torch.optim.Adam(copies, 0.01)

    def step(number):
        loss = (model(inputs(number)) - 1).square().mean()
        loss.backward()
        for weight, master in zip(model.parameters(), copies, strict=True):
            master.grad, weight.grad = weight.grad.double(), None
        optimizer.step()
        for weight, master in zip(model.parameters(), copies, strict=True):
            weight.detach().copy_(master)
        return loss.item()

    return {"model": model, "optimizer": optimizer}, step


def aligned_8_bits(mesh):
    """On 1, 2 and 3 ranks each shard is whole blocks, so the moments carry over bit for bit."""
    model = sharded(nn.Linear(128, 192, bias=False), mesh)
    optimizer = AdamW8bit(model.parameters(), 0.001)
    state = {"model": model, "optimizer": optimizer}
    return state, lambda number: update(model, optimizer, inputs(number, 128))


def float8_weights(mesh):
    """A wrapper subclass inside a DTensor."""
    plain = distribute_tensor(torch.arange(10.0).view(5, 2), mesh, [Shard(0)])
    local = WeightWithDynamicFloat8CastTensor(plain.to_local(), None, torch.float8_e4m3fn)
    model = nn.Module()
    model.weight = nn.Parameter(
        DTensor.from_local(local, mesh, [Shard(0)], shape=plain.shape, stride=plain.stride())
    )

    def step(number):
        inner = model.weight._local_tensor._tensor.detach().mul_(0.9).add_(number)
        shards = DTensor.from_local(inner, mesh, [Shard(0)], shape=plain.shape, stride=(2, 1))
        return whole(shards).cumsum(0).mean().item()

    return {"model": model}, step


def two_shards_each(mesh):
    places = [f"rank:{rank}/cpu" for rank in range(mesh.size())] * 2
    tensor = sharded_tensor.zeros(ChunkShardingSpec(0, places), 12, 1)

    def step(number):
        total = torch.zeros(())
        for shard in tensor.local_shards():
            rows = torch.arange(len(shard.tensor))[:, None] + shard.metadata.shard_offsets[0]
            total += (shard.tensor.add_(rows * number) * rows).sum()
        torch.distributed.all_reduce(total)
        return total.item()

    return {"tensor": tensor}, step


class Uneven8Bits:
    """On 3 ranks only the last shard is whole blocks, so only that one is packed."""

    def __init__(self, mesh):
        self.model = fully_shard(nn.Linear(128, 200, bias=False), mesh=mesh)
        self.optimizer = AdamW8bit(self.model.parameters(), 0.001)
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def step(self, number):
        update(self.model, self.optimizer, inputs(number, 128))

    def observe(self):
        moment = self.optimizer.state[self.model.weight]["exp_avg"]._local_tensor
        packed = type(moment) is not torch.Tensor
        return {
            "packed": packed,
            "sum": (moment.dequantize() if packed else moment).abs().sum().item(),
        }


class ByRank:
    """Buffers and generators that differ by rank."""

    def __init__(self, mesh):
        self.rank = mesh.get_local_rank()
        inner = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
        inner.register_buffer("seen", torch.zeros(0, dtype=torch.bfloat16))
        self.fsdp = fully_shard(copy.deepcopy(inner), mesh=mesh)
        self.swa = AveragedModel(inner)
        self.ddp = DistributedDataParallel(inner, broadcast_buffers=False)
        self.generators = [torch.Generator().manual_seed(seed) for seed in (7, self.rank)]
        self.state = {"inner": inner, "fsdp": self.fsdp, "swa": self.swa, "copy": None}
        self.state["generators"] = self.generators

    def step(self, number):
        inner = self.ddp.module
        for model in self.ddp, self.fsdp, self.swa:
            model(inputs(number) * (self.rank + 1)).sum().backward()
        inner.seen = torch.cat([inner.seen, torch.full((self.rank + 1,), number).bfloat16()])
        self.state["copy"] = copy.deepcopy(inner.state_dict())
        for generator in self.generators:
            torch.rand(1, generator=generator)

    def observe(self):
        modules = self.ddp, self.fsdp, self.swa
        buffers = [buffer for module in modules for buffer in module.buffers()]
        copies = [generator.clone_state() for generator in self.generators]
        return {
            "buffers": [b.tolist() for b in (*buffers, self.state["copy"]["1.running_mean"])],
            "draws": [torch.rand(1, generator=generator).item() for generator in copies],
        }


KINDS = [zero, lazy_average, lazy_table, masters, aligned_8_bits, float8_weights, two_shards_each]


def main():
    with ptc.torch.Training(device="cpu", save_steps=1) as training:
        torch.manual_seed(0)
        mesh = training.mesh["dp"]
        kinds = {kind.__name__: kind(mesh) for kind in KINDS}
        watched = {"uneven": Uneven8Bits(mesh), "by_rank": ByRank(mesh)}
        state = {name: own for name, (own, _) in kinds.items()}
        if training.restore(state | {name: kind.state for name, kind in watched.items()}):
            probe.record(training.step, loaded={n: kind.observe() for n, kind in watched.items()})
        for number in range(training.step, int(sys.argv[1])):
            results = {name: step(number) for name, (_, step) in kinds.items()}
            for kind in watched.values():
                kind.step(number)
            held = {name: kind.observe() for name, kind in watched.items()}
            probe.record(number + 1, held=held, **results)
            probe.gate(number + 1)
            training.end_step()


main()
