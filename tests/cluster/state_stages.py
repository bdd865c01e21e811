"""Trains four layers, of which each pipeline stage has its own, with state that is by position.

Usage: state_stages.py STEPS

The layers are independent, so a layer's record is the same on any mesh.
"""

import sys

import torch
from torch import nn
from torch.optim import lr_scheduler

import ptc.torch
from tests.frameworks import probe

LAYERS = 4


class Decay:
    """A function of the step with state of its own, which LambdaLR saves."""

    def __init__(self, rate):
        self.rate, self.factor = rate, 1.0

    def __call__(self, _):
        self.factor *= self.rate
        return self.factor


def nested(optimizer, _):
    """It has two schedulers inside, which is also a stage's number of groups."""
    warmup = lr_scheduler.LinearLR(optimizer, 0.5, total_iters=2)
    cosine = lr_scheduler.CosineAnnealingLR(optimizer, 9)
    sequential = lr_scheduler.SequentialLR(optimizer, [warmup, cosine], [2])
    return lr_scheduler.ChainedScheduler([sequential, lr_scheduler.MultiStepLR(optimizer, [1, 4])])


SCHEDULES = {
    "cosine": lambda optimizer, _: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 4),
    "lambda": lambda o, own: lr_scheduler.LambdaLR(o, [Decay(0.9 - n / 10) for n in own]),
    "cyclic": lambda o, own: lr_scheduler.CyclicLR(o, 0.01, [0.1 + n / 50 for n in own], 3),
    "nested": nested,
}


class Stage(nn.Module):
    def __init__(self, own):
        super().__init__()
        self.layers = nn.ModuleDict()
        for number in own:
            torch.manual_seed(number)
            self.layers[str(number)] = nn.Sequential(
                nn.Linear(2, number + 1), nn.BatchNorm1d(number + 1)
            )
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, batch):
        self.calls += 1 + int(next(iter(self.layers)))  # It differs by stage, under one name.
        return sum((layer(batch) - 1).square().mean() for layer in self.layers.values())


class Run:
    """One model with one kind of schedule."""

    def __init__(self, own, schedule):
        self.own, self.model = own, Stage(own)
        self.masters = [weight.detach().double() for weight in self.model.parameters()]
        groups = [
            {"params": self.masters[4 * at : 4 * at + 4], "lr": 0.01 * (number + 1)}
            for at, number in enumerate(own)
        ]
        self.optimizer = torch.optim.SGD(groups, momentum=0.9)
        self.scheduler = schedule(self.optimizer, own)
        self.state = {
            key: vars(self)[key] for key in ("model", "masters", "optimizer", "scheduler")
        }
        self.state |= {"named": {}, "listed": []}

    @torch.no_grad()
    def step(self, number):
        with torch.enable_grad():
            self.model((torch.arange(6.0).view(3, 2) + number).sin()).backward()
        weights = dict(self.model.named_parameters())
        for weight, master in zip(weights.values(), self.masters, strict=True):
            master.grad, weight.grad = weight.grad.double(), None
        self.optimizer.step()
        self.scheduler.step()
        named, listed = self.state["named"], self.state["listed"]
        listed += [] if listed else [torch.zeros_like(weight) for weight in weights.values()]
        for (name, weight), master, total in zip(
            weights.items(), self.masters, listed, strict=True
        ):
            total += weight.copy_(master)
            named[name] = named.get(name, 0) + weight
        assert named.keys() == weights.keys()
        return {
            layer: [
                self.scheduler.get_last_lr()[at],
                listed[4 * at].tolist(),
                named[f"layers.{layer}.1.bias"].tolist(),
                self.model.layers[str(layer)][1].running_var.tolist(),
            ]
            for at, layer in enumerate(self.own)
        }


class Interleaved:
    """A module, an optimizer and a scheduler for each layer, in lists."""

    def __init__(self, own):
        self.own, self.models = own, [Stage([number]) for number in own]
        for model in self.models:
            del model.calls
        self.optimizers = [
            torch.optim.Adam(model.parameters(), 0.01 * (number + 1))
            for model, number in zip(self.models, own, strict=True)
        ]
        self.schedulers = [lr_scheduler.CosineAnnealingLR(one, 9) for one in self.optimizers]
        self.state = {key: vars(self)[key] for key in ("models", "optimizers", "schedulers")}

    def step(self, number):
        seen = {}
        for at, layer in enumerate(self.own):
            module = self.models[at].layers[str(layer)]
            (module((torch.arange(6.0).view(3, 2) + number).sin()) - 1).square().mean().backward()
            self.optimizers[at].step()
            self.optimizers[at].zero_grad()
            self.schedulers[at].step()
            seen[layer] = [self.schedulers[at].base_lrs, module[1].bias.tolist()]
        return seen


def main():
    with ptc.torch.Training(device="cpu") as training:
        size = LAYERS // training.mesh["pp"].size()
        first = training.mesh["pp"].get_local_rank() * size
        runs = {name: Run(range(first, first + size), make) for name, make in SCHEDULES.items()}
        runs["interleaved"] = Interleaved(range(first, first + size))
        training.restore({name: run.state for name, run in runs.items()})
        for number in range(training.step, int(sys.argv[1])):
            probe.record(number + 1, **{name: run.step(number) for name, run in runs.items()})
            probe.gate(number + 1)
            training.end_step()


main()
