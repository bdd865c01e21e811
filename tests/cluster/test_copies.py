"""Spare copies, and recovery from what is left."""

import shutil
import signal

import pytest

import ptc
from ptc.v1 import scheduler_pb2 as pb
from tests.cluster.harness import Cluster, CtlError, wait_until
from tests.cluster.model_job import (
    SPEC,
    STATE_BYTES,
    Ranks,
    assert_same,
    await_protected,
    flip_byte,
    labelled_blocks,
    labelled_bytes,
    lose,
    saved_job,
    scheduler,
    shards,
    show,
)

SLACK_BYTES = 64 << 10


def protected_job(cluster, mesh, devices, *flags):
    saved_job(cluster, mesh, devices, "--copies=2", *flags)
    await_protected(cluster, 1)


def holders(cluster, name):
    """For each row of a tensor, the nodes that have it."""
    (tensor,) = cluster.ctl("job", "tensors", "job", f"--match=^{name}$")["tensors"]
    rows = [set() for _ in range(tensor["shape"][0])]
    for part in tensor["parts"]:
        for row in range(*part["box"][0]):
            rows[row].add(part["node"])
    return rows


def rescale(cluster, mesh, devices, *flags):
    return cluster.ctl("rescale", "job", "--mesh", mesh, "--devices", devices, *flags)


def check(cluster, step):
    with Ranks(cluster) as ranks:
        ranks.check(step)


def save_unprotected(cluster, step):
    """Commits a step whose copies cannot be made, since n1 has gone with its part."""
    with Ranks(cluster) as ranks:
        ranks[1].save(step, shards(ranks[1], step))
        ranks[1].close()
        cluster.daemons["n1"].send_signal(signal.SIGSTOP)
        for job in ranks[0], *ranks[2:]:
            job.save(step, shards(job, step))
        ranks[0].wait(step)
        cluster.stop("n1", signal.SIGKILL)
    shutil.rmtree(cluster.shm / "n1")


def protected_with_coordinator_n0(cluster, *flags, mesh="pp=2"):
    cluster.create_job("job", mesh, ",".join(f"{node}:0" for node in cluster.daemons), SPEC, *flags)
    with Ranks(cluster) as ranks:
        for job in ranks:
            job.save(1, shards(job, 1))
            job.close()  # Whoever reports first takes office.


@pytest.mark.parametrize("catalog", ["sqlite", "etcd"])
def test_any_node_may_be_lost_and_redundancy_returns(catalog):
    with Cluster(nodes=3, catalog=catalog) as cluster:
        protected_job(cluster, "tp=3", "n0:0,n1:0,n2:0")
        assert all(len(nodes) == 2 for nodes in holders(cluster, "layers.0.rows"))
        lose(cluster, "n1")
        shown = show(cluster)
        assert (shown["protected_step"], shown["dead_nodes"]) == (None, ["n1"])
        await_protected(cluster, 1)
        lose(cluster, "n0")
        result = rescale(cluster, "dp=1", "n2:0")
        assert (result["step"], result["moved_bytes"]) == (1, 0)
        check(cluster, 1)


def test_the_default_is_two_copies_and_replicas_count():
    with Cluster(nodes=2) as cluster:
        created = cluster.ctl("job", "create", "job", "--mesh=dp=2", "--devices=n0:0,n1:0")
        assert created["copies"] == 2
        with Ranks(cluster) as ranks:
            ranks.save(1)
        await_protected(cluster, 1)
        for node in cluster.daemons:
            assert len(labelled_blocks(cluster, node)) == 1


def test_copies_go_to_another_rack():
    with Cluster(nodes=0) as cluster:
        racks = {"n0": "a", "n1": "a", "n2": "b", "n3": "b"}
        for node, rack in racks.items():
            cluster.start(node, f"--rack={rack}")
        protected_job(cluster, "tp=4", "n0:0,n1:0,n2:0,n3:0")
        for nodes in holders(cluster, "layers.1.rows"):
            assert sorted(racks[node] for node in nodes) == ["a", "b"]


