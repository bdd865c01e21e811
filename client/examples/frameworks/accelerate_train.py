"""An elastic Accelerate loop, which learns to tell two spirals apart.

ptcctl job create spirals --mesh dp=2 --devices n0:0-1
ptcctl run spirals -- python accelerate_train.py
"""

import torch
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ptc.integrations.accelerate import Accelerator

EPOCHS = 8


def spirals(count: int) -> TensorDataset:
    labels, radius = torch.arange(count) % 2, torch.rand(count) * 2 + 0.2
    angle = 2 * radius + torch.pi * labels
    return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels)


def main() -> None:
    accelerator = Accelerator()
    set_seed(0)
    model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 2))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995)
    train, test = DataLoader(spirals(512), 16, shuffle=True), DataLoader(spirals(100), 16)
    model, optimizer, scheduler, train, test = accelerator.prepare(
        model, optimizer, scheduler, train, test
    )

    for epoch in accelerator.epochs(EPOCHS):
        model.train()
        for points, labels in train:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(model(points), labels))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients and accelerator.completed_steps % 20 == 0:
                loss = accelerator.global_loss()
                accelerator.print(f"step {accelerator.completed_steps}: loss {loss:.4f}")

        model.eval()
        with torch.no_grad():
            hits = [accelerator.gather_for_metrics(model(x).argmax(1) == y) for x, y in test]
        accelerator.print(f"epoch {epoch}: accuracy {torch.cat(hits).float().mean():.2f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
