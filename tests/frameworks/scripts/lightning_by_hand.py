"""A script for one device that does by hand what it could leave to Lightning.

The first argument is a JSON object of the trainer's arguments, the second one of other options.
"""

import json
import os
import sys
import types

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.frameworks import probe

if "PTC_JOB" in os.environ:
    from ptc.integrations.lightning import Trainer
else:
    from lightning import Trainer

ARGUMENTS, OPTIONS = map(json.loads, sys.argv[1:3])
SAMPLES = TensorDataset(
    torch.arange(24), torch.randn(24, 5, generator=torch.Generator().manual_seed(0))
)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Linear(5, 7), nn.Linear(7, 2)
        self.outputs, self.scale, self.calls = [], 1.0, 0

    def loss(self, x):
        return nn.functional.mse_loss(self.head(self.backbone(x).tanh()), x[:, :2].sin())

    def validation_step(self, batch):
        self.outputs.append(self.loss(batch[1]))

    def on_validation_epoch_end(self):
        self.log("held_out", torch.stack(self.outputs).mean())
        self.outputs.clear()

    def predict_step(self, batch):
        return batch[0]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, 0.9)


class Thawing(Model):
    """It unfreezes its backbone within an epoch."""

    def __init__(self):
        super().__init__()
        self.backbone.requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        self.backbone.requires_grad_(self.global_step >= 3)
        self.scale = self.scale * np.sqrt(0.9)

    def training_step(self, batch):
        self.calls += 1
        probe.record(self.global_step + 1, ids=batch[0].tolist())
        probe.gate(self.global_step + 1)
        return self.loss(batch[1]) * self.scale


class Alternating(Model):
    """It freezes its parts in turn, and steps the optimizer behind Lightning's back."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        probe.record(step := 4 * self.current_epoch + batch_idx + 1, ids=batch[0].tolist())
        optimizer = self.optimizers(use_pl_optimizer=False)
        for trained, frozen in (self.head, self.backbone), (self.backbone, self.head):
            trained.requires_grad_(True)
            frozen.requires_grad_(False)
            optimizer.zero_grad()
            backward = torch.Tensor.backward if OPTIONS.get("plain") else self.manual_backward
            backward(self.loss(batch[1]))
            optimizer.step()
        probe.gate(step)


class Plateau(Model):
    """The value that its schedule follows falls on rank 0 alone."""

    def training_step(self, batch):
        probe.record(self.global_step + 1, ids=batch[0].tolist())
        probe.gate(self.global_step + 1)
        return self.loss(batch[1])

    def on_train_epoch_end(self):
        self.log("own", 0.5**self.current_epoch + self.global_rank * self.current_epoch)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return [optimizer], [{"scheduler": plateau, "monitor": "own"}]


class Configured(Plateau):
    """Its callbacks check, at the start, that training has not begun."""

    def configure_callbacks(self):
        return [GradientAccumulationScheduler({0: 2, 1: 1})]

    def configure_optimizers(self):
        optimizer, steps = Model.configure_optimizers(self), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


L.seed_everything(1)
if OPTIONS["model"] == "Configured":
    # As LightningCLI adds it, whose parser needs another package.
    parser = types.SimpleNamespace(save=lambda config, path, **_: open(path, "w").close())
    ARGUMENTS["callbacks"] = [SaveConfigCallback(parser, {})]
if OPTIONS.get("inference_mode"):
    # Lightning validates in inference mode unless the backend is called "gloo", so also on GPUs.
    ARGUMENTS["strategy"] = DDPStrategy(process_group_backend="cpu:gloo")
model, held_out = globals()[OPTIONS["model"]](), DataLoader(SAMPLES, 5)
kind = L.Trainer if OPTIONS.get("original") else Trainer
trainer = kind(**{"max_epochs": 2} | ARGUMENTS, logger=CSVLogger(probe.folder()))
trainer.fit(model, DataLoader(SAMPLES, 6, shuffle=True), held_out)
trainer.validate(model, held_out, verbose=False)
predicted = torch.cat(trainer.predict(model, held_out))
probe.record(0, end={"loss": model.loss(SAMPLES.tensors[1]).item(), "predicted": len(predicted)})
