"""Restoring the catalog from a backup destroys nothing that the nodes hold."""

import contextlib
import re
import shutil
from collections.abc import Iterator

import pytest

import ptc
from tests.cluster.etcd_manual import run_documented
from tests.cluster.harness import Cluster, CtlError, free_port, wait_until
from tests.cluster.model_job import (
    SPEC,
    Ranks,
    await_protected,
    blocks,
    labelled_blocks,
    saved_job,
    shards,
    show,
)

stress = pytest.mark.stress


def back_up(cluster: Cluster) -> None:
    if cluster.etcd:
        run_documented("Back up", cluster.dir, ETCDCTL_ENDPOINTS=f"127.0.0.1:{cluster.etcd.port}")
    else:
        run_documented("Back up SQLite", cluster.dir, CATALOG=cluster.dir / "catalog.db")


def restore(cluster: Cluster, foreign_writes: int = 0) -> None:
    """With `foreign_writes`, another program raises the revision before ptcd can look."""
    etcd = cluster.etcd
    if not etcd:
        run_documented("Restore SQLite", cluster.dir, CATALOG=cluster.dir / "catalog.db")
        return
    etcd.stop()
    shutil.rmtree(cluster.dir / "etcd.old", ignore_errors=True)
    peer = f"http://127.0.0.1:{etcd.peer_port}"
    places = {"DATA": cluster.dir / "etcd", "PEER_URL": peer, "MEMBERS": f"default={peer}"}
    run_documented("Restore", cluster.dir, NAME="default", **places)
    if foreign_writes:
        port, etcd.port = etcd.port, free_port()
        etcd.start()
        for _ in range(foreign_writes):
            etcd.ctl("put", "/other/key", "value")
        etcd.stop()
        etcd.port = port
    etcd.start()


@contextlib.contextmanager
def stopped(cluster: Cluster, *nodes: str) -> Iterator[None]:
    for node in nodes:
        cluster.stop(node)
    yield
    for node in nodes:
        cluster.start(node)


def await_ready(cluster: Cluster) -> None:
    """Until every running daemon reads the catalog again, and counts as alive."""

    def ready() -> bool:
        with contextlib.suppress(CtlError):
            for node in cluster.daemons:
                status = cluster.ctl("status", node=node)
                alive = {each["name"] for each in status["nodes"] if each["alive"]}
                if status["conditions"] or alive != set(cluster.daemons):
                    return False
            return True
        return False

    wait_until(ready, "the nodes to be back", 60)


def rescale(cluster: Cluster, mesh: str, devices: str) -> None:
    cluster.ctl("rescale", "job", "--mesh", mesh, "--devices", devices)


def go_on_from_the_backup(cluster: Cluster) -> None:
    """Backs up at step 1, rescales, and saves step 7 with another manifest."""
    saved_job(cluster, "tp=2", "n0:0,n1:0", "--copies=2")
    await_protected(cluster, 1)
    back_up(cluster)
    rescale(cluster, "pp=2", "n1:0,n0:0")
    with Ranks(cluster) as ranks:
        ranks.save(7)
    await_protected(cluster, 7)


def check_step_7_is_kept(cluster: Cluster) -> None:
    job = show(cluster)
    assert (job["latest_step"], job["generation"], job["warnings"]) == (7, 2, [])
    assert "the catalog was restored" in job["recovery"]
    rescale(cluster, "tp=3", "n0:0-1,n1:0")
    with Ranks(cluster) as ranks:
        ranks.check(7)
        ranks.save(8)
    await_protected(cluster, 8)


@pytest.fixture
def cluster(etcd_release: None) -> Iterator[Cluster]:
    with Cluster(2, "etcd") as cluster:
        yield cluster


@pytest.mark.parametrize("foreign_writes", [0, pytest.param(80, marks=stress)])
def test_restarted_daemons_put_back_the_latest_step(cluster: Cluster, foreign_writes: int) -> None:
    go_on_from_the_backup(cluster)
    with stopped(cluster, "n0", "n1"):
        restore(cluster, foreign_writes)
    check_step_7_is_kept(cluster)


@stress
@pytest.mark.parametrize("foreign_writes", [0, 80])
def test_running_daemons_put_back_the_latest_step(cluster: Cluster, foreign_writes: int) -> None:
    go_on_from_the_backup(cluster)
    restore(cluster, foreign_writes)
    # Before anyone asks, since the nodes must notice by themselves.
    wait_until(lambda: "it is back at step 7" in cluster.log("n0") + cluster.log("n1"), "a repair")
    await_ready(cluster)
    check_step_7_is_kept(cluster)


def test_a_sqlite_catalog_that_is_copied_back_gets_the_latest_step() -> None:
    with Cluster(2) as cluster:
        go_on_from_the_backup(cluster)
        with stopped(cluster, "n0", "n1"):
            restore(cluster)
        check_step_7_is_kept(cluster)