def test_fast_saves_skip_copies_but_one_snapshot_stays_protected():
    with Cluster(nodes=2) as cluster:
        protected_job(cluster, "tp=2", "n0:0,n1:0")
        with Ranks(cluster) as ranks:
            seen = []
            for step in range(2, 60):
                ranks.save(step)
                seen.append(scheduler(cluster).GetJob(pb.JobRequest(job="job")).protected_step)
        assert seen == sorted(seen) and seen[0] >= 1
        await_protected(cluster, 59)
        wait_until(
            lambda: labelled_bytes(cluster, "n0") < STATE_BYTES + SLACK_BYTES, "one snapshot"
        )


def test_a_rebooted_node_gets_its_copies_back():
    with Cluster(nodes=2) as cluster:
        protected_job(cluster, "tp=2", "n0:0,n1:0")
        lose(cluster, "n1")
        cluster.start("n1")
        wait_until(lambda: labelled_bytes(cluster, "n1") >= STATE_BYTES, "the copies")
        wait_until(lambda: holders(cluster, "embed") == [{"n0", "n1"}] * 37, "them to count")
        lose(cluster, "n0")
        rescale(cluster, "dp=1", "n1:0")
        check(cluster, 1)


def test_old_nodes_are_released_once_the_new_ones_have_all_copies():
    with Cluster(nodes=4) as cluster:
        protected_job(cluster, "tp=2", "n0:0,n1:0")
        result = rescale(cluster, "pp=2", "n2:0,n3:0", "--wait-released")
        assert result["releases"] == [{"node": node, "free": True} for node in ("n0", "n1")]
        assert result["moved_bytes"] == result["network_bytes"]
        for node in "n0", "n1", "n2":
            lose(cluster, node)
        rescale(cluster, "dp=1", "n3:0")
        check(cluster, 1)


@pytest.mark.parametrize("by", ["rescale", "restart"])
def test_recovery_goes_back_to_the_protected_step_and_says_why(by):
    with Cluster(nodes=2) as cluster:
        protected_with_coordinator_n0(cluster, "--copies=2")
        await_protected(cluster, 1)
        save_unprotected(cluster, 2)
        assert show(cluster)["latest_step"] == 2
        if by == "rescale":
            assert rescale(cluster, "dp=1", "n0:0")["step"] == 1
        else:
            cluster.start("n1")
        check(cluster, 1)
        shown = show(cluster)
        assert shown["latest_step"] == 1
        assert "went back to step 1, from memory" in shown["recovery"]
        assert "step 2 has no surviving copy of" in shown["recovery"]


@pytest.mark.parametrize("covered", [True, False])
def test_all_ranks_make_one_choice_between_memory_and_disk(covered):
    """Row 17 of the field cases."""
    with Cluster(nodes=2) as cluster:
        folder = cluster.data / "durable"
        saved_job(cluster, "dp=2" if covered else "tp=2", "n0:0,n1:0", "--durable", folder, step=10)
        wait_until(lambda: show(cluster)["durable_step"] == 10, "step 10 on disk")
        away = folder.rename(cluster.data / "away")
        folder.touch()  # No later step can be written.
        with Ranks(cluster) as ranks:
            ranks.save(15)
        lose(cluster, "n1")
        wait_until(lambda: show(cluster)["warnings"], "the write to fail")
        if not covered:
            folder.unlink()
            away.rename(folder)
        cluster.start("n1")
        check(cluster, 15 if covered else 10)
        assert ("from the durable folder" in show(cluster)["recovery"]) != covered


def test_a_half_written_step_is_never_loaded():
    """Rows 18 and 19 of the field cases."""
    with Cluster(nodes=2) as cluster:
        cluster.create_job("job", "tp=2", "n0:0,n1:0", SPEC, "--copies=2")
        with Ranks(cluster) as ranks:
            ranks.save(1)
            ranks[0].save(2, shards(ranks[0], 2))
        check(cluster, 1)
        for node in "n0", "n1":
            lose(cluster, node)
        for node in "n0", "n1":
            cluster.start(node)
        with pytest.raises(ptc.Error, match="is on no live node"):
            check(cluster, 1)
        wait_until(lambda: "step 1 is lost" in str(show(cluster)["warnings"]), "the warning")


