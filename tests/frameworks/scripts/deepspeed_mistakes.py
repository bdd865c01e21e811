"""Scripts that a rescale would change: `deepspeed_mistakes.py NAME`."""

import os
import sys

import torch
from deepspeed.utils import RepeatingLoader
from deepspeed_parts import Model, samples, zero
from torch.utils.data import DataLoader, DistributedSampler

from ptc.integrations.deepspeed import initialize, keep, prepare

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


def logged_count():
    engine, loader = start()
    batches = RepeatingLoader(loader)
    for _ in range(3):
        train(engine, [next(batches)])
        print(f"step {engine.global_steps}")


def scheduler_for_each_batch():
    batch = {"train_micro_batch_size_per_gpu": 2, "train_batch_size": 4}
    engine, loader = start(config=zero(1) | batch)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    keep(engine, scheduler=scheduler)
    for batch in loader:
        train(engine, [batch])
        scheduler.step()


def gives_up():
    engine, loader = start()
    for batch in loader:
        train(engine, [batch])
        if engine.global_steps == 3:
            sys.exit(int(sys.argv[2]))


def destroys_on_exit():
    engine, loader = start()
    try:
        train(engine, loader)
        sys.exit()
    finally:
        engine.destroy()


def goes_back():
    """After its first epoch it loads the checkpoint that it began with."""
    engine, loader = start()
    folder = os.environ["PROBE_DIR"]
    if engine.global_steps == 0:
        engine.save_checkpoint(folder)
    for epoch in range(int(sys.argv[2])):
        train(engine, loader)
        if epoch == 0:
            engine.load_checkpoint(folder)
    print(f"ended at {engine.global_steps}")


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
