"""A job on a real GPU goes through `ptcctl run` and a rescale. The two nodes share the GPU."""

import sys

import pytest
import torch

from tests.cluster.harness import Cluster
from tests.cluster.launchers import Launchers

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")


@pytest.mark.parametrize("early", [[], ["early"]])
def test_a_moved_job_has_the_losses_of_one_that_stayed(early):
    worker = [sys.executable, "-m", "tests.gpu.cuda_worker"]
    with Cluster(nodes=2) as cluster:
        rescaled, unchanged = cluster.dir / "rescaled", cluster.dir / "unchanged"
        cluster.create_job("job", "dp=1", "n0:0")
        with Launchers(cluster, "job", [*worker, rescaled, "100000", *early]) as launchers:

            def train_past(step):
                launchers.wait_until(
                    lambda: (cluster.ctl("job", "show", "job")["latest_step"] or 0) > step, "steps"
                )

            train_past(0)
            train_past(cluster.ctl("rescale", "job", "--devices=n1:0")["step"])
            last = cluster.ctl("rescale", "job", "--devices=none")["step"]
        print(cluster.ctl("job", "history", "job"))

        cluster.create_job("twin", "dp=1", "n0:0")
        with Launchers(cluster, "twin", [*worker, unchanged, str(last)]) as launchers:
            launchers.wait_for_end()
        assert rescaled.read_text() == unchanged.read_text()
        assert len(rescaled.read_text().splitlines()) == last
