"""Steps of a small language model under the Trainer: transformers_steps.py stock|ptc STEPS."""

import sys

import torch
import transformers

from tests.bench.adapters import clock
from tests.frameworks import probe

mode, steps = sys.argv[1], int(sys.argv[2])
if mode == "ptc":
    from ptc.integrations.transformers import Trainer
else:
    from transformers import Trainer


class Clock(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        clock.tick(state.global_step)


transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=1024,
    hidden_size=192,
    intermediate_size=512,
    num_hidden_layers=3,
    num_attention_heads=4,
)
args = transformers.TrainingArguments(
    output_dir=str(probe.folder() / "output"),
    use_cpu=True,
    max_steps=steps,
    per_device_train_batch_size=8 * clock.SCALE,
    save_strategy="no",
    disable_tqdm=True,
)
dataset = [{"input_ids": row, "labels": row} for row in torch.randint(1024, (4096, 64))]
model = transformers.LlamaForCausalLM(config)
Trainer(model=model, args=args, train_dataset=dataset, callbacks=[Clock()]).train()
