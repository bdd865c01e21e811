"""A GPT-2 of transformers under ZeRO-3, whose loss is a mean over the tokens of padded samples."""

import deepspeed
import torch
import torch.distributed as dist
from deepspeed_parts import zero
from transformers import GPT2Config, GPT2LMHeadModel

from ptc.integrations.deepspeed import init_distributed, initialize
from tests.frameworks import probe

CONFIG = zero(3, stage3_param_persistence_threshold=10) | {
    "train_batch_size": 8,
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}},
}


def collate(numbers):
    tokens = torch.tensor([probe.tokens(number) for number in numbers])
    padding = torch.arange(tokens.shape[1]) > 2 + tokens[:, :1] % 11
    return {"input_ids": tokens, "labels": tokens.masked_fill(padding, -100)}


init_distributed()
torch.manual_seed(0)
dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
model = GPT2LMHeadModel(
    GPT2Config(vocab_size=64, n_positions=16, n_embd=8, n_layer=1, n_head=2, **dropout)
)
engine, _, loader, _ = initialize(
    model=model, training_data=range(64), collate_fn=collate, config=CONFIG, whole_batches=True
)
for batch in loader:
    step = engine.global_steps + 1
    share = engine.backward(engine(**batch).loss).item() / dist.get_world_size()
    probe.record(step, ids=batch["input_ids"][:, 0].tolist() if share else [], share=share)
    engine.step()
    if engine.was_step_applied():
        probe.gate(step)
with deepspeed.zero.GatheredParameters(list(model.parameters())):
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), probe.folder() / "weights.pt")
