"""The fixtures in `fixtures/`, which `scripts/make_fixtures.sh` makes with each release's programs.

A release's folder has three archives:

    clients.tar.gz   the source of its Python package and of its C++ client library
    sqlite.tar.gz    all that a cluster on SQLite stored, and `expected.json`
    etcd.tar.gz      the same for a cluster on etcd, without the training jobs

Only the rolling upgrade needs git, from which it builds the release's daemon.
"""

import contextlib
import http.client
import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.cluster.harness import ROOT, Cluster
from tests.cluster.launchers import Launchers

PROGRAMS = Path(__file__).with_name("programs")
RELEASES = sorted(Path(__file__).with_name("fixtures").glob("*"))
NODES = ("n0", "n1")
# The catalog keeps absolute paths. This one leads to the data wherever the cluster is unpacked,
# since its daemons run in the cluster's folder.
DATA = "/proc/self/cwd/data"

needs_fuse = pytest.mark.skipif(
    not os.access("/dev/fuse", os.R_OK | os.W_OK) and "CI" not in os.environ,
    reason="cannot open /dev/fuse",
)


def build_programs(release):
    """The folder with the release's ptcd and ptcctl."""
    script = ROOT / "scripts/build_release.sh"
    return Path(subprocess.check_output([script, release.name], text=True).strip())


def start_nodes(cluster):
    with contextlib.chdir(cluster.dir):
        for node in NODES:
            cluster.start(node, "--memory=64MiB")


def call_etcd(cluster, method, request):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", cluster.etcd.port)) as etcd:
        etcd.request("POST", f"/v3/kv/{method}", json.dumps(request))
        reply = etcd.getresponse()
        assert reply.status == 200, reply.read()
        return json.load(reply)


def unpack(archive, folder):
    """The files get the present time, since a daemon deletes indexes that are old."""
    with tarfile.open(archive) as files:
        for member in files:
            path = folder / member.name
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            path.write_bytes(files.extractfile(member).read())
            path.chmod(member.mode)


def read_expected(folder):
    return json.loads((folder / "expected.json").read_text())


@contextlib.contextmanager
def stored_cluster(release, catalog):
    """Today's daemons on what the release's left, as after an upgrade."""
    with Cluster(nodes=0, catalog=catalog, mount=True) as cluster:
        unpack(release / f"{catalog}.tar.gz", cluster.dir)
        shutil.copytree(cluster.dir / "shm", cluster.shm, dirs_exist_ok=True)
        if cluster.etcd:
            for entry in json.loads((cluster.dir / "etcd.json").read_text()):
                call_etcd(cluster, "put", entry)
        start_nodes(cluster)
        cluster.expected = read_expected(cluster.dir)
        yield cluster


def generate_messages(clients):
    """Completes the Python package among the files in `clients`, and returns its path."""
    package, protos = clients / "client/python", clients / "proto"
    grpc = [f"--plugin=protoc-gen-grpc={shutil.which('grpc_python_plugin')}"]
    for arguments in [
        [f"-I{protos}/ptc/v1", f"--python_out={package}/ptc/_proto", "worker.proto"],
        [f"-I{protos}", f"--python_out={package}", "ptc/v1/dataset.proto"],
        [f"-I{protos}", f"--python_out={package}", "ptc/v1/scheduler.proto"],
        [f"-I{protos}", *grpc, f"--grpc_out={package}", "ptc/v1/scheduler.proto"],
    ]:
        subprocess.run(["protoc", *arguments], check=True)
    return package


def train(cluster, python, job, last_step):
    """Runs `programs/train.py` to that step, and returns its records by "STEP-RANK"."""
    records = cluster.dir / f"records-{job}"
    records.mkdir()
    command = [*python, PROGRAMS / "train.py", records, str(last_step)]
    with Launchers(cluster, job, command) as launchers:
        launchers.wait_for_end()
        assert not any("RuntimeWarning" in launchers.output(node) for node in cluster.daemons)
    found = {path.stem: json.loads(path.read_text()) for path in records.iterdir()}
    shutil.rmtree(records)
    return found


def assert_same_record(record, expected):
    """Sums may round differently on another processor or mesh."""
    assert record["values"] == expected["values"]
    for name, numbers in expected["numbers"].items():
        np.testing.assert_allclose(record["numbers"][name], numbers, 1e-5, 1e-6, err_msg=name)