def test_corrupt_bytes_are_fetched_again_for_a_load():
    with Cluster(nodes=2) as cluster:
        protected_job(cluster, "tp=2", "n0:0,n1:0")
        for block in labelled_blocks(cluster, "n0"):
            flip_byte(block)
        check(cluster, 1)
        wait_until(lambda: "discarded corrupt bytes" in cluster.log("n0"), "the report")
        wait_until(lambda: holders(cluster, "embed") == [{"n0", "n1"}] * 37, "the repair")


def test_a_rescale_takes_corrupt_bytes_from_another_copy():
    with Cluster(nodes=3) as cluster:
        protected_job(cluster, "dp=2", "n0:0,n1:0")
        (block,) = labelled_blocks(cluster, "n0")
        for offset in range(1000, STATE_BYTES, 50_000):
            flip_byte(block, offset)
        result = rescale(cluster, "dp=1", "n2:0")
        assert result["notes"] == ["planned again, since node 'n0' has found corrupt bytes"]
        check(cluster, 1)


def test_corrupt_bytes_with_no_other_copy_are_an_error():
    with Cluster(nodes=2) as cluster:
        saved_job(cluster, "dp=1", "n0:0")
        flip_byte(*labelled_blocks(cluster, "n0"))
        with pytest.raises(CtlError, match=r"no surviving copy of .*has found corrupt bytes"):
            rescale(cluster, "dp=1", "n1:0")
        with pytest.raises(ptc.Error, match="has found corrupt bytes"):
            check(cluster, 1)


def test_a_frozen_source_is_abandoned_for_another_copy():
    with Cluster(nodes=3) as cluster:
        protected_job(cluster, "tp=2", "n0:0,n1:0")
        cluster.daemons["n1"].send_signal(signal.SIGSTOP)
        assert rescale(cluster, "dp=1", "n2:0")["moved_bytes"] == STATE_BYTES
        cluster.daemons["n1"].send_signal(signal.SIGCONT)
        check(cluster, 1)
        wait_until(lambda: not labelled_blocks(cluster, "n1"), "n1 to free its part")


def test_without_room_for_copies_saves_go_on_and_the_job_says_so():
    with Cluster(nodes=2, flags=[f"--memory={STATE_BYTES * 5 // 4}"]) as cluster:
        cluster.create_job("job", "tp=2", "n0:0,n1:0", SPEC, "--copies=2")
        with Ranks(cluster) as ranks, pytest.warns(RuntimeWarning, match="no spare copies"):
            ranks.save(1)
            wait_until(lambda: show(cluster)["warnings"], "the warning")
            for step in range(2, 12):
                ranks.save(step)
        shown = show(cluster)
        assert (shown["latest_step"], shown["protected_step"]) == (11, None)


def test_watchers_hear_of_a_dead_node():
    with Cluster(nodes=2) as cluster:
        saved_job(cluster, "tp=2", "n0:0,n1:0")
        states = scheduler(cluster).WatchJob(pb.JobRequest(job="job"), timeout=60)
        assert not next(states).dead_nodes
        cluster.stop("n1", signal.SIGKILL)
        assert next(job for job in states if job.dead_nodes).dead_nodes == ["n1"]
        states.cancel()


def test_drain_moves_every_job_and_then_the_node_can_be_removed():
    with Cluster(nodes=3) as cluster:
        protected_job(cluster, "dp=3", "n0:0,n1:0,n2:0")
        cluster.create_job("other", "dp=2", "n1:1,n2:1")
        drained = cluster.ctl("node", "drain", "n2")["operations"]
        assert [(each["job"], each["devices"]) for each in drained] == [
            ("job", "n0:0,n1:0"),
            ("other", "n1:1"),
        ]
        with pytest.raises(CtlError, match="is alive"):
            cluster.ctl("node", "remove", "n2")
        lose(cluster, "n2")
        cluster.ctl("node", "remove", "n2")
        assert [node["name"] for node in cluster.ctl("node", "list")["nodes"]] == ["n0", "n1"]
        assert show(cluster)["protected_step"] == 1
        lose(cluster, "n1")
        with pytest.raises(CtlError, match="has ranks or state on node 'n1'"):
            cluster.ctl("node", "remove", "n1")


