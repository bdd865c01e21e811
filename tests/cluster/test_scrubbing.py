"""Snapshots that no one reads are checked all the same."""

import re
import time
import urllib.request

import pytest

from tests.cluster import wide_job
from tests.cluster.fault_points import Hold
from tests.cluster.harness import Cluster, wait_until
from tests.cluster.model_job import await_protected, flip_byte, labelled_blocks, lose, show
from tests.cluster.wide_job import MIB

METRICS = "--metrics-listen=127.0.0.1:0"


def metric(cluster, node, name):
    (port,) = re.findall(r"metrics are on port (\d+)", cluster.log(node))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    text = direct.open(f"http://127.0.0.1:{port}/metrics").read().decode()
    return float(re.search(rf"^ptcd_job_{name}\S* (\S+)$", text, re.M)[1])


def test_idle_damage_is_found_and_repaired_and_the_job_is_unprotected_meanwhile():
    with Cluster(2, flags=[METRICS], fault_points=True) as cluster:
        wide_job.save(cluster, "dp=2", [0, 1], MIB)
        with Hold(cluster, "copy.serve", "n1") as repair:
            flip_byte(*labelled_blocks(cluster, "n0"))
            repair.wait()
            assert show(cluster)["protected_step"] is None
        await_protected(cluster, 1)
        assert metric(cluster, "n0", "corrupt_pieces_total") == 1
        assert metric(cluster, "n0", "scrubbed_bytes_total") >= MIB
        lose(cluster, "n1")
        wide_job.rescale(cluster, "dp=1", [0])
        wide_job.check(cluster, MIB)


@pytest.mark.stress
@pytest.mark.parametrize("copies", [1, 2])
def test_damage_with_no_other_copy_is_reported(copies):
    with Cluster(copies) as cluster:
        wide_job.save(cluster, f"dp={copies}", range(copies), MIB, copies)
        for node in cluster.daemons:
            flip_byte(*labelled_blocks(cluster, node))
        wait_until(lambda: "corrupt" in str(show(cluster)["warnings"]), "the warning", timeout=60)
        job = show(cluster)
        assert [condition["name"] for condition in job["conditions"]] == ["snapshot-lost"]
        assert job["protected_step"] is None


@pytest.mark.stress
def test_scrubbing_keeps_to_its_rate():
    with Cluster(flags=[METRICS, "--scrub-rate=2MiB"]) as cluster:
        wide_job.save(cluster, "dp=1", [0], 64 * MIB, copies=1)

        def scrubbed_bytes():
            return metric(cluster, "n0", "scrubbed_bytes_total")

        wait_until(scrubbed_bytes, "scrubbing to begin", timeout=60, pause=0.2)
        began, first = time.monotonic(), scrubbed_bytes()
        assert first < 32 * MIB
        wait_until(lambda: scrubbed_bytes() >= first + 8 * MIB, "more", timeout=60, pause=0.2)
        # A busy machine only makes it slower. The first step may have been nearly due.
        assert scrubbed_bytes() - first <= 2 * MIB * (time.monotonic() - began) + MIB
