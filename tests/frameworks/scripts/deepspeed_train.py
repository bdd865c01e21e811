"""A DeepSpeed script in several usual styles: `deepspeed_train.py STYLE CONFIG [CHECKPOINTS]`."""

import argparse
import itertools
import json
import math
import os
import sys

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import RepeatingLoader
from deepspeed_parts import Model, samples
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from tqdm import tqdm

from ptc.integrations.deepspeed import initialize, keep, prepare, remaining_epochs
from tests.frameworks import probe

if "PTC_JOB" not in os.environ:
    initialize = deepspeed.initialize

STYLE, CONFIG = sys.argv[1], json.loads(sys.argv[2])
DATA = samples(25)
EPOCHS = 4

torch.manual_seed(0)
model = Model()


def train(engine, batch):
    step, boundary = engine.global_steps + 1, engine.is_gradient_accumulation_boundary()
    share = engine.backward(engine(batch).mean()).item()
    # A filler's loss has no weight.
    ids = batch[:, 0].tolist() if share else []
    ranks = dist.get_world_size() if engine.gradient_average else 1
    probe.record(step, ids=ids, share=share / ranks, size=len(batch))
    engine.step()
    assert engine.global_steps == step - 1 + boundary
    if boundary:
        probe.record(step, lr=engine.get_lr()[0], norm=float(engine.get_global_grad_norm()))
        probe.record(step, samples=engine.global_samples)
        probe.gate(step)


def epochs():
    """The import is the only change. The optimizer and the scheduler are the config's."""
    path = probe.folder() / f"config-{os.environ['RANK']}.json"
    optimizer = {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}}
    rates = {"warmup_min_lr": 1e-3, "warmup_num_steps": 3, "total_num_steps": 12}
    scheduler = {"type": "WarmupDecayLR", "params": rates}
    path.write_text(json.dumps(CONFIG | {"optimizer": optimizer, "scheduler": scheduler}))
    args = argparse.Namespace(deepspeed_config=str(path), local_rank=-1)
    engine, _, loader, _ = initialize(args, model, None, model.groups(), DATA)
    assert next(iter(loader)).ndim == 2
    for turn in range(EPOCHS):
        for batch in loader:
            train(engine, batch)
        engine.save_checkpoint(probe.folder() / "checkpoints", f"epoch{turn}")


def repeating():
    """With its own loader, optimizer and scheduler, a second engine, and an end by the steps."""
    optimizer = torch.optim.AdamW(model.groups(), 1e-2)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    engine, *_ = initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=CONFIG)
    # DeepSpeed itself would refuse this batch on three ranks.
    reference, *_ = initialize(model=Model(), config=CONFIG | {"train_batch_size": 2})
    with torch.no_grad():
        assert reference(torch.stack(DATA[:2])).isfinite().all()
    data = DATA[:5]
    size = engine.train_micro_batch_size_per_gpu()
    loader = DataLoader(data, size, sampler=DistributedSampler(data, seed=3, drop_last=True))
    batches = RepeatingLoader(prepare(engine, loader))
    while engine.global_steps < 9:
        train(engine, next(batches))
    engine.destroy()


def shuffled():
    """Draws its data late, reads it once ahead, and steps a scheduler after each epoch."""
    optimizer = torch.optim.Adagrad(model.groups(), 1e-2)
    engine, *_ = initialize(model=model, optimizer=optimizer, config=CONFIG)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    counts = {"epochs": 0}
    keep(engine, scheduler=scheduler, counts=counts)
    data = [DATA[index] for index in torch.randperm(len(DATA))[:23]]
    sampler = DistributedSampler(data)
    loader = DataLoader(data, 2, sampler=sampler, drop_last=True, num_workers=1)
    loader = prepare(engine, loader)
    assert sum(len(batch) for batch in loader) > 0
    for turn in range(EPOCHS + 1):
        sampler.set_epoch(turn)
        for batch in loader:
            train(engine, batch)
        scheduler.step()
        counts["epochs"] += 1
    assert counts == {"epochs": EPOCHS + 1}


def streamed():
    """Outside a job it runs on one rank."""

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(DATA)

    optimizer = torch.optim.AdamW(model.groups(), 1e-2)
    engine, *_ = initialize(model=model, optimizer=optimizer, config=CONFIG)
    loader = prepare(engine, DataLoader(Stream(), engine.train_micro_batch_size_per_gpu()))
    for _ in remaining_epochs(engine, EPOCHS):
        trained = [train(engine, batch) for batch in loader]
        assert trained


def skipping():
    """Works out its first epoch itself, and has a progress bar over a loader of the engine's."""
    optimizer = torch.optim.AdamW(model.groups(), 1e-2)
    engine, *_ = initialize(model=model, optimizer=optimizer, config=CONFIG)
    loader = prepare(engine, engine.deepspeed_io(DATA))
    epoch_steps = math.ceil(len(DATA) / engine.train_batch_size())
    for epoch in range(engine.global_steps // epoch_steps, EPOCHS):
        for batch in tqdm(loader, f"epoch {epoch}"):
            train(engine, batch)


def resumed():
    """Goes on from a checkpoint in DeepSpeed's way, and passes over the batches that it has had."""
    optimizer = torch.optim.AdamW(model.groups(), 1e-2)
    engine, _, loader, _ = initialize(
        model=model, optimizer=optimizer, training_data=DATA[:24], config=CONFIG
    )
    _, state = engine.load_checkpoint(sys.argv[3])
    state = state or {"epoch": 0, "batches": 0}
    for epoch in range(state["epoch"], EPOCHS):
        for index, batch in enumerate(loader):
            if epoch == state["epoch"] and index < state["batches"]:
                continue
            train(engine, batch)
            if engine.global_steps == 4 and engine.was_step_applied():
                place = {"epoch": epoch, "batches": index + 1}
                engine.save_checkpoint(probe.folder() / "checkpoints", client_state=place)


def dropout():
    """On as many ranks, it draws the numbers that the unchanged run does."""
    model.norm = torch.nn.Dropout(0.3)
    optimizer = torch.optim.AdamW(model.groups(), 1e-2)
    engine, _, loader, _ = initialize(
        model=model, optimizer=optimizer, training_data=DATA[:24], config=CONFIG
    )
    for batch in itertools.chain.from_iterable(itertools.repeat(loader, EPOCHS)):
        train(engine, batch)


globals()[STYLE]()
if dist.is_initialized():
    dist.destroy_process_group()
