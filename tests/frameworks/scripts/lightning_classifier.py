"""A classifier with most of what Lightning offers: a data module, metrics, loggers and callbacks.

The first argument is a JSON object of the trainer's arguments, the second one of other options.
"""

import json
import os
import sys

import lightning as L
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.frameworks import probe

if "PTC_JOB" in os.environ:
    from ptc.integrations.lightning import Trainer
else:
    from lightning import Trainer

ARGUMENTS, OPTIONS = map(json.loads, sys.argv[1:3])


def samples(count, seed):
    features = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(torch.arange(count), features, features[:, :3].argmax(1))


class Data(L.LightningDataModule):
    setups = 0

    def setup(self, stage):
        self.train, self.held_out = samples(OPTIONS.get("samples", 37), 0), samples(19, 1)

    def train_dataloader(self):
        options = {"batch_size": 4, "shuffle": True} | OPTIONS.get("loader", {})
        return DataLoader(self.train, **options)

    def val_dataloader(self):
        return DataLoader(self.held_out, batch_size=3)

    test_dataloader = predict_dataloader = val_dataloader

    def state_dict(self):
        return {"setups": self.setups}

    def load_state_dict(self, state):
        self.setups = state["setups"]


class Classifier(L.LightningModule):
    def __init__(self, width=8):
        super().__init__()
        self.save_hyperparameters()
        norm = nn.BatchNorm1d(width) if OPTIONS.get("batch_norm") else nn.Identity()
        dropout = nn.Dropout(OPTIONS.get("dropout", 0.0))
        self.net = nn.Sequential(nn.Linear(6, width), norm, nn.Tanh(), dropout, nn.Linear(width, 3))
        self.train_accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.train_auroc = torchmetrics.AUROC("multiclass", num_classes=3)
        self.val_accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.epochs_begun = 0

    def on_train_epoch_start(self):
        self.epochs_begun += 1
        self.trainer.datamodule.setups += 1
        self.smoothing = 0.05 * self.current_epoch

    def training_step(self, batch, batch_idx):
        _, features, labels = batch
        logits = self.net(features)
        loss = nn.functional.cross_entropy(logits, labels, label_smoothing=self.smoothing)
        self.train_accuracy(logits, labels)
        self.train_auroc.update(logits.float(), labels)
        self.log("own_loss", loss, on_epoch=True, prog_bar=True)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("seen", float(len(labels)), on_epoch=True, reduce_fx="sum", sync_dist=True)
        self.log("largest", logits.max(), on_epoch=True, reduce_fx="max", sync_dist=True)
        self.log("accuracy", self.train_accuracy, on_epoch=True)
        self.log("auroc", self.train_auroc, on_step=False, on_epoch=True)
        probe.record(self.global_step + 1, ids=batch[0].tolist(), size=len(labels))
        return loss

    def validation_step(self, batch, batch_idx):
        _, features, labels = batch
        logits = self.net(features)
        loss = nn.functional.cross_entropy(logits, labels)
        self.val_accuracy.update(logits, labels)
        self.log("val_loss", loss, sync_dist=True)
        self.log("own_val_loss", loss, on_step=True)
        self.log("val_accuracy", self.val_accuracy)

    def test_step(self, batch):
        self.log(
            "test_loss", nn.functional.cross_entropy(self.net(batch[1]), batch[2]), sync_dist=True
        )

    def predict_step(self, batch):
        return batch[0]

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.3, momentum=0.9)
        schedulers = torch.optim.lr_scheduler
        steps = self.trainer.estimated_stepping_batches
        plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5)
        return [optimizer], [
            {"scheduler": schedulers.LinearLR(optimizer, 1.0, 0.5, steps), "interval": "step"},
            {"scheduler": schedulers.StepLR(optimizer, 1, 0.9), "interval": "epoch"},
            {"scheduler": plateau, "monitor": "val_loss"},
        ]

    def on_before_optimizer_step(self, optimizer):
        probe.record(self.global_step + 1, lr=optimizer.param_groups[0]["lr"])
        probe.gate(self.global_step + 1)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs_begun"] = self.epochs_begun

    def on_load_checkpoint(self, checkpoint):
        self.epochs_begun = checkpoint["epochs_begun"]


class Counter(L.Callback):
    """It follows a bias after each batch, and not each step, as many moving averages do."""

    def on_train_start(self, trainer, module):
        self.state = {"batches": 0, "validations": 0, "average": 0.0}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.state["batches"] += 1
        self.state["average"] = 0.9 * self.state["average"] + 0.1 * module.net[0].bias[0].item()
        loss = module.all_gather(outputs["loss"]).mean().item()
        probe.record(trainer.fit_loop.total_batch_idx, shown=batch[0].tolist(), output=loss)

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.state["validations"] += 1

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


L.seed_everything(3)
counter = Counter()
best = callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True)
early = callbacks.EarlyStopping("val_loss", **OPTIONS.get("early", {"patience": 100}))
chosen = [
    best,
    early,
    callbacks.ModelCheckpoint(filename="every-{step}", every_n_train_steps=4, save_top_k=-1),
    callbacks.LearningRateMonitor(),
    *([counter] if OPTIONS.get("counter", True) else []),
    *([callbacks.EMAWeightAveraging(decay=0.8)] if OPTIONS.get("average") else []),
]
defaults = {"accelerator": "cpu", "devices": 2, "max_epochs": 3, "log_every_n_steps": 1}
trainer = Trainer(**defaults | ARGUMENTS, callbacks=chosen, logger=CSVLogger(probe.folder()))
model, data = Classifier(), Data()
trainer.fit(model, data, ckpt_path=OPTIONS.get("ckpt_path"))
probe.record(
    0,
    end={
        "step": trainer.global_step,
        "epoch": trainer.current_epoch,
        "epochs_begun": model.epochs_begun,
        "setups": data.setups,
        "waited": early.wait_count,
        "best": best.best_model_score.item(),
        **getattr(counter, "state", {}),
        **{name: value.item() for name, value in trainer.callback_metrics.items()},
        **{
            f"{name}[{at}]": number
            for name, value in model.state_dict().items()
            for at, number in enumerate(value.flatten().tolist())
        },
    },
)
trainer.validate(model, data, verbose=False)
trainer.test(ckpt_path="best", datamodule=data, verbose=False)
probe.record(0, predicted=[n for batch in trainer.predict(model, data) for n in batch.tolist()])
