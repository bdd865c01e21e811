"""A worker that has lost its connection, or its daemon, still gets to stop and save."""

import contextlib
import shutil
import signal
import socket
import time

import pytest

from tests.cluster.fault_points import Hold, hits
from tests.cluster.harness import Cluster, wait_until
from tests.cluster.model_job import SPEC, Ranks, in_background, saved_job, shards


@pytest.fixture
def cluster():
    with Cluster(nodes=2, fault_points=True) as cluster:
        yield cluster


def restart(cluster, how=signal.SIGTERM):
    cluster.stop("n0", how)
    cluster.start("n0")


def rescale(cluster, *flags):
    return cluster.ctl("rescale", "job", "--devices=n1:0-1", *flags, node="n1")


def stop_and_save(cluster, ranks, result, first_step):
    step = ranks.step_until_stopped(first_step)
    ranks.save(step)
    assert all(job.leave() for job in ranks)
    assert (result.result()["step"], result.result()["notes"]) == (step, [])
    with Ranks(cluster) as successors:
        successors.check(step)


def test_the_end_of_an_old_connection_does_not_detach_the_rank(cluster):
    cluster.create_job("job", "dp=1", "n0:0", SPEC)
    with Ranks(cluster) as ranks:
        (job,) = ranks
        ranks.save(1)
        with Hold(cluster, "save.seal", "n0") as hold:
            saving = in_background(job.save, 2, shards(job, 2))
            hold.wait()
            # As the C++ client does when a call times out. The daemon is still in that call.
            job._connection._socket.shutdown(socket.SHUT_RDWR)
            wait_until(lambda: hits(cluster, "save.seal") == 3, "the save to be repeated")
        saving.result()
        job.wait(2)
        stop_and_save(cluster, ranks, in_background(rescale, cluster), 3)


@pytest.mark.parametrize(
    ("has", "how"),
    [
        ("saved", signal.SIGKILL),
        pytest.param("loaded", signal.SIGTERM, marks=pytest.mark.stress),
        pytest.param("only stepped", signal.SIGTERM, marks=pytest.mark.stress),
    ],
)
def test_a_rescale_waits_for_workers_that_outlived_their_daemon(cluster, has, how):
    if has == "loaded":
        saved_job(cluster, "tp=2", "n0:0-1")
    else:
        cluster.create_job("job", "tp=2", "n0:0-1", SPEC)
    with Ranks(cluster) as ranks:
        if has == "saved":
            ranks.save(1)
        elif has == "loaded":
            ranks.check(1)
        assert not any(job.should_stop(2) for job in ranks)
        restart(cluster, how)
        result = in_background(rescale, cluster)
        # A long step: longer than the daemon gives a launcher to return.
        with pytest.raises(TimeoutError):
            result.result(timeout=2)
        stop_and_save(cluster, ranks, result, 3)


@contextlib.contextmanager
def ranks_coordinated_by_n1(cluster):
    cluster.create_job("job", "tp=2", "n1:0,n0:0", SPEC)
    with Ranks(cluster) as ranks:
        ranks[0].save(1, shards(ranks[0], 1))
        wait_until(lambda: hits(cluster, "save.report"), "n1 to be the coordinator")
        ranks[1].save(1, shards(ranks[1], 1))
        ranks[1].wait(1)
        yield ranks


def test_a_daemon_may_restart_while_a_rescale_waits_for_the_stop(cluster):
    with ranks_coordinated_by_n1(cluster) as ranks:
        result = in_background(rescale, cluster)
        wait_until(lambda: hits(cluster, "rescale.stop"), "the agreement")
        restart(cluster)
        stop_and_save(cluster, ranks, result, 2)


@pytest.mark.stress
def test_a_daemon_may_restart_at_the_end_of_a_long_preparation(cluster):
    with ranks_coordinated_by_n1(cluster) as ranks:
        with Hold(cluster, "rescale.prepare", "n1") as hold:
            result = in_background(rescale, cluster)
            hold.wait()
            time.sleep(6)  # Longer than a daemon has to return.
            cluster.stop("n0")
        time.sleep(3)  # The rescale gives up its preparation after 2 s, and finds n0 dead.
        cluster.start("n0")
        # One thread calls for both ranks, and n1 holds its own until n0 has heard from the other.
        ranks.reverse()
        stop_and_save(cluster, ranks, result, 2)


@pytest.mark.stress
def test_a_worker_that_has_loaded_only_fetched_bytes_is_waited_for(cluster):
    cluster.create_job("job", "dp=2", "n0:0,n1:0", SPEC, "--copies=1")
    with Ranks(cluster) as ranks:
        ranks.save(1)
    cluster.stop("n0")
    shutil.rmtree(cluster.shm / "n0")
    cluster.start("n0")
    with Ranks(cluster) as ranks:
        ranks.check(1)
        restart(cluster)
        result = in_background(rescale, cluster)
        with pytest.raises(TimeoutError):
            result.result(timeout=2)
        assert not hits(cluster, "rescale.agree"), "n0's rank may have passed any step"
        stop_and_save(cluster, ranks, result, 2)


def test_a_rescale_tells_of_steps_that_exited_workers_did_not_save(cluster):
    cluster.create_job("job", "tp=2", "n0:0-1", SPEC)
    with Ranks(cluster) as ranks:
        ranks.save(1)
        assert not any(job.should_stop(9) for job in ranks)
    assert rescale(cluster)["notes"] == [
        "the workers exited after step 9, so the job goes on from its snapshot of step 1"
    ]


@pytest.mark.filterwarnings("ignore:the save of step 1 may not commit")
def test_a_rescale_stops_waiting_once_an_earlier_worker_is_gone(cluster):
    cluster.create_job("job", "tp=2", "n0:0-1", SPEC)
    with Ranks(cluster) as ranks:
        ranks.save(1)
        restart(cluster)
        result = in_background(rescale, cluster, "--deadline=1h")
    (note,) = result.result(timeout=60)["notes"]
    assert note.startswith("no worker has called since its ptcd restarted")
    assert result.result()["step"] == 1


@pytest.mark.filterwarnings("ignore:the save of step 1 may not commit")
def test_the_wait_for_an_earlier_worker_ends_at_the_deadline(cluster):
    cluster.create_job("job", "tp=2", "n0:0-1", SPEC)
    with Ranks(cluster) as ranks:
        ranks.save(1)
        restart(cluster)
        (note,) = rescale(cluster, "--deadline=1500ms")["notes"]
        assert "did not stop and save by the deadline" in note
        assert "its workers have not called since" in note
