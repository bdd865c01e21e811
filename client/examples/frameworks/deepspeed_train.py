"""Trains a small language model with ZeRO-2. Only the import of `initialize` is ptc's.

ptcctl job create zero --mesh dp=2 --devices n0:0-1
ptcctl run zero -- python deepspeed_train.py
"""

import argparse

import deepspeed
import torch
from torch import nn

from ptc.integrations.deepspeed import initialize

VOCABULARY = 64
CONFIG = {
    "train_batch_size": 16,
    "train_micro_batch_size_per_gpu": 4,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 100_000},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 4}},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=100)
    epochs = parser.parse_args().epochs
    # On a CPU, DeepSpeed would spend minutes compiling this extension, which training does not use.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    torch.manual_seed(0)
    data = [(start + torch.arange(17)) % VOCABULARY for start in range(128)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, 32), nn.GELU(), nn.Linear(32, VOCABULARY))
    engine, _, loader, _ = initialize(model=model, training_data=data, config=CONFIG)

    for _ in range(epochs):
        for batch in loader:
            tokens = batch.to(engine.device)
            logits = engine(tokens[:, :-1])
            loss = nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])
            engine.backward(loss)
            engine.step()
            if engine.was_step_applied() and engine.global_rank == 0:
                print(f"step {engine.global_steps}: loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
