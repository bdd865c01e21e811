"""The Python package saves and loads arrays exactly, through real daemons."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ptc
from ptc import _connection, _mappings
from tests.cluster.harness import Cluster, wait_until

DTYPES = ["?", "u1", "i1", "u2", "i2", "f2", "u4", "i4", "f4", "u8", "i8", "f8", "c8"]
MATRIX = np.arange(48, dtype=np.float32).reshape(6, 8)


def commit(job, step, state):
    job.save(step, state)
    job.wait(step)


def test_a_new_job_has_no_snapshot(lone_rank):
    into = {"w": np.ones(3)}
    assert lone_rank.load() == (None, {})
    assert lone_rank.load(into=into) == (None, {})
    assert_array_equal(into["w"], 1)


def test_every_dtype_comes_back_bit_for_bit(lone_rank):
    noise = np.random.default_rng(0).integers(0, 256, 120, np.uint8)
    state = {code: noise % 2 == 0 if code == "?" else noise.view(code) for code in DTYPES}
    commit(lone_rank, 3, state)
    step, loaded = lone_rank.load()
    assert step == 3
    assert {name: (a.dtype, a.tobytes()) for name, a in loaded.items()} == {
        name: (a.dtype, a.tobytes()) for name, a in state.items()
    }


def test_arrays_of_any_layout_are_saved_by_value(lone_rank):
    state = {
        "transposed": MATRIX.T,
        "reversed": MATRIX[::-1, ::3],
        "broadcast": np.broadcast_to(MATRIX[0], (3, 8)),
        "big_endian": MATRIX.astype(">f4"),
        "zero_d": np.array(2.5),
        "scalar": np.int16(7),
        "number": 11,
        "empty": np.zeros((0, 4), np.float32),
    }
    commit(lone_rank, 1, state)
    _, loaded = lone_rank.load()
    assert loaded.keys() == state.keys()
    for name, value in state.items():
        assert loaded[name].shape == np.shape(value)
        assert_array_equal(loaded[name], value)


def test_a_state_without_bytes_commits(lone_rank):
    commit(lone_rank, 1, {"empty": np.zeros(0)})
    step, loaded = lone_rank.load()
    assert (step, loaded["empty"].shape) == (1, (0,))


def test_load_fills_arrays_of_any_layout_in_place(lone_rank):
    commit(lone_rank, 1, {"a": MATRIX, "b": MATRIX, "c": MATRIX, "d": np.array(4)})
    wide = np.full((6, 16), -1, np.float32)
    into = {
        "a": np.zeros((8, 6), np.float32).T,
        "b": wide[:, ::2],
        "c": np.zeros((6, 8), ">f4"),
        "d": np.array(0),
    }
    step, state = lone_rank.load(into=into)
    assert step == 1 and state is into
    for name in "abc":
        assert_array_equal(into[name], MATRIX)
    assert into["d"] == 4
    assert_array_equal(wide[:, 1::2], -1)


@pytest.mark.parametrize("columns", [2, 600], ids=["short runs", "long runs"])
def test_shards_load_into_other_boxes(jobs, columns):
    whole = np.arange(3 * 4 * 2 * columns, dtype=np.int32).reshape(3, 4, 2 * columns)
    name = jobs.create("tp=2", "n0:0-1")
    ranks = [jobs.attach(name, rank) for rank in range(2)]
    for job, half in zip(ranks, np.split(whole, 2, axis=2), strict=True):
        job.save(1, {"w": ptc.Shard(half, whole.shape, (0, 0, job.rank * columns))})
    ranks[0].wait(1)
    middle = np.zeros_like(whole[1:, 1:3, 1:-1])
    ranks[0].load(into={"w": ptc.Shard(middle, whole.shape, (1, 1, 1))})
    assert_array_equal(middle, whole[1:, 1:3, 1:-1])
    assert_array_equal(jobs.attach(name).load()[1]["w"], whole)


def test_a_shard_of_several_boxes_has_its_padding_zeroed(lone_rank):
    commit(lone_rank, 1, {"w": MATRIX})
    local = np.full((4, 8), -1, np.float32)
    boxes = [((4, 0), (2, 8), (0, 0)), ((0, 0), (1, 8), (2, 0))]
    lone_rank.load(into={"w": ptc.Shard(local, MATRIX.shape, boxes=boxes)})
    assert_array_equal(local, [MATRIX[4], MATRIX[5], MATRIX[0], np.zeros(8)])


def test_a_list_of_shards_is_one_tensor(lone_rank):
    whole = np.arange(20).reshape(4, 5)
    boxes = [(0, 0, 4, 2), (1, 2, 4, 5), (0, 2, 1, 5)]
    shards = [ptc.Shard(whole[a:c, b:d], (4, 5), (a, b)) for a, b, c, d in boxes]
    commit(lone_rank, 1, {"w": shards, "after": np.array(7)})
    row, column, after = np.zeros((1, 5), int), np.zeros((4, 1), int), np.array(0)
    wanted = (ptc.Shard(row, (4, 5), (2, 0)), ptc.Shard(column, (4, 5), (0, 3)))
    lone_rank.load(into={"w": wanted, "after": after})
    assert (row.tolist(), column.tolist(), after) == (
        whole[2:3].tolist(),
        whole[:, 3:4].tolist(),
        7,
    )

    with pytest.raises(ptc.Error, match=r"'w'.*something else"):
        lone_rank.save(2, {"w": [*shards, whole]})
    with pytest.raises(ptc.Error, match="two arrays stand for 'w'"):
        lone_rank.save(2, {"w": [*shards, ptc.Shard(whole, (5, 5))]})


def test_bf16_is_unsigned_to_numpy(lone_rank):
    bits = np.array([0x3F80, 0xC000], np.uint16)
    commit(lone_rank, 1, {"w": ptc.Shard(bits, [2], dtype="BF16")})
    assert_array_equal(lone_rank.load()[1]["w"], bits, strict=True)
    with pytest.raises(ptc.Error, match="BF16"):
        lone_rank.load(into={"w": np.zeros(2, np.float16)})


def test_a_new_rank_keeps_its_own_per_rank_value(jobs):
    name = jobs.create("dp=2", "n0:0-1")
    for rank in range(2):
        with jobs.attach(name, rank) as job:
            job.save(1, {"seed": ptc.PerRank(np.array([10 + rank]))})
    jobs.attach(name).wait(1)
    jobs.cluster.ctl("rescale", name, "--devices", "n0:0-2")
    seeds = [np.array([-1]) for _ in range(3)]
    for rank, seed in enumerate(seeds):
        jobs.attach(name, rank).load(into={"seed": ptc.PerRank(seed)})
    assert_array_equal(seeds, [[10], [11], [-1]])


def test_a_job_knows_its_place_from_the_environment(jobs, monkeypatch):
    name = jobs.create("tp=2,dp=2", "n0:0-3")
    monkeypatch.setenv("PTC_JOB", name)
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("PTC_ENDPOINT", jobs.cluster.endpoint())
    with ptc.attach() as job:
        assert list(job.mesh.items()) == [("pp", 1), ("dp", 2), ("ep", 1), ("cp", 1), ("tp", 2)]
        assert (job.name, job.rank, job.data_rank, job.data_size) == (name, 3, 1, 2)
        assert job.generation == jobs.cluster.ctl("job", "show", name)["generation"]


def test_data_dir_holds_this_ranks_share():
    with Cluster(mount=True) as cluster:
        (cluster.data / "a.txt").write_text("a\nb\nc\nd\n")
        cluster.create_job("j", "dp=2", "n0:0-1")
        flags = ["--global-batch=2", "--no-shuffle"]
        cluster.ctl("dataset", "add", "j", "text", cluster.data / "a.txt", *flags)
        with ptc.attach("j", rank=1, endpoint=cluster.endpoint()) as job:
            assert (job.data_dir("text") / "step-00000000.txt").read_text() == "b\nd\n"
            with pytest.raises(ptc.Error, match="cannot open dataset 'other'"):
                job.data_dir("other")


def test_steady_saves_repeat_neither_the_array_list_nor_the_mapping(lone_rank, monkeypatch):
    requests, maps = [], []
    call, map_file = _connection.Connection.call, _mappings._MappedFile
    monkeypatch.setattr(
        _connection.Connection, "call", lambda *a: requests.append(a[1]) or call(*a)
    )
    monkeypatch.setattr(_mappings, "_MappedFile", lambda *a: maps.append(a) or map_file(*a))
    for step in range(1, 21):
        commit(lone_rank, step, {"w": MATRIX + step})
    assert len(maps) <= 4
    commit(lone_rank, 21, {"w": MATRIX, "new": MATRIX * 2})
    listed = [request.reserve.step for request in requests if request.reserve.arrays]
    assert listed == [1, 21]
    assert_array_equal(lone_rank.load()[1]["new"], MATRIX * 2)


def test_mappings_are_bounded_and_end_with_the_attachment(jobs):
    count = _mappings._CAPACITY + 4
    name = jobs.create(f"dp={count}", f"n0:0-{count - 1}")
    for rank in range(count):
        with jobs.attach(name, rank) as job:
            job.save(1, {"w": ptc.Shard(np.array([rank]), [count], [rank])})
    with jobs.attach(name) as reader:
        reader.wait(1)
        assert_array_equal(reader.load()[1]["w"], range(count))
        assert len(jobs.mapped_blocks()) == _mappings._CAPACITY
        assert jobs.loans() == []
    assert jobs.mapped_blocks() == []


def test_a_restart_fences_the_old_worker(jobs, lone_rank):
    commit(lone_rank, 1, {"w": MATRIX})
    restarted = jobs.attach(lone_rank.name, 0)
    with pytest.raises(ptc.Fenced):
        commit(lone_rank, 2, {"w": MATRIX + 1})
    assert restarted.load()[0] == 1


def test_a_state_that_does_not_fit_raises_full(lone_rank):
    commit(lone_rank, 1, {"w": MATRIX})
    with pytest.raises(ptc.Full):
        lone_rank.save(2, {"w": np.broadcast_to(np.uint8(0), 1 << 30)}, timeout=2)
    commit(lone_rank, 2, {"w": MATRIX + 1})
    assert_array_equal(lone_rank.load()[1]["w"], MATRIX + 1)


def test_the_daemons_warnings_are_shown(jobs):
    name = jobs.create("dp=2", "n0:0-1")
    ranks = [jobs.attach(name, rank) for rank in range(2)]
    for job in ranks:
        job.save(1, {"unequal": np.array([job.rank])})
    wait_until(lambda: jobs.cluster.ctl("job", "show", name)["warnings"], "a warning")
    with pytest.warns(RuntimeWarning, match="unequal") as caught:
        ranks[0].save(2, {"unequal": np.array([0])})
    assert caught[0].filename == __file__


def test_wait_times_out_while_a_rank_has_not_saved(jobs):
    job = jobs.attach(jobs.create("dp=2", "n0:0-1"), 0)
    job.save(1, {"w": MATRIX})
    with pytest.raises(ptc.Error, match="step 1") as caught:
        job.wait(1, timeout=0.6)
    assert isinstance(caught.value, TimeoutError)


def test_a_frozen_daemon_times_out_and_the_attachment_survives(jobs, lone_rank, monkeypatch):
    commit(lone_rank, 1, {"w": MATRIX})
    daemon = jobs.cluster.daemons["n0"]
    with monkeypatch.context() as patch:
        patch.setattr(_connection, "_GRACE_SECONDS", 0)
        daemon.send_signal(signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, daemon.pid, os.WSTOPPED)
            with pytest.raises(TimeoutError, match="did not answer"):
                lone_rank.load(timeout=0.2)
        finally:
            daemon.send_signal(signal.SIGCONT)
    commit(lone_rank, 2, {"w": MATRIX + 1})
    assert_array_equal(lone_rank.load()[1]["w"], MATRIX + 1)
    wait_until(lambda: not jobs.loans(), "the late reply's loans to be returned")


def test_a_dead_daemon_is_an_error_that_names_it_until_it_returns():
    with Cluster() as cluster:
        cluster.create_job("j", "dp=1", "n0:0")
        with ptc.attach("j", rank=0, endpoint=cluster.endpoint()) as job:
            cluster.stop("n0", signal.SIGKILL)
            for _ in range(2):
                with pytest.raises(ptc.Error, match=f"{cluster.endpoint()} was lost"):
                    job.save(1, {"w": MATRIX}, timeout=0.5)
            cluster.start("n0")
            job.save(1, {"w": MATRIX})
            job.wait(1)


def test_the_package_imports_neither_torch_nor_grpc():
    code = "import sys, ptc; print(sorted({'torch', 'grpc'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