def test_workers_train_through_a_restore_and_old_ones_stay_fenced(cluster: Cluster) -> None:
    cluster.create_job("job", "tp=2", "n0:0,n1:0", SPEC, "--copies=2")
    with Ranks(cluster) as old:
        old.save(1)
        back_up(cluster)
        with Ranks(cluster) as ranks:
            for step in range(2, 8):
                ranks.save(step)
            restore(cluster)
            await_ready(cluster)
            ranks.save(8)
            await_protected(cluster, 8)
            with pytest.raises(ptc.Fenced):
                old[0].save(9, shards(old[0], 9))
            # The backup does not know that these ranks have attached in this generation.
            with Ranks(cluster) as newest:
                newest.check(8)
                with pytest.raises(ptc.Fenced):
                    ranks[0].save(9, shards(ranks[0], 9))


@stress
def test_saves_commit_when_the_coordinators_term_has_fallen(cluster: Cluster) -> None:
    saved_job(cluster, "dp=1", "n0:0")
    back_up(cluster)
    for _ in range(40):
        cluster.etcd.ctl("put", "/other/key", "value")
    rescale(cluster, "dp=1", "n1:0")
    cluster.stop("n0")
    with Ranks(cluster) as ranks:
        ranks.save(2)
        restore(cluster)
        await_ready(cluster)
        ranks.save(3)


@pytest.mark.parametrize("restart", [pytest.param(True, marks=stress), False])
def test_jobs_created_and_deleted_since_the_backup_stay_so(cluster: Cluster, restart: bool) -> None:
    cluster.create_job("gone", "dp=1", "n0:0", SPEC)
    cluster.create_job("job", "dp=1", "n1:0", SPEC)
    back_up(cluster)
    cluster.delete_jobs()
    saved_job(cluster, "tp=2", "n0:0,n1:0", step=7)
    cluster.create_job("new", "dp=1", "n0:1", SPEC)
    with Ranks(cluster, "new") as ranks:
        ranks.save(3)

    with stopped(cluster, *(["n0", "n1"] if restart else [])):
        restore(cluster)
    await_ready(cluster)
    assert [job["name"] for job in cluster.ctl("job", "list")["jobs"]] == ["job", "new"]
    for name, step in [("job", 7), ("new", 3)]:
        with Ranks(cluster, name) as ranks:
            ranks.check(step)
    cluster.delete_jobs()
    wait_until(lambda: not blocks(cluster, "n0") + blocks(cluster, "n1"), "the memory to be freed")


def test_a_job_deleted_while_a_node_was_down_does_not_come_back() -> None:
    with Cluster(2) as cluster:
        saved_job(cluster, "tp=2", "n0:0,n1:0")
        with stopped(cluster, "n1"):
            cluster.delete_jobs()
        assert cluster.ctl("job", "list", node="n1")["jobs"] == []
        wait_until(lambda: not blocks(cluster, "n1"), "the memory to be freed")


@pytest.mark.parametrize(("keep", "step"), [("node", 7), pytest.param("catalog", 4, marks=stress)])
def test_a_job_that_went_on_from_the_backup_waits_for_a_choice(keep: str, step: int) -> None:
    with Cluster(2) as cluster:
        saved_job(cluster, "dp=2", "n0:0,n1:0")
        cluster.stop("n0")
        back_up(cluster)
        rescale(cluster, "tp=2", "n1:0-1")
        with Ranks(cluster) as ranks:
            ranks.save(7)
        wait_until(lambda: len(labelled_blocks(cluster, "n1")) == 2, "step 1 to be freed")
        cluster.stop("n1")
        held = labelled_blocks(cluster, "n1")

        restore(cluster)
        cluster.start("n0")
        await_ready(cluster)
        rescale(cluster, "pp=2", "n0:0-1")
        with Ranks(cluster) as ranks:
            ranks.save(4)
        with pytest.raises(CtlError, match="no conflict"):
            cluster.ctl("job", "resolve", "job", "--keep", keep)
        cluster.start("n1")

        [condition] = cluster.ctl("job", "show", "job", node="n1")["conditions"]
        assert condition["name"] == "history-conflict"
        assert re.search("at step 4 .* node 'n1' holds it at step 7", condition["cause"])
        assert "job resolve" in condition["remedy"]
        with pytest.raises(ptc.Error, match="job resolve"):
            ptc.attach("job", rank=0, endpoint=cluster.endpoint("n1"))
        with pytest.raises(CtlError, match="job resolve"):
            rescale(cluster, "dp=1", "n1:0")
        with stopped(cluster, "n1"):
            assert labelled_blocks(cluster, "n1") == held

        cluster.ctl("job", "resolve", "job", "--keep", keep, node="n1")
        loser = "n0" if keep == "node" else "n1"
        wait_until(lambda: not labelled_blocks(cluster, loser), "the other history to be freed")
        rescale(cluster, "tp=2", "n0:0,n1:0")
        with Ranks(cluster) as ranks:
            ranks.check(step)
        for node in cluster.daemons:
            assert cluster.ctl("job", "show", "job", node=node)["conditions"] == []


@stress
def test_a_node_that_missed_the_last_steps_may_start_first(cluster: Cluster) -> None:
    saved_job(cluster, "dp=2", "n0:0,n1:0")
    back_up(cluster)
    cluster.stop("n0")
    rescale(cluster, "tp=2", "n1:0-1")
    with Ranks(cluster) as ranks:
        ranks.save(7)
    cluster.stop("n1")
    restore(cluster)
    cluster.start("n0")
    assert show(cluster)["latest_step"] == 1
    cluster.start("n1")
    check_step_7_is_kept(cluster)
