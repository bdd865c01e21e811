"""A script for one device that was never meant to resume, with callbacks that reach deep.

The first argument is a JSON object of the trainer's arguments, the second one of other options.
"""

import json
import os
import sys

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from tests.frameworks import probe

if "PTC_JOB" in os.environ:
    from ptc.integrations.lightning import Trainer
else:
    from lightning import Trainer

ARGUMENTS, OPTIONS = map(json.loads, sys.argv[1:3])
FEATURES = torch.randn(24, 5, generator=torch.Generator().manual_seed(0))
SAMPLES = [{"id": n, "x": x, "name": f"sample {n}"} for n, x in enumerate(FEATURES)]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone, self.head, self.unused = nn.Linear(5, 7), nn.Linear(7, 2), nn.Linear(1, 1)
        self.losses, self.warmth = [], 0.0

    def loss(self, x):
        return nn.functional.mse_loss(self.head(self.backbone(x).tanh()), x[:, :2].sin())

    def training_step(self, batch):
        probe.record(self.global_step + 1, ids=batch["id"].tolist())
        self.log("loss", loss := self.loss(batch["x"]))
        return loss * (1 + self.warmth)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.warmth += 0.1
        with torch.no_grad():
            self.losses.append(self.loss(FEATURES))
        probe.gate(self.global_step)

    def on_train_epoch_end(self):
        self.log("mean_loss", torch.stack(self.losses).mean())
        self.losses.clear()

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch["x"]))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1, 0.9)
        epochs = 9 / self.trainer.world_size
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda e: 1 - e / epochs)]


class Unfreeze(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer, lr=0.05)
            scheduler = module.lr_schedulers()
            scheduler.base_lrs.append(0.05)
            scheduler.lr_lambdas.append(scheduler.lr_lambdas[0])

    def on_fit_start(self, trainer, module):
        super().on_fit_start(trainer, module)
        lambdas = module.lr_schedulers().lr_lambdas
        lambdas *= len(trainer.optimizers[0].param_groups)


class Halve(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        batch["x"] = batch["x"] / 2


L.seed_everything(1)
chosen = {
    "unfreeze": [Unfreeze(), Halve()],
    "average": [callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=2)],
}[OPTIONS["callbacks"]]
model, loader = Model(), DataLoader(SAMPLES, 6, shuffle=True)
trainer = Trainer(
    max_epochs=4,
    log_every_n_steps=1,
    logger=CSVLogger(probe.folder()),
    callbacks=chosen,
    **ARGUMENTS,
)
trainer.fit(model, loader)
if dist.is_initialized():
    dist.destroy_process_group()
if trainer.is_global_zero:
    (results,) = Trainer(devices=1, logger=False).test(model, DataLoader(SAMPLES, 5))
    probe.record(0, end=results)
