"""Fine-tunes a tiny GPT-2 on padded texts from a shuffled stream of Hugging Face's datasets."""

import os

import datasets
import torch
import transformers
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

from tests.frameworks import probe
from tests.frameworks.scripts import accelerate_parts as parts

if "PTC_JOB" in os.environ:
    from ptc.integrations.accelerate import Accelerator
else:
    from accelerate import Accelerator

STEPS = 8


def text(number):
    tokens, length = probe.tokens(number), 4 + number % 11
    return {"input_ids": tokens, "labels": tokens[:length] + [-100] * (len(tokens) - length)}


accelerator = Accelerator(cpu=True)
set_seed(0)
dropouts = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, **dropouts)
model = transformers.GPT2LMHeadModel(config)
texts = datasets.Dataset.from_list([text(number) for number in range(30)])
stream = texts.to_iterable_dataset(3).shuffle(seed=1, buffer_size=6)
loader = DataLoader(stream, 4, collate_fn=transformers.default_data_collator)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
ranks = accelerator.num_processes
scheduler = transformers.get_scheduler("cosine", optimizer, 2 * ranks, STEPS * ranks)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
step_of = parts.step_counter(accelerator)

for _ in range(2):
    for batch in loader:
        step = step_of()
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        ids = accelerator.gather(batch["input_ids"][:, 0])
        if accelerator.is_main_process:
            probe.record(step, ids=ids.tolist())
        if accelerator.sync_gradients:
            mean = accelerator.gather(loss).mean().item()
            probe.record(step, loss=mean, rate=scheduler.get_last_lr()[0])
            probe.gate(step)
accelerator.end_training()
