"""The model, data and settings that the DeepSpeed scripts share."""

import gc

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from torch import nn

# Optional, and minutes to compile.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# DeepSpeed refuses fp16 on a CPU where it is slow.
get_accelerator().is_fp16_supported = lambda: True
# DeepSpeed collects garbage many times while it makes an engine.
gc.freeze()

VOCABULARY, WIDTH, LENGTH = 101, 7, 6


class Model(nn.Module):
    """Has tied, frozen, tiny and three-dimensional parameters, of sizes that ranks cut unevenly."""

    def __init__(self, batch_norm=False, gain_shape=(1,)):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.mix = nn.Conv1d(WIDTH, WIDTH, 5, padding=2)
        self.norm = nn.BatchNorm1d(WIDTH) if batch_norm else nn.Identity()
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.full(gain_shape, 0.3))
        self.register_buffer("shift", torch.randn(WIDTH))

    def forward(self, tokens):
        """Each sample's loss."""
        hidden = self.norm(self.mix(self.embed(tokens[:, :-1]).transpose(1, 2))).transpose(1, 2)
        hidden = self.frozen(hidden.tanh() + self.shift.to(hidden.dtype)) * self.gain
        logits = self.head(hidden).float().transpose(1, 2)
        return nn.functional.cross_entropy(logits, tokens[:, 1:], reduction="none").mean(1)

    def groups(self):
        matrices = [p for name, p in self.named_parameters() if name.endswith("weight")]
        others = [p for name, p in self.named_parameters() if not name.endswith("weight")]
        return [{"params": matrices}, {"params": others, "weight_decay": 0.0}]


def samples(count):
    """A sample's first token is its number."""
    tokens = torch.randint(VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(1))
    tokens[:, 0] = torch.arange(count)
    return list(tokens)


def zero(stage, **options):
    """With small buckets; the default ones take gigabytes."""
    sizes = {"reduce_bucket_size": 10**4, "allgather_bucket_size": 10**4}
    return {"zero_optimization": {"stage": stage, **sizes, **options}}
