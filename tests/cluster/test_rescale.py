"""Rescales and the Scheduler API, on real daemons."""

import itertools
import random
import signal
import time

import grpc
import numpy as np
import pytest

import ptc
from ptc.v1 import scheduler_pb2 as pb
from tests.cluster.harness import Cluster, CtlError, wait_until
from tests.cluster.model_job import (
    SPEC,
    STATE_BYTES,
    Ranks,
    assert_same,
    blocks,
    in_background,
    labelled_blocks,
    saved_job,
    scheduler,
    shards,
    whole,
)


@pytest.fixture
def cluster():
    with Cluster(nodes=4) as cluster:
        yield cluster


@pytest.fixture(params=["sqlite", "etcd"])
def any_cluster(request):
    with Cluster(nodes=4, catalog=request.param) as cluster:
        yield cluster


def rescale(cluster, mesh, devices, *flags, node=None):
    return cluster.ctl("rescale", "job", "--mesh", mesh, "--devices", devices, *flags, node=node)


def start(cluster, node="n0", **request):
    """Starts a rescale, and returns a handle once the ranks have a step to stop at."""
    stub = scheduler(cluster, node)
    handle = pb.OperationRequest(id=stub.Rescale(pb.RescaleRequest(job="job", **request)).id)
    wait_until(lambda: stub.GetOperation(handle).state >= pb.Operation.STOPPING, "the agreement")
    return handle


def finish(cluster, handle, node="n0"):
    return list(scheduler(cluster, node).WatchOperation(handle, timeout=60))[-1]


def code_of(call, request):
    with pytest.raises(grpc.RpcError) as error:
        call(request)
    return error.value.code()


def test_random_rescales_move_what_was_planned_and_loads_fetch_nothing_more(any_cluster):
    cluster, rng = any_cluster, random.Random(7)
    mesh, devices = "dp=2", "n0:0,n1:0"
    saved_job(cluster, mesh, devices, step=0)
    for step in range(12):
        tp, pp, dp = rng.choice([1, 2, 4]), rng.choice([1, 2, 3]), rng.choice([1, 2])
        nodes = rng.sample(range(4), rng.choice([n for n in range(1, 5) if tp * pp * dp % n == 0]))
        before = ["--from-mesh", mesh, "--from-devices", devices]
        mesh = f"tp={tp},pp={pp},dp={dp}"
        wanted = ",".join(f"n{n}:0-{tp * pp * dp // len(nodes) - 1}" for n in nodes)
        spec = cluster.dir / "job.spec.json"
        offline = cluster.ctl("plan", "--spec", spec, *before, "--mesh", mesh, "--devices", wanted)

        result = rescale(cluster, mesh, wanted, node=f"n{rng.randrange(4)}")
        assert result["exact"] and result["step"] == step
        assert result["moved_bytes"] == result["network_bytes"] == offline["network_bytes"]
        held = {f"n{n}": set(labelled_blocks(cluster, f"n{n}")) for n in nodes}
        with Ranks(cluster) as ranks:
            ranks.check(step)
            # A fetch would add a block. Those of the step before may be freed meanwhile.
            for node, had in held.items():
                assert had and had.issuperset(labelled_blocks(cluster, node))
            ranks.save(step + 1)
        devices = ",".join(f"{rank['node']}:{rank['device']}" for rank in result["ranks"])
        for node in set(range(4)) - set(nodes):
            wait_until(lambda node=node: not blocks(cluster, f"n{node}"), "old nodes to be freed")


def test_a_fan_out_is_relayed(cluster):
    cluster.create_job("job", "dp=1", "n0:0")
    state = {"x": np.random.default_rng(0).integers(0, 255, 30_000_001, np.uint8)}
    with Ranks(cluster) as ranks:
        ranks[0].save(1, state)
    result = rescale(cluster, "dp=4", "n0:0,n1:0,n2:0,n3:0")
    assert result["moved_bytes"] == 3 * state["x"].size
    assert max(node["send_bytes"] for node in result["nodes"]) < 1.1 * state["x"].size
    with Ranks(cluster) as ranks:
        for job in ranks:
            assert_same(job.load()[1], state)


