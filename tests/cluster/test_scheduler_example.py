import subprocess
import sys

from tests.cluster.harness import ROOT, Cluster
from tests.cluster.model_job import SPEC, Ranks

EXAMPLE = ROOT / "client/examples/scheduler"


def test_the_example_replays_its_schedule_over_two_jobs():
    with Cluster(nodes=3) as cluster:
        for step, (job, devices) in enumerate({"a": "n0:0,n1:0", "b": "n2:0-1"}.items(), 1):
            cluster.create_job(job, "dp=2", devices, SPEC, "--copies=2")
            with Ranks(cluster, job) as ranks:
                ranks.save(step)
        command = [sys.executable, EXAMPLE / "replay.py", cluster.endpoint("n1")]
        lines = subprocess.check_output([*command, EXAMPLE / "schedule.json"], text=True)
        assert len(lines.splitlines()) == 6
        assert lines.splitlines()[0].endswith("needs no more: ['n1']")
        for step, (job, nodes) in enumerate({"a": ["n2", "n2"], "b": ["n0", "n1"]}.items(), 1):
            assert [rank["node"] for rank in cluster.ctl("job", "show", job)["ranks"]] == nodes
            with Ranks(cluster, job) as ranks:
                ranks.check(step)
