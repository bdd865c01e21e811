"""Times a save and a load of GPT-2 with Adam, beside a plain copy and PyTorch's own checkpoints.

Run it from the repository's root: build/venv/bin/python -m tests.bench.save_load
It takes one rank, one thread and one daemon. DCP's files go to tmpfs, where the arena is too.
"""

import argparse
import contextlib
import io
import itertools
import json
import statistics
import sys
import time
import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import ptc
import ptc.torch
from tests.cluster.harness import Cluster

PLAIN_COPY = "plain copy"
SAVE = "job.save"
SAVE_LIMIT = 2.0
# Until then the arena is still growing, and blocks are mapped for the first time.
WARM_UP_ROUNDS = 3


def gpt2_with_adam(layers, width):
    shapes = {"embed": (50257, width), "position": (1024, width)}
    norms = ["final_norm"]
    for layer in range(layers):
        norms += [f"layers.{layer}.norm1", f"layers.{layer}.norm2"]
        for name, rows, columns in ("qkv", 3, 1), ("out", 1, 1), ("up", 4, 1), ("down", 1, 4):
            shapes[f"layers.{layer}.{name}.weight"] = (rows * width, columns * width)
            shapes[f"layers.{layer}.{name}.bias"] = (rows * width,)
    shapes |= {f"{norm}.{name}": (width,) for norm in norms for name in ("weight", "bias")}
    return {
        f"{kind}.{name}": torch.rand(shape)
        for kind in ("model", "exp_avg", "exp_avg_sq")
        for name, shape in shapes.items()
    }


class Contest:
    """Each method does one operation, and returns the seconds for which training would stall."""

    def __init__(self, state, job, folder):
        self.state = state
        self.target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
        self.job = job
        self.folder = folder
        self.steps = itertools.count(1)
        self.stager = DefaultStager(StagingOptions(False, False, False, False))

    def operations(self):
        return {
            PLAIN_COPY: self.plain_copy,
            SAVE: self.save,
            "job.load(into=)": self.load,
            "dcp.save, ptc Writer": self.writer_save,
            "dcp.load, ptc Reader": self.reader_load,
            "dcp.save, files": self.file_save,
            "dcp.load, files": self.file_load,
            "dcp.async_save, files": lambda: self.async_save(None),
            "dcp.async_save, reused stager": lambda: self.async_save(self.stager),
        }

    def plain_copy(self):
        def copy():
            for name, tensor in self.state.items():
                self.target[name].copy_(tensor)

        return self._fill(copy)

    def save(self):
        arrays = {name: tensor.numpy() for name, tensor in self.state.items()}
        return self._commit(lambda step: self.job.save(step, arrays))

    def load(self):
        arrays = {name: tensor.numpy() for name, tensor in self.target.items()}
        return self._fill(lambda: self.job.load(into=arrays))

    def writer_save(self):
        return self._commit(
            lambda step: dcp.save(self.state, storage_writer=ptc.torch.Writer(self.job, step))
        )

    def reader_load(self):
        return self._fill(lambda: dcp.load(self.target, storage_reader=ptc.torch.Reader(self.job)))

    def file_save(self):
        return timed(lambda: dcp.save(self.state, checkpoint_id=self.folder))[0]

    def file_load(self):
        return self._fill(lambda: dcp.load(self.target, checkpoint_id=self.folder))

    def async_save(self, stager):
        seconds, future = timed(
            lambda: dcp.async_save(self.state, checkpoint_id=self.folder, async_stager=stager)
        )
        future.result()
        return seconds

    def _commit(self, save):
        step = next(self.steps)
        for tensor in self.state.values():  # So that an older snapshot would not pass for this.
            tensor.view(-1)[0] = step
        seconds, _ = timed(lambda: save(step))
        self.job.wait(step)
        return seconds

    def _fill(self, load):
        for tensor in self.target.values():
            tensor.zero_()
        seconds, _ = timed(load)
        assert all(torch.equal(self.target[name], tensor) for name, tensor in self.state.items())
        return seconds


def timed(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def measure(state, repetitions):
    """Returns each operation's times. They take turns, so that a busy spell slows all alike."""
    cluster = Cluster(flags=["--memory=6GiB"])
    # The cluster prints its daemon's log as it closes.
    with contextlib.redirect_stdout(io.StringIO()), cluster:
        cluster.create_job("bench", "dp=1", "n0:0")
        with ptc.attach("bench", rank=0, endpoint=cluster.endpoint()) as job:
            contest = Contest(state, job, cluster.shm / "dcp")
            for _ in range(WARM_UP_ROUNDS):
                contest.save()
            contest.async_save(contest.stager)
            times = {name: [] for name in contest.operations()}
            for _ in range(repetitions):
                for name, operation in contest.operations().items():
                    times[name].append(operation())
            contest.stager.close()
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--repetitions", type=int, default=7)
    parser.add_argument("--json", action="store_true", help="print every time, and judge none")
    options = parser.parse_args()
    if min(options.layers, options.width, options.repetitions) < 1:
        parser.error("--layers, --width and --repetitions must be at least 1")
    warnings.filterwarnings("ignore", "torch.distributed is disabled|Detected an existing check")
    torch.set_num_threads(1)

    state = gpt2_with_adam(options.layers, options.width)
    size_bytes = sum(tensor.nbytes for tensor in state.values())
    times = measure(state, options.repetitions)
    if options.json:
        print(json.dumps({"bytes": size_bytes, "tensors": len(state), "seconds": times}))
        return 0
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    print(f"{size_bytes / 1e6:,.0f} MB in {len(state)} tensors; medians of {options.repetitions}")
    print(f"{'':30}{'seconds':>9}{'range':>16}{'/ plain copy':>14}")
    for name, median in medians.items():
        spread = f"{min(times[name]):.3f}-{max(times[name]):.3f}"
        print(f"{name:30}{median:9.3f}{spread:>16}{median / medians[PLAIN_COPY]:14.2f}")
    met = medians[SAVE] <= SAVE_LIMIT * medians[PLAIN_COPY]
    print(f"{SAVE} is {'within' if met else 'NOT within'} {SAVE_LIMIT:g} times the plain copy")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