def test_an_inexact_plan_leaves_the_new_nodes_a_whole_copy(cluster):
    cluster.create_job("job", "dp=2", "n0:0,n1:0")
    with Ranks(cluster) as ranks:
        for job in ranks:
            job.save(1, {name: ptc.Shard(array, array.shape) for name, array in whole(1).items()})
    result = rescale(cluster, "tp=2", "n2:0,n3:0")
    assert (result["exact"], result["network_bytes"]) == (False, None)
    assert result["moved_bytes"] == STATE_BYTES
    for node in ("n0", "n1"):
        cluster.stop(node)
    with Ranks(cluster) as ranks:
        for job in ranks:
            into = {name: ptc.Shard(np.empty_like(a), a.shape) for name, a in whole(1).items()}
            job.load(into=into)
            assert_same({name: shard.array for name, shard in into.items()}, whole(1))


def test_ranks_that_run_freely_all_stop_at_one_step(any_cluster):
    cluster = any_cluster
    cluster.create_job("job", "dp=2,tp=2", "n0:0-1,n1:0-1", SPEC)

    def train(job):
        for step in itertools.count(1):
            time.sleep(0.001 * (1 + job.rank / 4))
            if job.should_stop(step):
                job.save(step, shards(job, step))
                return step, job.leave()

    with Ranks(cluster) as ranks:
        trainers = [in_background(train, job) for job in ranks]
        result = rescale(cluster, "pp=2,tp=2", "n1:0-1,n2:0-1", node="n3")
        assert [trainer.result(timeout=30) for trainer in trainers] == [(result["step"], True)] * 4
    assert result["notes"] == []
    with Ranks(cluster) as ranks:
        assert ranks[0].generation == result["generation"]
        ranks.check(result["step"])


def test_a_step_saved_before_should_stop_serves_the_rescale(cluster):
    cluster.create_job("job", "tp=2", "n0:0,n1:0", SPEC)
    with Ranks(cluster) as ranks:
        assert not any(job.should_stop(4) for job in ranks)
        handle = start(cluster, devices="n2:0-1")
        ranks.save(5)
        assert ranks[0].should_stop(5)
        assert finish(cluster, handle).step == 5
        assert ranks[1].should_stop(5)
        for job in ranks:
            job.save(5, shards(job, 5))
            assert job.leave()
            with pytest.raises(ptc.Fenced):
                job.save(6, shards(job, 6))


def test_after_a_cancel_every_rank_still_stops_once_and_then_trains_on(cluster):
    cluster.create_job("job", "tp=2", "n0:0,n1:0", SPEC)
    with Ranks(cluster) as ranks:
        handle = start(cluster, devices="n2:0-1")
        assert ranks[0].should_stop(1)
        with pytest.raises(ptc.Error, match="save step 1 before leaving"):
            ranks[0].leave()
        assert scheduler(cluster, "n3").CancelOperation(handle).state == pb.Operation.CANCELLED
        assert ranks[1].should_stop(1)
        ranks.save(1)
        assert [job.leave() for job in ranks] == [False, False]
        assert not any(job.should_stop(2) for job in ranks)

        handle = start(cluster, devices="n2:0-1")
        ranks.save(step := ranks.step_until_stopped(3))
        assert all(job.leave() for job in ranks)
    assert finish(cluster, handle).step == step == 3
    assert code_of(scheduler(cluster).CancelOperation, handle).name == "FAILED_PRECONDITION"


def test_requests_are_safe_to_repeat_and_rivals_are_refused(any_cluster):
    cluster = any_cluster
    cluster.create_job("job", "dp=1", "n0:0", SPEC)
    stub = scheduler(cluster, "n1")
    request = {"devices": "n2:0-1", "request_id": "grow", "expected_generation": 1}
    with Ranks(cluster) as ranks:
        handle = start(cluster, **request)
        assert stub.Rescale(pb.RescaleRequest(job="job", **request)).id == handle.id
        assert code_of(stub.Rescale, pb.RescaleRequest(job="job", devices="n3:0")).name == "ABORTED"
        with pytest.raises(CtlError, match="n2:1 is in use by job 'job'"):
            cluster.create_job("other", "dp=1", "n2:1")
        assert cluster.ctl("job", "show", "job")["state"] == "rescaling"
        ranks.save(ranks.step_until_stopped(1))
    done = finish(cluster, handle)
    assert (done.state, done.generation, done.mesh) == (pb.Operation.SUCCEEDED, 2, "dp=2")
    assert stub.Rescale(pb.RescaleRequest(job="job", **request)) == done
    stale = pb.RescaleRequest(job="job", devices="n3:0", expected_generation=1)
    assert code_of(stub.Rescale, stale).name == "ABORTED"
    assert code_of(stub.GetOperation, pb.OperationRequest(id="job/x/1")).name == "NOT_FOUND"


