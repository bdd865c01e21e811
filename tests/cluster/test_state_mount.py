"""JOB/state in the mount."""

import errno
import mmap
import os
import random

import numpy as np
import pytest
from safetensors.numpy import load, load_file, save_file

import ptc
from tests.cluster.harness import Cluster, wait_until
from tests.cluster.model_job import SPEC, Ranks, assert_same, saved_job, shards, whole

pytestmark = pytest.mark.skipif(
    not os.access("/dev/fuse", os.R_OK | os.W_OK) and "CI" not in os.environ,
    reason="cannot open /dev/fuse",
)


@pytest.fixture
def cluster():
    with Cluster(nodes=2, mount=True) as cluster:
        yield cluster


def state(cluster, node="n0"):
    return cluster.mount(node) / "job" / "state"


def test_every_node_shows_whole_tensors_and_each_ranks_shards(cluster):
    cluster.create_job("job", "pp=2,tp=2", "n0:0-1,n1:0-1", SPEC)
    assert os.listdir(state(cluster)) == []
    with Ranks(cluster) as ranks:
        for step in (1, 120):
            ranks.save(step)
            for node in cluster.daemons:
                latest = state(cluster, node) / "latest"
                assert os.readlink(latest) == f"gen-1/step-{step}"
                assert_same(load_file(latest / "full.safetensors"), whole(step))
                for job in ranks:
                    assert_same(
                        load_file(latest / f"rank-{job.rank}.safetensors"), shards(job, step)
                    )
    assert sorted(os.listdir(state(cluster))) == ["gen-1", "latest"]
    assert sorted(os.listdir(latest)) == ["full.safetensors"] + [
        f"rank-{rank}.safetensors" for rank in range(4)
    ]
    for name in ("rank-4.safetensors", "rank-01.safetensors", "../step-2"):
        assert not (latest / name).exists()


def test_after_a_rescale_the_start_snapshot_shows_in_the_new_layout_too(cluster):
    saved_job(cluster, "dp=1", "n0:0")
    cluster.ctl("rescale", "job", "--mesh", "tp=3", "--devices", "n1:0-2")
    assert os.readlink(state(cluster) / "latest") == "gen-2/step-1"
    assert_same(load_file(state(cluster) / "gen-1" / "step-1" / "rank-0.safetensors"), whole(1))
    with Ranks(cluster) as ranks:
        file = state(cluster) / "latest" / "rank-2.safetensors"
        assert_same(load_file(file), shards(ranks[2], 1))
        for job in ranks:  # The same step, saved anew with other bytes.
            job.save(1, shards(job, 5))
        ranks[0].wait(1)
        assert_same(load_file(file), shards(ranks[2], 5))


def test_any_range_of_padded_transposed_fused_and_flat_shards_reads_right(cluster):
    tp = {"axis": "tp", "dim": 0}
    shapes = {
        "embed": (1001, 33),
        "qkv": (96, 5, 7),
        "t": (301, 203),
        "m.a": (77, 3),
        "m.b": (130,),
    }
    dtypes = {"embed": "U8", "qkv": "I64", "t": "I16", "m.a": "I32", "m.b": "I32"}
    spec = {
        "rules": [
            {"match": "embed", "split": [tp | {"pad": 64}]},
            {"match": "qkv", "split": [tp | {"sections": 3}]},
            {"match": "^t$", "transpose": True, "split": [tp]},
        ],
        "flat": [{"name": "adam", "match": r"^m\.", "style": "megatron", "axis": "tp"}],
        "tensors": [{"name": n, "dtype": dtypes[n], "shape": s} for n, s in shapes.items()],
    }
    rng = np.random.default_rng(0)
    kinds = {"U8": np.uint8, "I16": np.int16, "I32": np.int32, "I64": np.int64}
    tensors = {n: rng.integers(1, 256, s).astype(kinds[dtypes[n]]) for n, s in shapes.items()}
    save_file(tensors, cluster.data / "a.safetensors")
    cluster.create_job("job", "tp=2", "n0:0,n1:0", spec)
    cluster.ctl("import", "job", cluster.data)
    with Ranks(cluster) as ranks:
        expected = {f"rank-{job.rank}": job.load()[1] for job in ranks} | {"full": tensors}
    choose = random.Random(0)
    for name, arrays in expected.items():
        with open(state(cluster) / "latest" / f"{name}.safetensors", "rb") as file:
            content = file.read()
            assert_same(load(content), arrays)
            for _ in range(150):
                at, size = choose.randrange(len(content)), choose.choice([1, 3, 8, 999, 30001])
                assert os.pread(file.fileno(), size, at) == content[at : at + size]


def test_shards_that_ranks_stated_show_as_they_were_cut(cluster):
    cluster.create_job("job", "dp=2", "n0:0,n1:0")
    table = np.arange(24).reshape(4, 6)
    halves = np.split(table, 2, axis=1)
    with Ranks(cluster) as ranks:
        for job, half in zip(ranks, halves, strict=True):
            shard = ptc.Shard(half, table.shape, (0, 3 * job.rank))
            job.save(1, {"w": shard, "rng": ptc.PerRank(np.array([job.rank]))})
        ranks[0].wait(1)
    latest = state(cluster) / "latest"
    assert_same(load_file(latest / "full.safetensors"), {"w": table})
    assert_same(load_file(latest / "rank-1.safetensors"), {"w": halves[1], "rng": np.array([1])})


def test_a_mapping_pins_its_snapshot_within_the_cap(cluster):
    cluster.create_job("job", "tp=2", "n0:0,n1:0", SPEC)
    latest = state(cluster) / "latest" / "full.safetensors"
    steps = state(cluster) / "gen-1"
    with Ranks(cluster) as ranks:
        mappings = {}
        for step in (1, 2):
            ranks.save(step)
            with open(latest, "rb") as file:
                mappings[step] = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        for step in range(3, 9):
            ranks.save(step)
        with pytest.raises(OSError) as refusal:
            latest.read_bytes()
        assert refusal.value.errno == errno.EBUSY
        assert_same(load_file(steps / "step-1" / "rank-1.safetensors"), shards(ranks[1], 1))
    cluster.ctl("rescale", "job", "--mesh", "dp=1", "--devices", "n0:0")
    for step, mapping in mappings.items():
        assert_same(load(mapping[:]), whole(step))
        mapping.close()
    wait_until(lambda: os.listdir(steps) == ["step-8"], "the pins to end")
    assert_same(load_file(latest), whole(8))


def test_replicas_that_differ_are_an_error_and_a_deleted_job_is_gone(cluster):
    cluster.create_job("job", "dp=2", "n0:0,n1:0")
    with Ranks(cluster) as ranks:
        for job in ranks:
            job.save(1, {"w": np.full(2, job.rank)})
        ranks[0].wait(1)
    with pytest.raises(OSError, match="Input/output error"):
        (state(cluster) / "latest" / "full.safetensors").read_bytes()
    assert "different bytes for 'w'" in cluster.log("n0")
    cluster.ctl("job", "delete", "job")
    saved_job(cluster, "dp=1", "n1:0")
    assert_same(load_file(state(cluster) / "latest" / "full.safetensors"), whole(1))
