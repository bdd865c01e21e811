"""`make_fixtures.py SOURCE OUT`: the part of `scripts/make_fixtures.sh` that runs the release.

SOURCE has the release's files. PTC_BUILD_DIR and PYTHONPATH must lead to its programs and package.
"""

import base64
import json
import re
import shutil
import sys
import tarfile
from pathlib import Path

import ptc
from tests.cluster.harness import Cluster, wait_until
from tests.cluster.model_job import Ranks
from tests.compatibility import arrays_job, releases
from tests.frameworks.rig import forking_python

TRAINING_JOBS = {"plain": ("dp=1", "n0:2"), "sharded": ("dp=2", "n0:3,n1:3")}
SAVED_STEP, LAST_STEP = 3, 6


def pack(archive, folder, paths):
    with tarfile.open(archive, "w:gz") as files:
        for path in sorted(paths):
            files.add(path, path.relative_to(folder))


def client_library(source):
    """The files that the C++ client needs without CUDA, found by following its includes."""
    found, queue = set(), [source / "client/cpp/job.h", source / "gpu/without_cuda.cc"]
    while queue:
        path = queue.pop()
        if path.exists() and path not in found:
            found.add(path)
            queue += [source / name for name in re.findall('#include "(.*)"', path.read_text())]
            if path.parent.name != "gpu":
                queue.append(path.with_suffix(".cc"))
    return found


def store_arrays(cluster):
    (cluster.data / "a.jsonl").write_text("".join(f'{{"n": {n**3}}}\n' for n in range(23)))
    (cluster.data / "b.txt").write_text("".join(f"line {n * n}\n" for n in range(70)))
    durable = f"--durable={releases.DATA}/durable"
    cluster.create_job("arrays", "tp=2", "n0:0-1", arrays_job.SPEC, "--copies=2", durable)
    for (name, options), file in zip(
        arrays_job.DATASETS.items(), ["a.jsonl", "b.txt"], strict=True
    ):
        cluster.ctl("dataset", "add", "arrays", name, f"{releases.DATA}/{file}", *options)

    def save(step):
        with Ranks(cluster, "arrays") as ranks:
            for job in ranks:
                job.save(step, arrays_job.part(job, step))
        await_step(cluster, "arrays", step, "protected_step", "durable_step")

    save(1)
    cluster.ctl("rescale", "arrays", "--mesh=dp=3,tp=2", "--devices=n0:4-7,n1:4-5")
    save(arrays_job.STEP)
    # The blocks stay as six ranks saved them, and the bytes that moved get blocks of their own.
    cluster.ctl("rescale", "arrays", "--mesh=dp=2", "--devices=n0:0,n1:0", "--wait-released")
    await_step(cluster, "arrays", arrays_job.STEP, "protected_step")
    return {
        "history": cluster.ctl("job", "history", "arrays"),
        "samples": {
            name: arrays_job.samples(cluster, "arrays", name) for name in arrays_job.DATASETS
        },
    }


def await_step(cluster, job, step, *keys):
    def reached():
        shown = cluster.ctl("job", "show", job)
        return all(shown[key] == step for key in keys)

    wait_until(reached, f"{keys} of {job} to be {step}")


def store_training(cluster):
    """Returns the records of runs that never stop."""
    unbroken = {}
    with forking_python() as python:
        for job, (mesh, devices) in TRAINING_JOBS.items():
            cluster.create_job("unbroken", mesh, devices)
            unbroken[job] = releases.train(cluster, python, "unbroken", LAST_STEP)
            cluster.ctl("job", "delete", "unbroken")
            cluster.create_job(job, mesh, devices, None, "--copies=2")
            releases.train(cluster, python, job, SAVED_STEP)
            await_step(cluster, job, SAVED_STEP, "protected_step")
    return unbroken


def store_cluster(catalog, out):
    with Cluster(nodes=0, catalog=catalog, mount=True) as cluster:
        releases.start_nodes(cluster)
        expected = store_arrays(cluster)
        if not cluster.etcd:
            expected["training"] = store_training(cluster)
        expected["jobs"] = cluster.ctl("job", "list")["jobs"]
        (cluster.dir / "expected.json").write_text(json.dumps(expected))
        for node in releases.NODES:
            assert cluster.stop(node) == 0
        if cluster.etcd:
            everything = base64.b64encode(b"\0").decode()
            reply = releases.call_etcd(
                cluster, "range", {"key": everything, "range_end": everything}
            )
            lasting = [entry for entry in reply["kvs"] if "lease" not in entry]
            entries = [{"key": entry["key"], "value": entry.get("value", "")} for entry in lasting]
            (cluster.dir / "etcd.json").write_text(json.dumps(entries))
        shutil.copytree(cluster.shm, cluster.dir / "shm")
        patterns = ["catalog.db", "catalog.db-wal", "e*.json", "data/**/*", "n?/**/*", "shm/**/*"]
        paths = [path for pattern in patterns for path in cluster.dir.glob(pattern)]
        # Daemons make a new token if they find none.
        files = [path for path in paths if path.is_file() and path.name != "token"]
        pack(out / f"{catalog}.tar.gz", cluster.dir, files)


def main(source, out):
    assert Path(ptc.__file__).is_relative_to(source), f"{ptc.__file__} is not the release's"
    out.mkdir(parents=True, exist_ok=True)
    package = [path for path in source.glob("client/python/**/*.py") if "_pb2" not in path.name]
    protos = [source / f"proto/ptc/v1/{name}.proto" for name in ("worker", "scheduler", "dataset")]
    pack(out / "clients.tar.gz", source, [*package, *protos, *client_library(source)])
    for catalog in ("sqlite", "etcd"):
        store_cluster(catalog, out)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