def test_of_jobs_that_race_for_a_device_one_gets_it(any_cluster):
    def create(index):
        request = pb.CreateJobRequest(job=f"job{index}", mesh="dp=1", devices="n0:0")
        return scheduler(any_cluster, f"n{index % 4}").CreateJob(request)

    errors = [future.exception() for future in [in_background(create, i) for i in range(8)]]
    assert errors.count(None) == 1
    assert all("is in use" in error.details() for error in errors if error)


def test_watching_a_job_follows_it_until_it_is_deleted(cluster):
    saved_job(cluster, "dp=1", "n0:0")
    states = scheduler(cluster, "n3").WatchJob(pb.JobRequest(job="job"), timeout=60)
    assert next(states).latest_step == 1
    rescale(cluster, "dp=1", "n1:0")
    assert next(state for state in states if state.generation == 2).ranks[0].node == "n1"
    cluster.ctl("job", "delete", "job")
    assert code_of(list, states).name == "NOT_FOUND"


def test_workers_that_miss_the_deadline_are_fenced_but_only_if_there_is_a_snapshot(cluster):
    cluster.create_job("job", "dp=1", "n0:0", SPEC)
    with Ranks(cluster) as ranks:
        with pytest.raises(CtlError, match="by the deadline, and the job has no snapshot"):
            rescale(cluster, "dp=1", "n1:0", "--deadline", "0.3s")
        ranks.save(4)
        result = rescale(cluster, "dp=1", "n1:0", "--deadline", "0.3s")
        assert "goes on from its snapshot of step 4" in result["notes"][0]
        with pytest.raises(ptc.Fenced):
            ranks[0].should_stop(5)
    with Ranks(cluster) as ranks:
        ranks.check(4)


def test_a_rescale_does_not_wait_for_a_rank_that_has_exited(cluster):
    cluster.create_job("job", "tp=2", "n0:0,n1:0", SPEC)
    with Ranks(cluster) as ranks:
        ranks.save(1)
        ranks[1].close()
        assert "a worker has exited" in rescale(cluster, "dp=1", "n2:0")["notes"][0]


def test_a_job_is_suspended_and_resumed(cluster):
    saved_job(cluster, "tp=2", "n0:0,n1:0")
    cluster.ctl("rescale", "job", "--devices", "none")
    assert cluster.ctl("job", "show", "job")["state"] == "suspended"
    with pytest.raises(ptc.Error, match="suspended"):
        ptc.attach("job", rank=0, endpoint=cluster.endpoint())
    cluster.create_job("other", "dp=1", "n0:0")
    assert cluster.ctl("rescale", "job", "--devices", "n2:0-3")["mesh"] == "dp=2,tp=2"
    with Ranks(cluster) as ranks:
        ranks.check(1)


def test_a_dead_node_is_made_up_for_by_a_replica_or_named(cluster):
    saved_job(cluster, "dp=2,tp=2", "n0:0,n1:0,n2:0,n3:0")
    cluster.stop("n1")
    assert rescale(cluster, "tp=2", "n0:0,n3:0", "--dry-run")["network_bytes"] == 0
    cluster.stop("n3")
    with pytest.raises(CtlError, match=r"embed.*19:37.*node 'n1': it is dead"):
        rescale(cluster, "dp=1", "n0:0")
    cluster.start("n3")
    assert "node 'n1' is dead" in rescale(cluster, "dp=1", "n0:0")["notes"][0]
    with Ranks(cluster) as ranks:
        ranks.check(1)


@pytest.mark.parametrize(
    ("memory", "message"),
    [("3MiB", "node 'small' is too small"), ("4MiB", "node 'small': the arena is full")],
)
def test_a_node_without_room_fails_the_rescale_and_training_goes_on(cluster, memory, message):
    cluster.start("small", f"--memory={memory}")
    for name, device in (("other", "small:0"), ("third", "small:2")):
        cluster.create_job(name, "dp=1", device)
        with Ranks(cluster, name) as other:
            other[0].save(1, {"x": np.zeros(5 << 18, np.uint8)})
    cluster.create_job("job", "dp=1", "n0:0", SPEC)
    with Ranks(cluster) as ranks:
        handle = start(cluster, devices="n1:0,small:1")
        ranks.save(step := ranks.step_until_stopped(1))
        assert not ranks[0].leave()
        assert message in finish(cluster, handle).error
        assert cluster.ctl("job", "show", "job")["generation"] == 1
        ranks.check(step)
        ranks.save(step + 1)
    wait_until(lambda: not blocks(cluster, "n1"), "what had arrived to be freed")


