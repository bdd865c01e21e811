"""Times a save and a load of GPT-2 with Adam on a GPU, beside plain copies and PyTorch's own.

Run it from the repository's root: python -m tests.bench.cuda_save_load
A plain copy is the same tensors, one by one, to or from pinned memory. DCP's files go to tmpfs.
"""

import itertools
import statistics
import time
import warnings

import torch
import torch.distributed.checkpoint as dcp

import ptc
import ptc.torch
from tests.bench.models import gpt2_with_adam
from tests.cluster.harness import Cluster

ROUNDS = 7


def copy_all(targets, sources):
    for name, source in sources.items():
        targets[name].copy_(source, non_blocking=True)


def measure(state, job, folder):
    """The seconds of each operation, in each round."""
    pinned = {name: tensor.cpu().pin_memory() for name, tensor in state.items()}
    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    # It stages into pinned memory that it keeps. A DefaultStager fails on reuse in PyTorch 2.11.
    stager = dcp.FileSystemWriter(folder, cache_staged_state_dict=True)
    steps = itertools.count(1)
    operations = {
        "plain copy to the host": lambda: copy_all(pinned, state),
        "job.save": lambda: job.save(next(steps), state),
        "dcp.save, ptc Writer": lambda: dcp.save(
            state, storage_writer=ptc.torch.Writer(job, next(steps))
        ),
        "dcp.async_save, reused stager": lambda: dcp.async_save(state, storage_writer=stager),
        "plain copy to the GPU": lambda: copy_all(target, pinned),
        "job.load(into=)": lambda: job.load(into=target),
        "dcp.load, ptc Reader": lambda: dcp.load(target, storage_reader=ptc.torch.Reader(job)),
        "dcp.load, files": lambda: dcp.load(target, checkpoint_id=folder),
    }
    seconds = {name: [] for name in operations}
    for _, (name, operation) in itertools.product(range(ROUNDS), operations.items()):
        start = time.perf_counter()
        result = operation()
        torch.cuda.synchronize()
        seconds[name].append(time.perf_counter() - start)
        if name.startswith("dcp.async"):
            result.result()
        elif "save" in name:
            job.wait(job._saved_step)
        elif "load" in name:
            assert all(torch.equal(target[key], state[key]) for key in state), name
        for tensor in target.values():
            tensor.zero_()
        torch.cuda.synchronize()
    return seconds


def main():
    warnings.simplefilter("ignore", UserWarning)
    state = {name: torch.tensor(array).cuda() for name, array in gpt2_with_adam().tensors.items()}
    with Cluster() as cluster:
        cluster.create_job("job", "dp=1", "n0:0")
        with ptc.attach("job", rank=0, endpoint=cluster.endpoint()) as job:
            seconds = measure(state, job, cluster.shm / "dcp")
    size_bytes = sum(tensor.nbytes for tensor in state.values())
    print(f"{size_bytes / 1e9:.2f} GB on {torch.cuda.get_device_name()}")
    print(f"{'':32}{'first':>8}{'median':>8}{'ratio':>8}")
    for name, times in seconds.items():
        median = statistics.median(times)
        if name.startswith("plain"):
            plain = median
        print(f"{name:32}{times[0]:8.3f}{median:8.3f}{median / plain:8.2f}")


if __name__ == "__main__":
    main()
