"""An ordinary Lightning script. Only the import of `Trainer` makes it elastic.

ptcctl job create waves --mesh dp=2 --devices n0:0-1
ptcctl run waves -- python client/examples/frameworks/lightning_train.py
ptcctl rescale waves --devices n0:0-2
"""

import argparse

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from ptc.integrations.lightning import Trainer


class Waves(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self) -> dict[str, object]:
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, steps)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


def main() -> None:
    parser = argparse.ArgumentParser(description="Fits a sine wave.")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--output", default="waves", help="the folder for logs and checkpoints")
    options = parser.parse_args()

    lightning.seed_everything(0)
    points = torch.linspace(-3, 3, 1000).unsqueeze(1)
    train, held_out = random_split(TensorDataset(points, points.sin()), [0.9, 0.1])
    trainer = Trainer(max_epochs=options.epochs, logger=CSVLogger(options.output))
    trainer.fit(Waves(), DataLoader(train, 24, shuffle=True), DataLoader(held_out, 24))
    trainer.print(f"validation loss {trainer.callback_metrics['val_loss']:.4f}")


if __name__ == "__main__":
    main()