def test_an_early_worker_joins_its_own_generation_or_none(cluster, monkeypatch):
    cluster.create_job("job", "dp=1", "n0:0", SPEC)
    stub = scheduler(cluster)

    def start_early():
        handle = start(cluster, devices="n1:0")
        generation = stub.GetJob(pb.JobRequest(job="job")).next_generation
        monkeypatch.setenv("PTC_GENERATION", str(generation))
        return handle, in_background(ptc.attach, "job", rank=0, endpoint=cluster.endpoint("n1"))

    with Ranks(cluster) as ranks:
        handle, early = start_early()
        stub.CancelOperation(handle)
        with pytest.raises(ptc.Fenced, match="generation 2 of job 'job' will not begin"):
            early.result(timeout=30)
        handle, early = start_early()
        ranks.save(step := ranks.step_until_stopped(1))
        with pytest.raises(ptc.Error, match="already, with other arrays"):
            ranks[0].save(step, {"embed": whole(step)["embed"]})
        with early.result(timeout=30) as job:
            assert (job.generation, job.load()[0]) == (3, step)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_successor_aborts_the_rescale_of_a_lost_coordinator(how):
    # On etcd, since a daemon that is frozen while it writes to SQLite blocks the others.
    with Cluster(nodes=1, catalog="etcd") as cluster:
        cluster.start("n1")
        saved_job(cluster, "dp=1", "n0:0")
        cluster.ctl("rescale", "job", "--devices", "n0:0,n1:0")
        with ptc.attach("job", rank=1, endpoint=cluster.endpoint("n1")) as job:
            handle = start(cluster, "n1", devices="n1:0")
            cluster.daemons["n0"].send_signal(how)
            assert "coordinator was lost" in finish(cluster, handle, "n1").error
            assert_same(job.load()[1], whole(1))
        generation = rescale(cluster, "dp=1", "n1:0", node="n1")["generation"]

        if how == signal.SIGSTOP:
            cluster.daemons["n0"].send_signal(signal.SIGCONT)
            wait_until(lambda: not blocks(cluster, "n0"), "the woken node to catch up")
            wait_until(lambda: cluster.ctl("node", "list")["nodes"][0]["alive"], "it to rejoin")
        else:
            cluster.stop("n0", how)
        assert cluster.ctl("job", "show", "job")["generation"] == generation
        with Ranks(cluster) as ranks:
            ranks.check(1)


def test_training_goes_on_while_the_catalog_is_away_and_commits_afterwards():
    with Cluster(nodes=2, catalog="etcd") as cluster:
        cluster.create_job("job", "tp=2", "n0:0,n1:0", SPEC)
        with Ranks(cluster) as ranks:
            ranks.save(1)
            ranks.check(1)
            cluster.etcd.stop()
            for step, job in itertools.product((2, 3), ranks):
                job.save(step, shards(job, step))
                assert not job.should_stop(step)
            ranks.check(1)
            cluster.etcd.start()
            for job in ranks:
                job.wait(3, timeout=60)
            ranks.check(3)


def answers(ranks, step):
    """Asks each rank three times, as several callbacks would."""
    return {job.should_stop(step) for job in ranks for _ in range(3)}


@pytest.mark.parametrize("restart", [False, True])
def test_should_stop_gives_the_same_answer_for_the_same_step(cluster, restart):
    def restart_daemon():
        if restart:
            cluster.stop("n1", signal.SIGKILL)
            cluster.start("n1")

    cluster.create_job("job", "tp=2", "n0:0,n1:0", SPEC)
    with Ranks(cluster) as ranks:
        assert answers(ranks, 1) == {False}
        aborted = start(cluster, devices="n2:0-1")
        restart_daemon()
        assert answers(ranks, 1) == {False}
        assert answers(ranks, 2) == {True}
        restart_daemon()
        assert answers(ranks, 2) == {True}
        scheduler(cluster).CancelOperation(aborted)
        ranks.save(2)
        assert [job.leave() for job in ranks] == [False, False]
        restart_daemon()
        assert answers(ranks, 2) == {True}

        # The next rescale is for the next step, whoever still asks about this one.
        handle = start(cluster, devices="n2:0-1")
        assert answers(ranks, 2) == {True}
        assert [job.leave() for job in ranks] == [False, False]
        assert answers(ranks, 3) == {True}
        ranks.save(3)
        assert finish(cluster, handle).step == 3
        restart_daemon()
        assert answers(ranks, 3) == {True}
        assert all(job.leave() for job in ranks)
