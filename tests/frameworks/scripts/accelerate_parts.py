"""The model, the data and the records of the Accelerate scripts."""

import gc
import itertools

import torch
from accelerate import (
    AutocastKwargs,
    DeepSpeedPlugin,
    DistributedType,
    FullyShardedDataParallelPlugin,
    PartialState,
)
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import IterableDataset

from tests.frameworks import probe


class Model(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Embedding(64, 16), nn.Dropout(dropout), nn.Linear(16, 16), nn.GELU()
        )
        self.head = nn.Linear(16, 32)

    def forward(self, batch, ragged=False):
        """Each token's loss. With `ragged` samples have unequal lengths, and the rest is NaN."""
        logits = self.head(self.layers(batch[:, :-1])).transpose(1, 2)
        losses = nn.functional.cross_entropy(logits, batch[:, 1:], reduction="none")
        padding = torch.arange(losses.shape[1]) > batch[:, :1] % 13
        return losses.masked_fill(padding, torch.nan) if ragged else losses


def samples(count):
    return [torch.tensor(probe.tokens(number)) for number in range(count)]


class Stream(IterableDataset):
    """Has another order in each epoch."""

    def __init__(self, count):
        self.samples, self.epoch = samples(count), 0

    def __len__(self):
        return len(self.samples)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(self.samples[self.epoch :] + self.samples[: self.epoch])


class StatefulStream(Stream):
    """Goes on from where it was, however often it is iterated."""

    place = 0

    def __iter__(self):
        for sample in itertools.islice(super().__iter__(), self.place, None):
            self.place += 1
            yield sample
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


DATASETS = {"list": samples, "stream": Stream, "stateful": StatefulStream}


def stand_in_for_gpu(accelerator, fsdp):
    """Accelerate turns FSDP2 and the loss scaler on only for a GPU. This does, on the CPU."""
    if fsdp:
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
        PartialState().distributed_type = accelerator.state.distributed_type = DistributedType.FSDP
    if accelerator.mixed_precision == "fp16":
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
        accelerator.autocast_handler = AutocastKwargs(enabled=False)


def deepspeed(stage, configured):
    """A plugin that Accelerate uses on the CPU too. Its config is for a global batch of 8."""
    from deepspeed import ops

    ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Optional, and minutes to compile.
    gc.freeze()  # DeepSpeed collects garbage many times.
    PartialState(cpu=True)
    zero = {"stage": stage, "reduce_bucket_size": 10**4, "allgather_bucket_size": 10**4}
    config = {
        "zero_optimization": zero | {"stage3_gather_16bit_weights_on_model_save": True},
        "train_batch_size": 8,
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": 0.5,
    }
    if configured:
        automatic = ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"]
        config["optimizer"] = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}
        config["scheduler"] = {"type": "WarmupDecayLR", "params": dict.fromkeys(automatic, "auto")}
    return DeepSpeedPlugin(hf_ds_config=config)


def is_sharded(model):
    return all(isinstance(parameter, DTensor) for parameter in model.parameters())


def step_counter(accelerator, first=0):
    """For the records alone: a function that gives the number of the step that is under way."""
    if hasattr(accelerator, "completed_steps"):
        return lambda: first + accelerator.completed_steps + 1
    steps = itertools.count(first + 1)
    step = None

    def current():
        nonlocal step
        step = next(steps) if step is None or accelerator.sync_gradients else step
        return step

    return current


def record_batch(accelerator, step, batch, losses):
    """Rank 0 notes all ranks' samples and their losses."""
    ids, losses = accelerator.gather((batch[:, 0], losses.detach().nanmean(1)))
    probe.record(step, size=len(batch))
    if accelerator.process_index == 0:
        probe.record(step, ids=ids.tolist(), losses=losses.tolist())
    if accelerator.scaler is not None and accelerator.sync_gradients:
        probe.record(step, scale=accelerator.scaler.get_scale())
