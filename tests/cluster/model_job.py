"""A job with numpy state whose right value is known at every step, for tests of the daemon."""

import concurrent.futures
import itertools
import shutil

import numpy as np

import ptc
from tests.cluster.harness import wait_until

LAYERS = 4
SHAPES = {
    "embed": (37, 24),
    "count": (),
    **{f"layers.{i}.rows": (96, 700) for i in range(LAYERS)},
    **{f"layers.{i}.columns": (500, 90) for i in range(LAYERS)},
    **{f"layers.{i}.norm": (24,) for i in range(LAYERS)},
}
STATE_BYTES = sum(4 * int(np.prod(shape)) for shape in SHAPES.values())
SPEC = {
    "layers": {"pattern": r"layers\.(\d+)\.", "count": LAYERS},
    "rules": [
        {"match": "embed", "stages": ["first", "last"], "split": [{"axis": "tp", "dim": 0}]},
        {"match": "rows", "split": [{"axis": "tp", "dim": 0}]},
        {"match": "columns", "split": [{"axis": "tp", "dim": 1}]},
    ],
    "tensors": [{"name": n, "dtype": "I32", "shape": list(s)} for n, s in SHAPES.items()],
}


def whole(step):
    """Every element differs from all others, and between steps."""
    return {
        name: (np.arange(np.prod(shape), dtype=np.int32) + 1000003 * i + step).reshape(shape)
        for i, (name, shape) in enumerate(SHAPES.items())
    }


def shards(job, step):
    """What SPEC gives a rank, worked out without the daemon."""
    tp, pp = job.mesh["tp"], job.mesh["pp"]
    column, stage = job.rank % tp, job.rank // (job.mesh["dp"] * tp)
    layers = np.array_split(range(LAYERS), pp)[stage]
    state = {}
    for name, array in whole(step).items():
        if name.startswith("layers") and int(name.split(".")[1]) not in layers:
            continue
        if name == "embed" and stage not in (0, pp - 1):
            continue
        if dim := {"embed": [0], "rows": [0], "columns": [1]}.get(name.split(".")[-1]):
            size = -(-array.shape[dim[0]] // tp)
            cuts = range(size, size * tp, size)
            array = np.split(array, cuts, axis=dim[0])[column]
        state[name] = array
    return state


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name, strict=True)


def scheduler(cluster, node="n0"):
    # Not at the top, since workers that import this file should start quickly.
    from ptc.v1 import channel, scheduler_pb2_grpc

    return scheduler_pb2_grpc.SchedulerStub(channel.connect(cluster.endpoint(node)))


class Ranks(list):
    """Attachments of all ranks of a job's current placement."""

    def __init__(self, cluster, job="job"):
        for rank in cluster.ctl("job", "show", job)["ranks"]:
            self.append(ptc.attach(job, rank=rank["rank"], endpoint=cluster.endpoint(rank["node"])))

    def save(self, step):
        for job in self:
            job.save(step, shards(job, step))
        for job in self:
            job.wait(step, timeout=30)

    def check(self, step):
        for job in self:
            loaded_step, state = job.load()
            assert loaded_step == step
            assert_same(state, shards(job, step))

    def step_until_stopped(self, first):
        """Passes steps in lockstep, and returns the one at which all were told to stop."""
        for step in itertools.count(first):
            answers = [job.should_stop(step) for job in self]
            if any(answers):
                assert all(answers)
                return step

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for job in self:
            job.close()


def in_background(function, *arguments, **keywords):
    pool = concurrent.futures.ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments, **keywords)
    pool.shutdown(wait=False)
    return future


def saved_job(cluster, mesh, devices, *flags, step=1):
    """Creates the job "job" with a snapshot and no workers."""
    cluster.create_job("job", mesh, devices, SPEC, *flags)
    with Ranks(cluster) as ranks:
        ranks.save(step)


def blocks(cluster, node):
    return sorted((cluster.shm / node).glob("*/*.block"))


def labelled_bytes(cluster, node):
    """The size of the blocks that hold state, as opposed to spares."""
    return sum(block.stat().st_size for block in labelled_blocks(cluster, node))


def show(cluster):
    return cluster.ctl("job", "show", "job")


def await_protected(cluster, step):
    wait_until(lambda: show(cluster)["protected_step"] == step, f"copies of step {step}")


def lose(cluster, node):
    """Takes a node away with its memory."""
    cluster.stop(node)
    shutil.rmtree(cluster.shm / node)


def flip_byte(block, offset=1000):
    with block.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def labelled_blocks(cluster, node):
    return sorted(label.with_suffix(".block") for label in (cluster.shm / node).glob("*/*.label"))
