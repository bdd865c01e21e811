"""A job with a few large tensors, split by rows, for tests of transfers that take a while."""

import contextlib
import sqlite3

import numpy as np

from tests.cluster.model_job import Ranks, await_protected

MIB = 1 << 20
TENSORS = 4
_COLUMNS = 1024
_SPEC = {"rules": [{"match": "w", "split": [{"axis": "tp", "dim": 0}]}]}


def _shards(job, size_bytes):
    """Every element differs from all others."""
    count = size_bytes // 4 // TENSORS
    tp = job.mesh["tp"]
    first, end = (count // tp * (job.rank % tp + i) for i in (0, 1))
    return {
        f"w{i}": np.arange(i * count + first, i * count + end, dtype=np.int32).reshape(-1, _COLUMNS)
        for i in range(TENSORS)
    }


def devices(*nodes):
    return ",".join(f"n{node}:0" for node in nodes)


def save(cluster, mesh, nodes, size_bytes, copies=2):
    """Creates the job "job" with a protected snapshot and no workers."""
    shape = [size_bytes // 4 // TENSORS // _COLUMNS, _COLUMNS]
    tensors = [{"name": f"w{i}", "dtype": "I32", "shape": shape} for i in range(TENSORS)]
    spec = {**_SPEC, "tensors": tensors}
    cluster.create_job("job", mesh, devices(*nodes), spec, f"--copies={copies}")
    with Ranks(cluster) as ranks:
        for job in ranks:
            job.save(1, _shards(job, size_bytes))
        ranks[0].wait(1)
    await_protected(cluster, 1)


def bystander(cluster, nodes):
    """One of these nodes that does not coordinate the job, so that a rescale can outlive it."""
    with contextlib.closing(sqlite3.connect(cluster.dir / "catalog.db", 30)) as database:
        query = "SELECT value FROM entries WHERE CAST(key AS TEXT) LIKE '%/coordinator'"
        ((coordinator,),) = database.execute(query)
    return next(f"n{node}" for node in nodes if f"n{node}" != coordinator.decode())


def rescale(cluster, mesh, nodes, *flags):
    """Asks a new node, since the tests break old ones."""
    arguments = ("--mesh", mesh, "--devices", devices(*nodes), *flags)
    return cluster.ctl("rescale", "job", *arguments, node=f"n{nodes[0]}")


def check(cluster, size_bytes):
    with Ranks(cluster) as ranks:
        for job in ranks:
            step, state = job.load()
            expected = _shards(job, size_bytes)
            assert (step, state.keys()) == (1, expected.keys())
            for name, array in expected.items():
                assert np.array_equal(state[name], array), name
