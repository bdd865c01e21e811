"""The fault points that other tests rely on to place their faults."""

import signal

import pytest

from tests.cluster.fault_points import Hold, hits
from tests.cluster.harness import Cluster
from tests.cluster.model_job import SPEC, Ranks, shards, show


def test_a_point_holds_its_thread_until_released_and_its_hits_outlive_the_daemon():
    with Cluster(fault_points=True) as cluster:
        cluster.create_job("job", "dp=1", "n0:0", SPEC)
        with Ranks(cluster) as ranks:
            ranks.save(1)
            (job,) = ranks
            with Hold(cluster, "commit.before") as hold:
                job.save(2, shards(job, 2))
                assert hold.wait() == "n0"
                with pytest.raises(TimeoutError):
                    job.wait(2, timeout=0.2)
                assert show(cluster)["latest_step"] == 1
            job.wait(2, timeout=30)
        cluster.stop("n0", signal.SIGKILL)
        assert hits(cluster, "commit.before") == hits(cluster, "save.seal", "n0") == 2
        assert hits(cluster, "rescale.commit") == 0
