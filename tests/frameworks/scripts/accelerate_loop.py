"""An Accelerate script in the style of transformers' run_clm_no_trainer.py.

Outside a job it imports the original; nothing else changes.
"""

import argparse
import functools
import math
import os

import torch
from accelerate import DataLoaderConfiguration
from accelerate.utils import DummyOptim, DummyScheduler, set_seed
from torch.utils.data import DataLoader

from tests.frameworks import probe
from tests.frameworks.scripts import accelerate_parts as parts

parser = argparse.ArgumentParser()
parser.add_argument("--samples", type=int, default=29)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--accumulation", type=int, default=1)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--max-steps", type=int)
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--data", choices=parts.DATASETS, default="list")
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--loaders", nargs="*", default=[], help="settings, as in split_batches=1")
parser.add_argument("--precision")
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--zero", type=int, help="DeepSpeed's stage")
parser.add_argument("--configured", action="store_true", help="DeepSpeed makes the optimizer")
parser.add_argument("--tokens", action="store_true", help="a mean over samples of unequal length")
parser.add_argument("--global-batch", type=int)
parser.add_argument("--checkpoint-steps", type=int)
parser.add_argument("--resume")
args = parser.parse_args()

if "PTC_JOB" in os.environ:
    from ptc.integrations.accelerate import Accelerator

    Accelerator = functools.partial(
        Accelerator, global_batch=args.global_batch, whole_batches=args.tokens or None
    )
else:
    from accelerate import Accelerator


def rate(step, *, warm_up, total):
    return (step + 1) / warm_up if step < warm_up else max(0, (total - step) / (total - warm_up))


def main():
    settings = {name: bool(int(on)) for name, on in (one.split("=") for one in args.loaders)}
    accelerator = Accelerator(
        cpu=args.zero is None,
        deepspeed_plugin=None if args.zero is None else parts.deepspeed(args.zero, args.configured),
        gradient_accumulation_steps=args.accumulation,
        mixed_precision=args.precision,
        dataloader_config=DataLoaderConfiguration(**settings),
    )
    parts.stand_in_for_gpu(accelerator, fsdp=args.fsdp)
    set_seed(7)
    model = parts.Model(args.dropout)
    dataset = parts.DATASETS[args.data](args.samples)
    loader = DataLoader(dataset, args.batch, shuffle=args.data == "list", num_workers=args.workers)
    eval_loader = DataLoader(parts.DATASETS[args.data](14), 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9)
    schedule = functools.partial(rate, warm_up=2 * accelerator.num_processes, total=60)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    if args.configured:
        optimizer = DummyOptim(model.parameters(), 0.02)
        scheduler = DummyScheduler(optimizer, total_num_steps=40, warmup_num_steps=3)
    model, optimizer, loader, eval_loader, scheduler = accelerator.prepare(
        model, optimizer, loader, eval_loader, scheduler
    )
    assert parts.is_sharded(model) == args.fsdp
    assert (type(model).__name__ == "DeepSpeedEngine") == (args.zero is not None)

    steps_per_epoch = math.ceil(len(loader) / args.accumulation)
    max_steps = args.max_steps or args.epochs * steps_per_epoch
    completed_steps = first_epoch = skipped = 0
    if args.resume:
        accelerator.load_state(args.resume)
        completed_steps = int(args.resume.rpartition("_")[2])
        first_epoch, skipped = divmod(completed_steps, steps_per_epoch)
    first_step = completed_steps
    step_of = parts.step_counter(accelerator, first_step)

    for epoch in range(first_epoch, math.ceil(max_steps / steps_per_epoch)):
        model.train()
        active_loader = loader
        if args.resume and epoch == first_epoch:
            active_loader = accelerator.skip_first_batches(loader, skipped * args.accumulation)
        for batch in active_loader:
            step = step_of()
            with accelerator.accumulate(model):
                losses = model(batch, args.tokens)
                accelerator.backward(losses.nanmean())
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
                    probe.record(step, norm=float(norm), rate=optimizer.param_groups[0]["lr"])
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            parts.record_batch(accelerator, step, batch, losses)
            if accelerator.sync_gradients:
                completed_steps += 1
                if args.checkpoint_steps and step % args.checkpoint_steps == 0:
                    accelerator.save_state(probe.folder() / f"step_{step}")
                probe.gate(step - first_step)
            if completed_steps >= max_steps:
                break

        model.eval()
        means, numbers = [], []
        for batch in eval_loader:
            with torch.no_grad():
                loss = model(batch).mean()
            means.append(accelerator.gather_for_metrics(loss.repeat(4)))
            numbers += accelerator.gather_for_metrics(batch[:, 0].tolist())
        if accelerator.is_main_process:
            probe.record(epoch, evaluation=torch.cat(means).mean().item(), evaluated=numbers)

    accelerator.save_model(model, probe.folder() / "model")


main()
