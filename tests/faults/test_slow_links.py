"""Rescales over shaped links: which bytes move again, and which sources are replaced."""

import os
import signal
import subprocess

import pytest

from tests.bench.network import Switch
from tests.cluster import wide_job
from tests.cluster.harness import Cluster, wait_until
from tests.cluster.model_job import in_background
from tests.cluster.wide_job import MIB

pytestmark = [
    pytest.mark.stress,
    pytest.mark.skipif(
        os.geteuid() != 0 and not os.environ.get("CI"), reason="namespaces need root"
    ),
]


class Shaped(Cluster):
    def __init__(self, nodes):
        self.network = Switch(nodes, "10gbit")
        super().__init__(nodes, flags=["--insecure", "--transport=grpc"])

    def start(self, node):
        place = int(node[1:])
        with self.network.inside(place):
            super().start(node, f"--listen={self.network.address(place)}:0")

    def limit(self, node, rate):
        """Sets the speed of the node's link, in both directions."""
        for place, device in (node, "eth0"), ("hub", f"port{node}"):
            shape = f"tc qdisc change dev {device} root tbf rate {rate} burst 256k latency 20ms"
            with self.network.inside(place):
                subprocess.run(shape.split(), check=True)


def test_a_source_that_dies_halfway_costs_only_its_own_share():
    size_bytes = 128 * MIB
    with Shaped(8) as cluster:
        wide_job.save(cluster, "tp=4", [0, 1, 2, 3], size_bytes)
        victim = wide_job.bystander(cluster, [0, 1, 2, 3])
        for node in range(8):
            cluster.limit(node, "40mbit")
        rescale = in_background(wide_job.rescale, cluster, "tp=4", [4, 5, 6, 7])

        def halfway():
            operations = cluster.ctl("status", node="n4")["operations"]
            return any(each["moved_bytes"] >= 0.45 * size_bytes for each in operations)

        wait_until(halfway, "45% to move", timeout=120, pause=0.2)
        cluster.stop(victim, signal.SIGKILL)
        result = rescale.result()
        assert victim in result["notes"][0]
        print(f"moved {result['moved_bytes'] / size_bytes:.2f} times the state")
        assert result["moved_bytes"] <= 1.26 * size_bytes
        wide_job.check(cluster, size_bytes)


@pytest.mark.parametrize(("old", "new", "nodes"), [("dp=2", "dp=1", [2]), ("tp=2", "tp=2", [2, 3])])
def test_a_slow_source_is_replaced_by_a_faster_copy(old, new, nodes):
    size_bytes = 96 * MIB
    with Shaped(2 + len(nodes)) as cluster:
        wide_job.save(cluster, old, [0, 1], size_bytes)
        cluster.limit(0, "4mbit")
        result = wide_job.rescale(cluster, new, nodes)
        (note,) = result["notes"]
        assert "node 'n0' is slow: node 'n1'" in note
        print(f"the transfer took {result['transfer_seconds']:.1f} s")
        assert result["moved_bytes"] == size_bytes
        wide_job.check(cluster, size_bytes)


def test_a_slow_source_with_the_only_copy_is_kept():
    size_bytes = 16 * MIB
    with Shaped(3) as cluster:
        wide_job.save(cluster, "tp=2", [0, 1], size_bytes, copies=1)
        cluster.limit(0, "3mbit")  # Its chunks take longer than other calls may.
        result = wide_job.rescale(cluster, "dp=1", [2])
        assert (result["moved_bytes"], result["notes"]) == (size_bytes, [])
        wide_job.check(cluster, size_bytes)


def test_a_source_is_kept_if_its_receiver_has_the_slow_link():
    size_bytes = 128 * MIB
    with Shaped(4) as cluster:
        wide_job.save(cluster, "tp=2", [0, 1], size_bytes)
        cluster.limit(2, "16mbit")
        result = wide_job.rescale(cluster, "tp=2", [2, 3])
        assert (result["moved_bytes"], result["notes"]) == (size_bytes, [])
        wide_job.check(cluster, size_bytes)
