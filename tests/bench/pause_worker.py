"""One rank of tests/bench/pause.py: the example's model, kept by ptc or by PyTorch's checkpoints.

It appends a line "MARK TIME" to a file of its own as it passes each stage.
"""

import argparse
import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import ptc.torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "client/examples/gpt"))
from model import GPT
from parallel import Parallel
from train import encode

BY_NAME = StateDictOptions(flatten_optimizer_state_dict=True)


def mark(name):
    if os.environ["RANK"] == "0":
        with (options.folder / f"marks-{os.getpid()}").open("a") as file:
            print(name, time.time(), file=file)


def build(mesh):
    mark("joined")
    torch.manual_seed(0)
    model = GPT(options.layers, options.width)
    parallel = Parallel(model, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def train(batch):
        parallel.forward_and_backward(*batch)
        optimizer.step()
        optimizer.zero_grad()
        mark("step")

    mark("built")
    return model, optimizer, train


def with_ptc():
    with ptc.torch.Training(early=options.early, device="cpu", save_seconds=None) as training:
        model, optimizer, train = build(training.mesh)
        training.restore({"model": model, "optimizer": optimizer})
        mark("loaded")
        batches = ptc.torch.Dataset(training, "text", encode).loader()
        for index, batch in enumerate(batches):
            train(batch)
            # In a long run, the arena has been touched and mapped by the time of a rescale.
            training.end_step(save=training.job.mesh["tp"] == 1 and index < 3)


def with_dcp():
    """The first launch saves and ends after `steps` steps, and the second goes on from there."""
    dist.init_process_group("gloo")
    shape = (1, dist.get_world_size() // options.tp, options.tp)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("pp", "dp", "tp"))
    model, optimizer, train = build(mesh)

    def state():
        return dict(zip("mo", get_state_dict(model, optimizer, options=BY_NAME), strict=True))

    if resumed := options.checkpoint.exists():
        dcp.load(loaded := state(), checkpoint_id=options.checkpoint)
        parts = {"model_state_dict": loaded["m"], "optim_state_dict": loaded["o"]}
        set_state_dict(model, optimizer, **parts, options=BY_NAME)
    mark("loaded")
    lines = (options.folder / "text.txt").read_bytes().splitlines()
    batches = DataLoader([encode(line) for line in lines], options.global_batch // shape[1])
    for batch in itertools.islice(itertools.cycle(batches), options.steps):
        train(batch)
    if not resumed:
        dcp.save(state(), checkpoint_id=options.checkpoint)
        mark("saved")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--checkpoint", type=Path, help="use DCP, with its files here")
    parser.add_argument("--early", action="store_true")
    for name in ("layers", "width", "global-batch", "tp", "steps"):
        parser.add_argument(f"--{name}", type=int)
    options = parser.parse_args()
    with_dcp() if options.checkpoint else with_ptc()
