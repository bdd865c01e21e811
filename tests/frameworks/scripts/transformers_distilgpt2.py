"""Fine-tunes the real distilgpt2: transformers_distilgpt2.py MODEL_FOLDER TEXT_FILE."""

import os
import sys
from pathlib import Path

import transformers

from tests.frameworks import probe

if "PTC_JOB" in os.environ:
    from ptc.integrations.transformers import Trainer
else:
    from transformers import Trainer


class Probe(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        def note(_, inputs):
            probe.record(state.global_step + 1, ids=[numbers[tuple(r)] for r in inputs[0].tolist()])

        model.get_input_embeddings().register_forward_pre_hook(note)

    def on_step_end(self, args, state, control, **_):
        probe.gate(state.global_step)

    def on_log(self, args, state, control, logs, **_):
        probe.record(state.global_step, **logs)


folder, text = sys.argv[1], Path(sys.argv[2]).read_text()[:4000]
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
tokenizer.pad_token = tokenizer.eos_token
# Dropout draws other numbers on other ranks.
model = transformers.AutoModelForCausalLM.from_pretrained(
    folder, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
)
tokens = tokenizer(text)["input_ids"]
blocks = [tokens[start : start + 24] for start in range(0, 12 * 24, 24)]
numbers = {tuple(block): number for number, block in enumerate(blocks)}
args = transformers.TrainingArguments(
    output_dir=str(probe.folder() / "output"),
    use_cpu=True,
    per_device_train_batch_size=2,
    num_train_epochs=2,
    logging_steps=1,
    save_strategy="no",
    disable_tqdm=True,
)
trainer = Trainer(
    model=model,
    args=args,
    train_dataset=[{"input_ids": block} for block in blocks],
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    callbacks=[Probe()],
)
trainer.train()
trainer.save_model()
