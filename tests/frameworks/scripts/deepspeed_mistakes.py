"""Scripts that a rescale would change: `deepspeed_mistakes.py NAME`."""

import os
import sys

import torch
from deepspeed.utils import RepeatingLoader
from deepspeed_parts import Model, samples, zero
from torch.utils.data import DataLoader, DistributedSampler

from ptc.integrations.deepspeed import initialize, prepare

DATA = samples(8)
model = Model()
optimizer = torch.optim.AdamW(model.parameters())


def start(**arguments):
    config = zero(1) | {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True}
    arguments = {"optimizer": optimizer, "config": config} | arguments
    engine, _, loader, _ = initialize(model=model, training_data=DATA, **arguments)
    return engine, loader


def train(engine, batches):
    for batch in batches:
        engine.backward(engine(batch).mean())
        engine.step()


def own_loader():
    train(start()[0], DataLoader(DATA, 2, sampler=DistributedSampler(DATA)))


def own_count():
    engine, loader = start()
    batches = RepeatingLoader(loader)
    for _ in range(10):
        train(engine, [next(batches)])


def own_scheduler():
    engine, loader = start()
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    train(engine, loader)


def other_sampler():
    prepare(start()[0], DataLoader(DATA, 2, shuffle=True))


def other_batch():
    prepare(start()[0], DataLoader(DATA, 4, sampler=DistributedSampler(DATA)))


def short_epochs():
    engine, loader = start()
    for _ in range(2):
        for batch in loader:
            train(engine, [batch])
            break


def dropped_batch():
    engine, loader = start()
    for index, batch in enumerate(loader):
        if index != 1:
            train(engine, [batch])


def direct_backward():
    engine, loader = start()
    for batch in loader:
        engine(batch).mean().backward()


def adafactor():
    start(optimizer=torch.optim.Adafactor(model.parameters()))


def stretched_schedule():
    steps = len(DATA) // 2 // int(os.environ["WORLD_SIZE"])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / steps))
    engine, loader = start(lr_scheduler=scheduler)
    for _ in range(int(os.environ["WORLD_SIZE"])):
        train(engine, loader)


globals()[sys.argv[1]]()
