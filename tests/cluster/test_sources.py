"""Sources that die, are corrupt or take long to check, in the middle of a rescale."""

import contextlib
import signal
import time

import numpy as np
import pytest

import ptc
from tests.cluster import wide_job
from tests.cluster.fault_points import Hold, hits
from tests.cluster.harness import Cluster, CtlError, wait_until
from tests.cluster.model_job import flip_byte, in_background, labelled_blocks, labelled_bytes
from tests.cluster.wide_job import MIB

SIZE_BYTES = 8 * MIB


def corrupt(cluster, node):
    for block in labelled_blocks(cluster, node):
        for offset in range(1000, block.stat().st_size, 50_000):
            flip_byte(block, offset)


def test_what_came_from_other_sources_is_kept_when_one_dies():
    with Cluster(4, fault_points=True) as cluster:
        wide_job.save(cluster, "tp=2", [0, 1], SIZE_BYTES)
        victim = wide_job.bystander(cluster, [0, 1])
        with Hold(cluster, "move.serve", victim) as hold:
            rescale = in_background(wide_job.rescale, cluster, "tp=2", [2, 3])
            hold.wait()
            wait_until(lambda: hits(cluster, "move.pull"), "bytes from the other source")
            cluster.stop(victim, signal.SIGKILL)
        result = rescale.result()
        assert victim in result["notes"][0]
        assert result["moved_bytes"] == SIZE_BYTES
        wide_job.check(cluster, SIZE_BYTES)


@pytest.mark.parametrize("fate", ["is found corrupt", "dies before it is checked"])
def test_bytes_of_a_bad_source_are_not_kept_even_behind_relays(fate):
    with Cluster(5, flags=["--scrub-rate=0"], fault_points=True) as cluster:
        wide_job.save(cluster, "dp=2", [0, 1], SIZE_BYTES)
        victim = wide_job.bystander(cluster, [0, 1])
        corrupt(cluster, victim)
        with Hold(cluster, "verify.part", victim) as hold:
            rescale = in_background(wide_job.rescale, cluster, "dp=3", [2, 3, 4])
            hold.wait()
            assert any(hits(cluster, "move.serve", f"n{node}") for node in (2, 3, 4)), "no relay"
            if fate == "dies before it is checked":
                cluster.stop(victim, signal.SIGKILL)
        # About half of each node's bytes set out from the victim.
        assert 3 * SIZE_BYTES < rescale.result()["moved_bytes"] < 5 * SIZE_BYTES
        wide_job.check(cluster, SIZE_BYTES)
        for node in "n2", "n3", "n4":
            assert labelled_bytes(cluster, node) <= SIZE_BYTES + (64 << 10)


def test_a_relay_does_not_pass_on_a_corrupt_copy_that_it_had_for_a_reader():
    with Cluster(5, flags=["--scrub-rate=0"], fault_points=True) as cluster:
        wide_job.save(cluster, "dp=2", [0, 1], SIZE_BYTES)
        relays = "n2", "n3", "n4"
        with contextlib.ExitStack() as readers:
            for node in relays:
                readers.enter_context(
                    ptc.attach("job", read_only=True, endpoint=cluster.endpoint(node))
                ).load()
                corrupt(cluster, node)
            wide_job.rescale(cluster, "dp=3", [2, 3, 4])
        assert any(hits(cluster, "move.serve", node) for node in relays), "no relay"
        wide_job.check(cluster, SIZE_BYTES)


def test_what_a_rescale_has_brought_is_not_read_before_its_source_is_checked():
    with Cluster(3, flags=["--scrub-rate=0"], fault_points=True) as cluster:
        wide_job.save(cluster, "tp=2", [0, 1], SIZE_BYTES, copies=1)
        corrupt(cluster, "n1")
        rows_of_n1 = {"w0": ptc.Shard(np.zeros((256, 1024), np.int32), (512, 1024), (256, 0))}
        with ptc.attach("job", read_only=True, endpoint=cluster.endpoint("n2")) as reader:
            with Hold(cluster, "verify.part", "n1") as hold:
                rescale = in_background(wide_job.rescale, cluster, "dp=1", [0])
                hold.wait()
                served = hits(cluster, "move.serve", "n1")
                load = in_background(reader.load, into=rows_of_n1)
                wait_until(
                    lambda: load.done() or hits(cluster, "move.serve", "n1") > served, "the load"
                )
            with pytest.raises(ptc.Error, match="corrupt"):
                load.result()
        with pytest.raises(CtlError, match="corrupt"):
            rescale.result()


@pytest.mark.stress
def test_a_source_that_answers_but_sends_nothing_is_replaced():
    with Cluster(3, fault_points=True) as cluster:
        wide_job.save(cluster, "dp=2", [0, 1], SIZE_BYTES)
        with Hold(cluster, "move.serve", "n0"):
            result = wide_job.rescale(cluster, "dp=1", [2])
        (note,) = result["notes"]
        assert "node 'n0' is slow: node 'n1'" in note
        assert result["moved_bytes"] == SIZE_BYTES
        wide_job.check(cluster, SIZE_BYTES)


@pytest.mark.stress
def test_a_check_may_outlast_any_call_and_is_not_begun_again():
    with Cluster(2, fault_points=True) as cluster:
        wide_job.save(cluster, "dp=1", [0], SIZE_BYTES, copies=1)
        before = hits(cluster, "verify.part", "n0")
        with Hold(cluster, "verify.part", "n0") as hold:
            rescale = in_background(wide_job.rescale, cluster, "dp=1", [1])
            hold.wait()
            time.sleep(33)  # A call and its one retry have 15 s each.
            assert hits(cluster, "verify.part", "n0") == before + 1
        result = rescale.result()
        assert (result["moved_bytes"], result["notes"]) == (SIZE_BYTES, [])
        wide_job.check(cluster, SIZE_BYTES)
