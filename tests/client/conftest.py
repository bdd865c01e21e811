"""Fixtures of the Python package's tests."""

import fcntl
import itertools
from pathlib import Path

import pytest

import ptc
from tests.cluster.harness import Cluster


class Jobs:
    """Makes one test's jobs and attachments, on node n0 of a cluster that tests share."""

    _numbers = itertools.count()

    def __init__(self, cluster):
        self.cluster = cluster
        self._names = []
        self._attachments = []

    def create(self, mesh="dp=1", devices="n0:0", spec=None):
        name = f"job{next(self._numbers)}"
        self.cluster.create_job(name, mesh, devices, spec)
        self._names.append(name)
        return name

    def attach(self, name, rank=None):
        """Read-only without a rank."""
        job = ptc.attach(name, rank=rank, read_only=rank is None, endpoint=self.cluster.endpoint())
        self._attachments.append(job)
        return job

    def mapped_blocks(self, process="self"):
        lines = Path(f"/proc/{process}/maps").read_text().splitlines()
        return [line.split()[5] for line in lines if str(self.cluster.shm) in line]

    def loans(self):
        """The blocks that this process has mapped, and that somebody holds a lock on."""
        locked = []
        for path in filter(Path.exists, map(Path, self.mapped_blocks())):
            with path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    locked.append(path)
        return locked

    def close(self):
        for job in self._attachments:
            job.close()
        for name in self._names:
            self.cluster.ctl("job", "delete", name)


@pytest.fixture(scope="module")
def shared_cluster():
    with Cluster(nodes=1, flags=["--memory=256MiB"]) as cluster:
        yield cluster


@pytest.fixture
def jobs(shared_cluster):
    jobs = Jobs(shared_cluster)
    yield jobs
    jobs.close()


@pytest.fixture
def lone_rank(jobs):
    """The only rank of a new job."""
    return jobs.attach(jobs.create(), 0)
