"""Many readers of one snapshot."""

import contextlib
import os
import signal
import sqlite3

import pytest
from safetensors.numpy import load

from tests.cluster.harness import Cluster, wait_until
from tests.cluster.model_job import SPEC, Ranks, assert_same, whole

pytestmark = pytest.mark.skipif(
    not os.access("/dev/fuse", os.R_OK | os.W_OK) and "CI" not in os.environ,
    reason="cannot open /dev/fuse",
)


def open_latest(cluster, node):
    return open(cluster.mount(node) / "job/state/latest/full.safetensors", "rb")


def steps(cluster):
    return sorted(os.listdir(cluster.mount("n0") / "job/state/gen-1"))


def catalog(cluster):
    with contextlib.closing(sqlite3.connect(cluster.dir / "catalog.db")) as database:
        return dict(database.execute("SELECT CAST(key AS TEXT), value FROM entries"))


def reading_nodes(cluster):
    return sorted(key.rsplit("/", 1)[1] for key in catalog(cluster) if "/readers/" in key)


def test_readers_share_a_pin_that_lasts_until_the_last_has_gone():
    with Cluster(nodes=4, mount=True) as cluster, contextlib.ExitStack() as stack:
        cluster.create_job("job", "tp=2", "n0:0-1", SPEC)
        ranks = stack.enter_context(Ranks(cluster))
        ranks.save(1)
        files = {"n1": stack.enter_context(open_latest(cluster, "n1"))}
        with_one_reader = catalog(cluster)["ptc/jobs/job"]
        for node in ("n2", "n3"):
            files[node] = stack.enter_context(open_latest(cluster, node))
        assert catalog(cluster)["ptc/jobs/job"] == with_one_reader

        # The node that the pin names is done, and the one that it passes to dies.
        files["n1"].close()
        wait_until(lambda: reading_nodes(cluster) == ["n2", "n3"], "n1 to be done")
        cluster.stop("n2", signal.SIGKILL)
        with contextlib.suppress(OSError):
            files["n2"].close()
        wait_until(lambda: reading_nodes(cluster) == ["n3"], "n2 to be missed")
        wait_until(lambda: b"n3" in catalog(cluster)["ptc/jobs/job"], "the pin to pass to n3")

        for step in (2, 3, 4):
            ranks.save(step)
        assert steps(cluster) == ["step-1", "step-4"]
        assert_same(load(files["n3"].read()), whole(1))
        files["n3"].close()
        wait_until(lambda: steps(cluster) == ["step-4"], "the pin to end")
        assert reading_nodes(cluster) == []
