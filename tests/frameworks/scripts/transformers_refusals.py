"""Tries scripts that a job must refuse, one after another, and records what it says."""

import functools

import torch
import transformers
import transformers_parts as parts
import trl

import ptc
from ptc.integrations.transformers import Trainer, elastic
from tests.frameworks import probe

collate = functools.partial(parts.collate_text, width=12)
rows = parts.rows(0, 8)


def make(cls=Trainer, dataset=rows, **settings):
    args = transformers.TrainingArguments(
        str(probe.folder()), use_cpu=True, max_steps=1, save_strategy="no", **settings
    )
    return cls(model=parts.llama(), args=args, train_dataset=dataset, data_collator=collate)


def with_loader(**options):
    class OwnLoader(Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(rows, collate_fn=collate, **options)

    return make(OwnLoader)


class OwnBatches(Trainer):
    def get_batch_samples(self, *arguments):
        return super().get_batch_samples(*arguments)


class Grouped(trl.RLOOTrainer):
    def __init__(self, **options):
        transformers.Trainer.__init__(self, **options)


class PlainBackward(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs).loss
        loss.backward()
        return loss.detach()


by_rank = torch.utils.data.DistributedSampler(rows, num_replicas=1, rank=0)
cases = {
    "auto_find_batch_size": lambda: make(auto_find_batch_size=True),
    "fsdp1": lambda: make(fsdp=True, fsdp_config={"version": 1, "sync_module_states": False}),
    "lomo": lambda: make(optim="lomo"),
    "own_batches": lambda: make(OwnBatches),
    "generation": lambda: make(elastic(Grouped)),
    "sampler": lambda: with_loader(batch_size=8, sampler=by_rank),
    "rebalance": lambda: make(train_sampling_strategy="batch_rebalance"),
    "batch_size": lambda: with_loader(batch_size=3),
    "unbatched": lambda: with_loader(batch_size=None),
    "global_batch": lambda: make(functools.partial(Trainer, global_batch=0)),
    "not_a_trainer": lambda: elastic(dict),
    # This one gets as far as its first pass, so it takes up the job's one training run.
    "backward": lambda: make(PlainBackward),
    "second": make,
}
for name, case in cases.items():
    try:
        case().train()
    except ptc.Error as error:
        probe.record(0, **{name: str(error)})
