"""Programs that were built on a release's clients work with today's daemon."""

import os
import subprocess
import sys

import numpy as np
import pytest

import ptc
from tests.cluster.harness import Cluster
from tests.cluster.launchers import Launchers
from tests.compatibility import releases
from tests.frameworks.rig import forking_python

pytestmark = releases.needs_fuse
COUNTERS = 12
LIBRARIES = [
    "absl_flat_hash_map",
    "absl_flat_hash_set",
    "absl_statusor",
    "absl_str_format",
    "absl_synchronization",
    "absl_time",
    "protobuf",
]
RESCALE = """
import sys
from ptc.v1 import channel, scheduler_pb2 as pb, scheduler_pb2_grpc
scheduler = scheduler_pb2_grpc.SchedulerStub(channel.connect(sys.argv[1]))
scheduler.Rescale(pb.RescaleRequest(job="job", devices="n0:0,n1:0-1"))
"""


@pytest.fixture(scope="module")
def clients(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    releases.unpack(release / "clients.tar.gz", folder)
    return folder


@pytest.fixture(scope="module")
def package(clients):
    path = releases.generate_messages(clients)
    where = [*with_package(path), "-c", "import ptc; print(ptc.__file__)"]
    assert subprocess.check_output(where, text=True).startswith(str(path))
    return path


def with_package(package):
    return ["env", f"PYTHONPATH={package}", sys.executable]


def build_worker(clients):
    """As one file and without optimisation, which takes seconds rather than a minute."""
    subprocess.run(
        ["protoc", "-Iproto", "--cpp_out=.", "ptc/v1/worker.proto"], cwd=clients, check=True
    )
    sources = [*sorted(clients.glob("**/*.cc")), releases.PROGRAMS / "worker.cc"]
    (clients / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in sources))
    flags = subprocess.check_output(["pkg-config", "--libs", *LIBRARIES], text=True).split()
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-DNDEBUG", "-w", "-I."]
    subprocess.run([*compiler, "all.cpp", "-o", "worker", *flags], cwd=clients, check=True)
    return clients / "worker"


def start_line(step, rank, ranks):
    numbers = np.split(np.arange(COUNTERS), ranks)[rank]
    counters = " ".join(map(str, numbers * step))
    samples = " ".join(f"s{(step * COUNTERS + number) % 100}" for number in numbers)
    return f"start {step} rank {rank} counters {counters} samples {samples}"


@pytest.mark.parametrize("language", ["python", "c++"])
def test_a_worker_saves_rescales_loads_and_reads_its_data(clients, package, language):
    if language == "python":
        command = [*with_package(package), releases.PROGRAMS / "worker.py"]
    else:
        command = [build_worker(clients)]
    with Cluster(nodes=2, mount=True) as cluster:
        (cluster.data / "a.txt").write_text("".join(f"s{number}\n" for number in range(100)))
        cluster.create_job("job", "dp=2", "n0:0-1")
        order = [f"--global-batch={COUNTERS}", "--epochs=10000", "--no-shuffle"]
        cluster.ctl("dataset", "add", "job", "lines", cluster.data, *order)
        with Launchers(cluster, "job", command) as launchers:
            launchers.wait_until(lambda: cluster.ctl("job", "show", "job")["latest_step"], "a save")
            subprocess.run([*with_package(package), "-c", RESCALE, cluster.endpoint()], check=True)
            launchers.wait_for_end()
            lines = (launchers.output("n0") + launchers.output("n1")).splitlines()

        (rescale,) = cluster.ctl("job", "history", "job")["operations"]
        assert (rescale["state"], rescale["notes"]) == ("succeeded", [])
        assert {line for line in lines if line.startswith("start")} == {
            *(start_line(0, rank, 2) for rank in range(2)),
            *(start_line(rescale["step"], rank, 3) for rank in range(3)),
        }
        with ptc.attach("job", read_only=True, endpoint=cluster.endpoint()) as reader:
            step, state = reader.load()
        assert step == rescale["step"] + 3
        np.testing.assert_array_equal(state["counters"], np.arange(COUNTERS) * step)


def test_a_training_loop_goes_through_a_rescale(release, package, tmp_path):
    releases.unpack(release / "sqlite.tar.gz", tmp_path)
    unbroken = releases.read_expected(tmp_path)["training"]["plain"]
    with Cluster(nodes=2) as cluster, forking_python(PYTHONPATH=str(package)) as python:
        (tmp_path / "where.py").write_text("import ptc; print(ptc.__file__)")
        where = subprocess.check_output([*python, tmp_path / "where.py"], text=True)
        assert where.startswith(str(package))
        cluster.create_job("job", "dp=2", "n0:0,n1:0")
        records = releases.train(cluster, python, "job", 2)
        cluster.ctl("rescale", "job", "--devices", "n1:1")
        records |= releases.train(cluster, python, "job", 4)
    assert sorted(records) == ["1-0", "1-1", "2-0", "2-1", "3-0", "4-0"]
    for step in range(1, 5):
        releases.assert_same_record(records[f"{step}-0"], unbroken[f"{step}-0"])
