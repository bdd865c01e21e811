"""Datasets that are given as a long list of files, as a shell expands a pattern."""

import pytest

from ptc.v1 import scheduler_pb2 as pb
from tests.cluster.harness import Cluster, wait_until
from tests.cluster.model_job import SPEC, Ranks, scheduler, show


def record_bytes(cluster):
    record = cluster.etcd.ctl("get", "/ptcd/ptc/jobs/job", "--print-value-only")
    assert record
    return len(record)


@pytest.mark.parametrize("count", [500, pytest.param(25_000, marks=pytest.mark.stress)])
def test_a_long_list_of_paths_stays_out_of_the_record_and_is_still_shown(count):
    with Cluster(nodes=2, catalog="etcd") as cluster:
        paths = [str(cluster.data / f"a-corpus-of-many-files-{i:06}.jsonl") for i in range(count)]
        for i, path in enumerate(paths):
            with open(path, "w") as file:
                file.write(f'{{"sample": {i}}}\n')
        folder = cluster.data / "durable"
        cluster.create_job("job", "dp=1", "n0:0", SPEC, "--durable", folder)
        before = record_bytes(cluster)
        options = {"paths": paths, "global_batch": 4}
        added = scheduler(cluster).AddDataset(
            pb.AddDatasetRequest(job="job", name="text", options=options)
        )
        assert (added.samples, added.options.paths) == (count, paths)
        assert record_bytes(cluster) - before < 100

        other = scheduler(cluster, "n1")
        states = other.WatchJob(pb.JobRequest(job="job"))
        for job in (next(states), *other.ListJobs(pb.ListJobsRequest()).jobs):
            assert job.datasets[0].options.paths == paths
        states.cancel()

        with Ranks(cluster) as ranks:
            ranks.save(1)
        wait_until(lambda: show(cluster)["durable_step"] == 1, "the snapshot to be durable")
        cluster.ctl("job", "delete", "job")
        restored = cluster.create_job("job", "dp=1", "n1:0", None, "--from", folder)
        assert restored["datasets"][0]["paths"] == show(cluster)["datasets"][0]["paths"] == paths
        assert record_bytes(cluster) < 1000