@pytest.mark.parametrize("copies", [1, 2])
def test_drain_gives_up_no_last_copy(copies):
    with Cluster(nodes=2) as cluster:
        saved_job(cluster, "tp=2", "n0:0,n1:0", f"--copies={copies}")
        await_protected(cluster, 1)
        with pytest.raises(CtlError, match="no mesh for its other devices"):
            cluster.ctl("node", "drain", "n1")
        cluster.ctl("rescale", "job", "--devices=none")
        if copies == 2:
            cluster.ctl("node", "drain", "n1")
            lose(cluster, "n1")
        with pytest.raises(CtlError, match="node 'n0' has the last copy"):
            cluster.ctl("node", "drain", "n0")
        rescale(cluster, "dp=1", "n0:0")
        check(cluster, 1)


def test_the_last_whole_snapshot_stays_when_the_survivors_have_no_room_for_copies():
    with Cluster(nodes=3, flags=[f"--memory={STATE_BYTES * 7 // 4}"]) as cluster:
        protected_with_coordinator_n0(cluster, "--copies=2", mesh="tp=3")
        await_protected(cluster, 1)
        save_unprotected(cluster, 2)
        wait_until(lambda: "no spare copies" in str(show(cluster)["warnings"]), "the attempt")
        assert rescale(cluster, "tp=2", "n0:0,n2:0")["step"] == 1
        check(cluster, 1)


def test_a_node_that_stays_alone_is_checked_before_the_other_copy_goes():
    with Cluster(nodes=2) as cluster:
        protected_job(cluster, "dp=2", "n0:0,n1:0")
        flip_byte(*labelled_blocks(cluster, "n0"))
        assert 0 < rescale(cluster, "dp=1", "n0:0")["moved_bytes"] < STATE_BYTES
        lose(cluster, "n1")
        check(cluster, 1)


def test_a_drained_node_of_a_suspended_job_leaves_all_copies_behind():
    with Cluster(nodes=3) as cluster:
        protected_job(cluster, "tp=3", "n0:0,n1:0,n2:0")
        cluster.ctl("rescale", "job", "--devices=none")
        cluster.ctl("node", "drain", "n0")
        assert show(cluster)["protected_step"] == 1
        assert holders(cluster, "embed") == [{"n1", "n2"}] * 37


@pytest.mark.parametrize("rebooted", [False, True])
def test_a_restart_goes_past_unequal_replicas_only_if_a_rank_has_lost_its_own(rebooted):
    with Cluster(nodes=2) as cluster:
        protected_job(cluster, "dp=2", "n0:0,n1:0")
        with Ranks(cluster) as ranks:
            for job in ranks:
                job.save(2, shards(job, 2 + job.rank))
            ranks[0].wait(2)
        if rebooted:
            lose(cluster, "n1")
            cluster.start("n1")
        with Ranks(cluster) as ranks:
            for job in ranks:
                step, state = job.load()
                assert step == (1 if rebooted else 2)
                assert_same(state, shards(job, 1 if rebooted else 2 + job.rank))


def test_a_job_shrinks_past_a_snapshot_whose_replicas_differ():
    with Cluster(nodes=2) as cluster:
        protected_job(cluster, "dp=2", "n0:0,n1:0", "--on-node-loss=shrink")
        with Ranks(cluster) as ranks:
            for job in ranks:
                job.save(2, shards(job, 2 + job.rank))
            ranks[0].wait(2)
        lose(cluster, "n1")
        wait_until(lambda: len(show(cluster)["ranks"]) == 1, "the job to shrink")
        assert "step 2 has replicas that differ" in show(cluster)["recovery"]
        check(cluster, 1)


@pytest.mark.parametrize(("how", "lost"), [(signal.SIGSTOP, True), (signal.SIGKILL, False)])
def test_a_job_gives_up_at_once_only_on_a_node_whose_machine_is_silent(how, lost):
    with Cluster(nodes=2) as cluster:
        protected_job(cluster, "dp=2", "n0:0,n1:0", "--on-node-loss=shrink")
        cluster.daemons["n1"].send_signal(how)
        wait_until(lambda: len(show(cluster)["ranks"]) == 1, "the job to shrink")
        assert ("node 'n1' is lost" in cluster.log("n0")) == lost
        cluster.stop("n1", signal.SIGKILL)
        with Ranks(cluster) as ranks:
            ranks.check(1)
