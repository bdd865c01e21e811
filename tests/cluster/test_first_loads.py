"""A daemon that dies in `job create --from` or `import` leaves no job that trains from nothing."""

import os
import signal

import pytest
from safetensors.numpy import save_file

import ptc
from tests.cluster.fault_points import Hold
from tests.cluster.harness import Cluster, CtlError, wait_until
from tests.cluster.model_job import (
    SPEC,
    Ranks,
    in_background,
    labelled_blocks,
    saved_job,
    show,
    whole,
)

STILL_READING = "node 'n0' is still reading the first snapshot of job 'job'"
INTERRUPTED = "the import into job 'job' was interrupted"


@pytest.fixture
def cluster():
    with Cluster(nodes=2, fault_points=True) as cluster:
        yield cluster


def conditions(cluster):
    return [condition["name"] for condition in show(cluster)["conditions"]]


def rescale(cluster, *flags):
    return cluster.ctl("rescale", "job", "--mesh=tp=2", "--devices=n1:0-1", *flags, node="n1")


def kill_n0_at(cluster, point, command):
    with Hold(cluster, point) as hold:
        running = in_background(command)
        hold.wait()
        assert conditions(cluster) == ["first-snapshot-pending"]
        for flags in ([], ["--dry-run"]):
            with pytest.raises(CtlError, match=STILL_READING):
                rescale(cluster, *flags)
        cluster.stop("n0", signal.SIGKILL)
    with pytest.raises(CtlError):
        running.result()


@pytest.mark.parametrize(
    ("point", "returns"),
    [
        ("restore.fill", True),
        ("restore.commit", True),
        pytest.param("restore.fill", False, marks=pytest.mark.stress),
    ],
)
def test_a_restore_whose_daemon_dies_leaves_no_job_and_can_be_repeated(cluster, point, returns):
    folder = cluster.data / "durable"
    saved_job(cluster, "dp=1", "n0:0", "--durable", folder, step=5000)
    wait_until(lambda: show(cluster)["durable_step"] == 5000, "the snapshot to be durable")
    cluster.ctl("job", "delete", "job")

    def restore():
        cluster.create_job("job", "tp=2", "n1:0-1", None, "--from", folder, "--durable", folder)

    kill_n0_at(cluster, point, restore)
    if returns:
        cluster.start("n0")
    with pytest.raises(CtlError, match=f"{STILL_READING}|there is no job"):
        rescale(cluster)
    wait_until(lambda: not cluster.ctl("job", "list")["jobs"], "the job to be deleted")
    wait_until(lambda: not labelled_blocks(cluster, "n1"), "its blocks to be freed")
    assert sorted(os.listdir(folder)) == ["00000001-step-5000", "owner.json"]

    restore()
    with Ranks(cluster) as ranks:
        ranks.check(5000)
        ranks.save(5001)
    wait_until(lambda: show(cluster)["durable_step"] == 5001, "the new job to write the folder")


def importer(cluster):
    save_file(whole(0), cluster.data / "model.safetensors")
    cluster.create_job("job", "tp=2", "n1:0-1", SPEC)
    return lambda node="n0": cluster.ctl("import", "job", cluster.data, node=node)


@pytest.mark.parametrize("point", ["restore.fill", "import.commit"])
def test_an_import_whose_daemon_dies_holds_the_job_until_it_is_repeated(cluster, point):
    run_import = importer(cluster)
    kill_n0_at(cluster, point, run_import)
    cluster.start("n0")
    wait_until(lambda: conditions(cluster) == ["import-interrupted"], "the condition")
    with pytest.raises(CtlError, match=INTERRUPTED):
        rescale(cluster)
    with pytest.raises(ptc.Error, match=INTERRUPTED):
        Ranks(cluster)

    run_import("n1")
    assert conditions(cluster) == []
    with Ranks(cluster) as ranks:
        ranks.check(0)


def test_workers_and_other_imports_do_not_overtake_an_import(cluster):
    run_import = importer(cluster)
    with Hold(cluster, "import.commit") as hold:
        running = in_background(run_import)
        hold.wait()
        attaching = in_background(Ranks, cluster)
        for node in ("n0", "n1"):
            with pytest.raises(CtlError, match=r"reading the .*first snapshot"):
                run_import(node)
    running.result()
    with attaching.result() as ranks:
        ranks.check(0)
