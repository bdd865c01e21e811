"""A job that is not safe says so everywhere, and a healthy one says nothing."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
import warnings

import numpy as np
import pytest

import ptc
from ptc.v1 import scheduler_pb2
from tests.cluster.fault_points import Hold
from tests.cluster.harness import PTCCTL, Cluster, CtlError, wait_until
from tests.cluster.launchers import Launchers
from tests.cluster.model_job import (
    SPEC,
    Ranks,
    in_background,
    labelled_blocks,
    scheduler,
    shards,
    show,
)

METRICS = ["--metrics-listen=127.0.0.1:0"]


def ctl(cluster, node, *arguments):
    command = [PTCCTL, "--endpoint", cluster.endpoint(node), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def scrape(cluster, node):
    port = re.findall(r"metrics are on port (\d+)", cluster.log(node))[-1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(f"http://127.0.0.1:{port}/metrics").read().decode()


def raised_in_metrics(cluster):
    text = "".join(scrape(cluster, node) for node in cluster.daemons)
    return set(re.findall(r'^ptcd_job_condition\{.*condition="([a-z-]+)".*\} 1$', text, re.M))


def conditions(cluster, node="n0"):
    return {
        each["name"]: each for each in cluster.ctl("job", "show", "job", node=node)["conditions"]
    }


def watch(cluster, node):
    return scheduler(cluster, node).WatchJob(scheduler_pb2.JobRequest(job="job"), timeout=120)


def await_watched(stream, names):
    next(job for job in stream if [each.name for each in job.conditions] == names)


def assert_named_everywhere(cluster, node, name, cause):
    """Waits until `node` shows that condition and no other, and returns it."""
    wait_until(lambda: list(conditions(cluster, node)) == [name], name, 60, pause=0.2)
    condition = conditions(cluster, node)[name]
    assert re.search(cause, condition["cause"])
    for command in ["status"], ["job", "show", "job"], ["doctor"]:
        result = ctl(cluster, node, *command)
        assert re.search(cause, result.stdout) and condition["remedy"] in result.stdout, command
    assert (result.returncode == 1) == (condition["severity"] == "critical")
    wait_until(lambda: raised_in_metrics(cluster) == {name}, "the metric")
    return condition


def assert_healthy(cluster):
    for node in cluster.daemons:
        wait_until(lambda node=node: not conditions(cluster, node), "all to clear", pause=0.2)
        assert cluster.ctl("status", node=node)["conditions"] == []
        assert "\nptcd_catalog_reachable 1\n" in scrape(cluster, node)
    assert not [each for each in cluster.ctl("doctor")["findings"] if "job" in each["subject"]]
    assert raised_in_metrics(cluster) == set()


def save_without_waiting(ranks, step):
    for job in ranks:
        job.save(step, shards(job, step))


@contextlib.contextmanager
def recorded_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        yield lambda: [str(each.message) for each in caught if each.category is RuntimeWarning]


def test_a_healthy_job_raises_nothing_while_it_saves_and_moves():
    with Cluster(nodes=3, flags=METRICS) as cluster, recorded_warnings() as told:
        cluster.create_job(
            "job", "tp=2", "n0:0,n1:0", SPEC, "--copies=2", "--durable", cluster.data / "d"
        )
        stream = watch(cluster, "n2")
        with Ranks(cluster) as ranks:
            for step in range(1, 6):
                ranks.save(step)
            rescale = in_background(cluster.ctl, "rescale", "job", "--devices=n1:0,n2:0")
            step = ranks.step_until_stopped(6)
            save_without_waiting(ranks, step)
            assert all(job.leave() for job in ranks)
        rescale.result()
        with Ranks(cluster) as ranks:
            ranks.save(step + 1)
        for job in stream:
            assert not job.conditions
            if job.protected_step == job.durable_step == step + 1:
                break
        assert_healthy(cluster)
        assert told() == []


@pytest.mark.stress
def test_a_rank_that_does_not_save_is_named_on_a_node_that_the_job_does_not_use():
    with Cluster(nodes=3, flags=METRICS) as cluster, recorded_warnings() as told:
        cluster.create_job("job", "tp=2", "n0:0,n1:0", SPEC)
        stream = watch(cluster, "n2")
        with Ranks(cluster) as ranks:
            for step in 1, 2, 3:
                save_without_waiting(ranks[:1], step)
            cause = "step 1 does not commit: rank 1 on node 'n1' did not save it"
            remedy = assert_named_everywhere(cluster, "n2", "rank-not-saving", cause)["remedy"]
            await_watched(stream, ["rank-not-saving"])
            with pytest.raises(TimeoutError, match=cause):
                ranks[0].wait(1, timeout=0.3)
            ranks[0].should_stop(4)
            assert told() == [f"{cause}. {remedy}"]

            ranks.save(4)
            await_watched(stream, [])
            assert_healthy(cluster)


@pytest.mark.stress
@pytest.mark.parametrize("killed", ["n0", "n1"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_killed_launcher_is_named_until_it_is_started_again(killed, restarts):
    with Cluster(nodes=2, flags=METRICS) as cluster:
        cluster.create_job("job", "dp=2", "n0:0,n1:0")
        crash = cluster.dir / "crash"
        # Workers that do not save, so that the launcher's absence is the only sign.
        script = (
            f"import os, time\nprint('up', flush=True)\n"
            f"while not os.path.exists('{crash}'): time.sleep(0.05)\n"
            f"os.remove('{crash}'); exit(1)"
        )
        with Launchers(cluster, "job", [sys.executable, "-c", script], 1) as launchers:
            for node in cluster.daemons:
                launchers.wait_until(lambda node=node: "up\n" in launchers.output(node), "workers")
            launchers.kill(killed)
            if restarts:
                crash.touch()
                wait_until(lambda: show(cluster)["generation"] == 2, "the restart")
            cause = f"node '{killed}' has no `ptcctl run` for the job"
            assert_named_everywhere(cluster, "n0", "launcher-missing", cause)
            launchers.start(killed)
            assert_healthy(cluster)


@pytest.mark.stress
def test_a_save_that_is_held_up_warns_of_the_cause_and_goes_on():
    with Cluster() as cluster, warnings.catch_warnings():
        cluster.create_job("job", "dp=2", "n0:0-1")
        with Ranks(cluster) as (early, late):
            told = []

            def catch_up(message, *_):
                told.append(str(message))
                warnings.simplefilter("ignore")  # The late rank is warned as well.
                late.save(256, {"x": np.array(256)})

            for step in range(1, 257):
                early.save(step, {"x": np.array(step)})
            warnings.showwarning = catch_up
            early.save(257, {"x": np.array(257)}, timeout=60)
            assert len(told) == 1 and "rank 1 on node 'n0' did not save it" in told[0]


@pytest.mark.stress
def test_jobs_are_shown_as_last_known_while_the_catalog_is_away():
    with Cluster(nodes=2, catalog="etcd", flags=METRICS) as cluster, recorded_warnings() as told:
        cluster.create_job("job", "tp=2", "n0:0,n1:0", SPEC)
        with Ranks(cluster) as ranks:
            ranks.save(1)
            stream = watch(cluster, "n1")
            cluster.etcd.stop()
            assert_named_everywhere(cluster, "n0", "catalog-unreachable", "cannot read the catalog")
            await_watched(stream, ["catalog-unreachable"])
            assert show(cluster)["latest_step"] == 1
            assert ctl(cluster, "n0", "status").returncode == 1
            save_without_waiting(ranks, 2)
            with pytest.raises(TimeoutError, match="cannot read the catalog"):
                ranks[0].wait(2, timeout=0.3)
            assert len(told()) == 2 and "Bring the catalog back" in told()[0]

            cluster.etcd.start()
            ranks[0].wait(2, timeout=60)
            assert_healthy(cluster)


@pytest.mark.stress
@pytest.mark.parametrize(
    ("point", "mark", "name"),
    [
        ("copy.begin", "protected", "protection-lagging"),
        ("persist.commit", "durable", "durable-folder-lagging"),
    ],
)
def test_a_mark_that_stands_still_is_named_until_it_moves(point, mark, name):
    with Cluster(nodes=2, flags=METRICS, fault_points=True) as cluster, recorded_warnings() as told:
        flags = ["--copies=2"] if mark == "protected" else ["--durable", cluster.data / "d"]
        cluster.create_job("job", "tp=2", "n0:0,n1:0", SPEC, *flags)
        with Ranks(cluster) as ranks:
            ranks.save(1)
            wait_until(lambda: show(cluster)[f"{mark}_step"] == 1, "the first mark")
            with Hold(cluster, point):
                ranks.save(2)
                wait_until(lambda: conditions(cluster), "the limit to pass", 400, pause=2)
                cause = f"the {mark} step stays at 1"
                assert_named_everywhere(cluster, "n0", name, cause)
                ranks[0].should_stop(3)
                assert len(told()) == 1 and cause in told()[0]
            assert_healthy(cluster)
            assert show(cluster)[f"{mark}_step"] == 2


def check_full_catalog(cluster, fill, make_room, cause):
    """`cause` is what the catalog says when it is full."""
    cluster.create_job("job", "tp=2", "n0:0,n1:0", SPEC)
    cluster.create_job("idle", "dp=1", "n0:1", SPEC)
    with Ranks(cluster) as ranks, recorded_warnings() as told:
        ranks.save(1)
        stream = watch(cluster, "n1")
        fill()
        remedy = assert_named_everywhere(cluster, "n1", "catalog-refuses-writes", cause)["remedy"]
        await_watched(stream, ["catalog-refuses-writes"])
        assert "\nptcd_catalog_reachable 0\n" in scrape(cluster, "n1")
        refusal = f"{cause}. {re.escape(remedy)}"
        with pytest.raises(CtlError, match=refusal):
            cluster.create_job("new", "dp=1", "n1:1", SPEC)
        with pytest.raises(CtlError, match=refusal):
            cluster.ctl("rescale", "idle", "--devices=n1:1")
        with pytest.raises(ptc.Error, match=refusal):
            ptc.attach("idle", rank=0, endpoint=cluster.endpoint("n0"))
        save_without_waiting(ranks, 2)
        for job in ranks:
            with pytest.raises(TimeoutError, match=cause) as timeout:
                job.wait(2, timeout=1)
            assert "every rank" not in str(timeout.value)
        wait_until(lambda: [job.should_stop(3) for job in ranks] and len(told()) == 2, "warnings")
        assert all(cause in text and remedy in text for text in told())

        cluster.stop("n2", signal.SIGKILL)
        restart = in_background(cluster.start, "n2")
        wait_until(lambda: "waiting for room" in cluster.log("n2") or restart.done(), "its reason")
        assert re.search(f"waiting for room.*{cause}.*{re.escape(remedy)}", cluster.log("n2"))
        assert cluster.stop("n2") == 0
        assert "did not start" in str(restart.exception())
        restart = in_background(cluster.start, "n2")
        wait_until(lambda: cluster.log("n2").count("waiting for room") == 2, "the second start")
        assert list(conditions(cluster)) == ["catalog-refuses-writes"]

        make_room()
        restart.result()
        ranks[0].wait(2, timeout=30)
        ranks.save(3)
        await_watched(stream, [])
        assert_healthy(cluster)
    cluster.ctl("rescale", "job", "--devices=n1:0,n2:0")
    with Ranks(cluster) as ranks:
        ranks.check(3)


def test_a_full_etcd_is_named_everywhere_until_it_has_room():
    quota = [f"--quota-backend-bytes={2 << 20}"]
    with Cluster(nodes=3, catalog="etcd", flags=METRICS, etcd_flags=quota) as cluster:
        etcd = cluster.etcd

        def refused():
            with contextlib.suppress(subprocess.CalledProcessError):
                etcd.ctl("put", "ballast", "x" * 120_000)
            return b"NOSPACE" in etcd.ctl("alarm", "list")

        def follow_remedy():
            status = etcd.ctl("endpoint", "status", "--write-out=json").decode()
            etcd.ctl("compact", "--physical", re.search(r'"revision":(\d+)', status)[1])
            etcd.ctl("defrag", "--cluster")
            etcd.ctl("alarm", "disarm")

        check_full_catalog(
            cluster,
            lambda: wait_until(refused, "the alarm", 60),
            follow_remedy,
            "database space exceeded",
        )


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "ptc", tmp_path]).returncode != 0:
        assert "CI" not in os.environ
        pytest.skip("cannot mount a small filesystem")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.stress
def test_sqlite_on_a_full_disk_is_named_everywhere_until_it_has_room(small_disk):
    with Cluster(nodes=0, flags=METRICS) as cluster:
        cluster.catalog = f"sqlite:{small_disk}/catalog.db"
        for node in "n0", "n1", "n2":
            cluster.start(node)

        def fill():
            with pytest.raises(OSError, match="No space left"):
                (small_disk / "ballast").write_bytes(bytes(9 << 20))
            time.sleep(6)  # Longer than a node's lease, which cannot be renewed now.

        check_full_catalog(cluster, fill, (small_disk / "ballast").unlink, "the disk is full")


@pytest.mark.parametrize(
    "pattern", ["*", "*/*.block", pytest.param("*/*.label", marks=pytest.mark.stress)]
)
@pytest.mark.filterwarnings("ignore:files in")
def test_a_deleted_arena_is_named_and_made_again_with_its_snapshot(pattern):
    with Cluster(nodes=2, flags=METRICS) as cluster:

        def delete():
            # Frozen, so that it does not make files again while they are being deleted.
            cluster.daemons["n0"].send_signal(signal.SIGSTOP)
            for path in list((cluster.shm / "n0").glob(pattern)):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            cluster.daemons["n0"].send_signal(signal.SIGCONT)

        cluster.create_job("job", "tp=2", "n0:0,n1:0", SPEC)
        with Ranks(cluster) as ranks:
            for step in range(1, 10):
                ranks.save(step)
                if step % 3 == 0:
                    wait_until(lambda: len(labelled_blocks(cluster, "n0")) == 1, "one snapshot")
                    delete()
                ranks.check(step)
        cause = "on node 'n0' were deleted, and ptcd has made them again"
        assert (
            "RemoveIPC" in assert_named_everywhere(cluster, "n0", "arena-deleted", cause)["remedy"]
        )
        assert list(conditions(cluster, "n1")) == ["arena-deleted"]
        wait_until(lambda: any(map(os.path.exists, labelled_blocks(cluster, "n0"))), "the files")
        cluster.stop("n0", signal.SIGKILL)
        cluster.start("n0")
        with Ranks(cluster) as ranks:
            ranks.check(9)
