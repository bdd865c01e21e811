"""Lightning's steps of a small model, for `overhead.py`: lightning_steps.py stock|ptc STEPS."""

import os
import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.bench.adapters import clock
from tests.frameworks import probe

if sys.argv[1] == "ptc":
    from ptc.integrations.lightning import Trainer
else:
    from lightning import Trainer

STEPS, BATCH, WIDTH, RANKS = int(sys.argv[2]), 16 * clock.SCALE, 512, int(os.environ["WORLD_SIZE"])


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU())]
        self.net = nn.Sequential(nn.Embedding(256, WIDTH), *layers, nn.Linear(WIDTH, 256))

    def training_step(self, batch):
        clock.tick(self.global_step + 1)
        logits = self.net(batch[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
loader = DataLoader(torch.randint(256, (STEPS * BATCH * RANKS, 65)), BATCH, shuffle=True)
trainer = Trainer(accelerator="cpu", devices=RANKS, max_epochs=1, default_root_dir=probe.folder())
trainer.fit(Model(), loader)
