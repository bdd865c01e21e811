"""Saves do not fill etcd."""

import json
import subprocess

import numpy as np
import pytest

import ptc
from tests.cluster.etcd_manual import run_documented
from tests.cluster.harness import Cluster, wait_until
from tests.cluster.model_job import SPEC, Ranks, shards, show

pytestmark = [pytest.mark.stress, pytest.mark.usefixtures("etcd_release")]

DEFAULT_QUOTA_BYTES = 2 << 30
SAVES_A_MONTH = 31 * 24 * 60


def database_bytes(cluster: Cluster, field: str = "dbSizeInUse") -> int:
    [member] = json.loads(cluster.etcd.ctl("endpoint", "status", "--write-out=json"))
    return member["Status"][field]


def is_safe(cluster: Cluster, step: int) -> bool:
    job = show(cluster)
    return job["protected_step"] == job["durable_step"] == step


@pytest.mark.parametrize("nodes", [2, 8])
def test_a_month_of_saves_fits_the_default_quota_uncompacted(nodes: int) -> None:
    """With -s, it prints the figures of docs/etcd.md."""
    # A record lists the last 64 steps, so it has its full size only after those.
    first, measured, last = 100_000, 100_064, 100_128
    with Cluster(nodes, "etcd") as cluster:
        devices = ",".join(f"n{node}:0" for node in range(nodes))
        flags = ("--copies=2", f"--durable={cluster.data / 'durable'}")
        cluster.create_job("job", f"tp={nodes}", devices, SPEC, *flags)
        with Ranks(cluster) as ranks:
            for step in range(first, last):
                if step == measured:
                    before = database_bytes(cluster)
                ranks.save(step)
                wait_until(lambda step=step: is_safe(cluster, step), "copies and the folder", 60)
        save_bytes = (database_bytes(cluster) - before) // (last - measured)
    print(f"{nodes} nodes: {save_bytes} bytes a save")
    assert 0 < save_bytes * SAVES_A_MONTH < DEFAULT_QUOTA_BYTES


def test_saves_that_write_more_than_the_quota_go_on_committing() -> None:
    quota_bytes, name_bytes, names = 400 << 20, 1000, 1000
    with Cluster(1, "etcd", etcd_flags=[f"--quota-backend-bytes={quota_bytes}"]) as cluster:
        cluster.create_job("job", "dp=1", "n0:0")
        state = {f"{index:0{name_bytes}}": np.zeros(1) for index in range(names)}
        with ptc.attach("job", rank=0, endpoint=cluster.endpoint()) as job:
            for step in range(1, quota_bytes // (name_bytes * names) + 20):
                # Another shape, so the manifest is stored again with all its names.
                job.save(step, state | {"growing": np.zeros(step)})
                job.wait(step, timeout=60)
        assert 256 << 20 < database_bytes(cluster, "dbSize") < quota_bytes


def test_the_documented_commands_make_room_in_a_full_etcd() -> None:
    with Cluster(1, "etcd", etcd_flags=[f"--quota-backend-bytes={2 << 20}"]) as cluster:
        cluster.create_job("job", "dp=1", "n0:0", SPEC)
        with Ranks(cluster) as [job]:
            with pytest.raises(subprocess.CalledProcessError):
                for _ in range(100):
                    cluster.etcd.ctl("put", "/other/key", "x" * 100_000)
            job.save(1, shards(job, 1))
            with pytest.raises(TimeoutError):
                job.wait(1, timeout=1)
            endpoint = f"127.0.0.1:{cluster.etcd.port}"
            run_documented("Make room", cluster.dir, ETCDCTL_ENDPOINTS=endpoint)
            job.wait(1, timeout=60)
