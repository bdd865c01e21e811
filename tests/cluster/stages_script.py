"""`stages_script.py KIND OUT`: pipeline stages start from imported weights, and save one step.

Each writes what it then holds to OUT. The embedding is on the first stage, and the head, which is
tied to it, on the last. KIND says how the stages come to be.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import ptc.torch


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 4)
        self.layers = nn.ModuleDict({str(number): nn.Linear(4, 4) for number in range(2)})
        self.head = nn.Linear(4, 11, bias=False)
        self.head.weight = self.embed.weight


def tiny_stage(stage, seed):
    torch.manual_seed(seed)
    model = Tiny()
    del model.layers[str(1 - stage)]
    setattr(model, "embed" if stage else "head", None)
    return model


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 31, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()


def gpt2_stage(stage):
    torch.manual_seed(stage)
    model = gpt2()
    model.transformer.h[1 - stage] = nn.Identity()
    if stage:
        model.transformer.wte = model.transformer.wpe = None
    else:
        model.lm_head = model.transformer.ln_f = None
    return model


def main(kind, out):
    with ptc.torch.Training(device="cpu") as training:
        rank = training.job.rank
        stages = [0, 1] if training.job.mesh["pp"] == 1 else [rank]
        if kind == "gpt2":
            modules = [gpt2_stage(stage) for stage in stages]
        else:
            modules = [tiny_stage(stage, 0 if kind == "same-seed" else stage) for stage in stages]
        training.restore({"model": modules})
        held = {name: value for each in modules for name, value in each.state_dict().items()}
        torch.save(held, Path(out, f"rank-{rank}.pt"))
        training.end_step()


if __name__ == "__main__":
    main(*sys.argv[1:])
