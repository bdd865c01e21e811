"""Counts what a job on many real daemons asks of etcd, beside the simulation of the same job.

Run it from the repository's root: build/venv/bin/python -m tests.bench.control_plane
Each node has one rank. The state is cut over all ranks, and has spare copies.
"""

import argparse
import contextlib
import io
import re
import subprocess
import sys
import time

import numpy as np

from tests.cluster.etcd_traffic import Traffic, await_quiet, read_traffic
from tests.cluster.harness import BUILD, Cluster
from tests.cluster.model_job import Ranks

ROWS = 64
SAVES = 5
# Of a node's bytes for a save, between the fewest nodes and the most.
LIMIT = 1.3


def measure(nodes):
    """Returns the traffic of one save, and the reads during 3 s of waiting for a rank."""
    with contextlib.redirect_stdout(io.StringIO()), Cluster(0, "etcd") as cluster:
        names = [f"ip-10-0-0-{index}.ec2.internal" for index in range(nodes)]
        for name in names:
            cluster.start(name)
        spec = {
            "rules": [{"match": "rows", "split": [{"axis": "dp", "dim": 0}]}],
            "tensors": [{"name": "rows", "dtype": "I64", "shape": [nodes * ROWS]}],
        }
        devices = ",".join(f"{name}:0" for name in names)
        cluster.create_job("job", f"dp={nodes}", devices, spec, "--copies=2")
        state = {"rows": np.zeros(ROWS, np.int64), "bias": np.zeros(2, np.int64)}

        with Ranks(cluster) as ranks:

            def save(step):
                for job in ranks:
                    job.save(step, state)
                ranks[0].wait(step)
                return await_quiet(cluster.etcd)

            before, began = save(1), time.monotonic()
            for step in range(2, 2 + SAVES):
                after = save(step)
            busy_seconds = time.monotonic() - began

            began = time.monotonic()
            for job in ranks[1:]:
                job.save(2 + SAVES, state)
            time.sleep(3)
            waiting = read_traffic(cluster.etcd) - after
            # Leases are renewed all the time, and are no part of a save.
            lease_bytes = waiting.sent_bytes * busy_seconds / (time.monotonic() - began)
            ranks[0].save(2 + SAVES, state)
    total = after - before - Traffic(0, 0, 0, lease_bytes)
    return Traffic(*(each / SAVES for each in total)), waiting.reads


def simulate(nodes):
    command = [BUILD / "tests/bin/ptc_sim_scale", f"--nodes={nodes}", "--ranks=1"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    save, waiting = (
        re.search(rf"^{row} +(\d+) +(\d+) +(\d+) +(\d+)", output, re.MULTILINE).groups()
        for row in ("a save, with its copies", "3 s of waiting for a rank")
    )
    return Traffic(*map(int, save)), int(waiting[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[8, 32, 64])
    print("nodes             reads  writes  events  bytes a node  reads while waiting")
    real_bytes = []
    for nodes in parser.parse_args().nodes:
        results = {"real": measure(nodes), "simulated": simulate(nodes)}
        for kind, (save, waiting) in results.items():
            print(
                f"{nodes:5} {kind:9} {save.reads:7.1f} {save.writes:7.1f} {save.events:7.1f} "
                f"{save.sent_bytes / nodes:13.0f} {waiting:20.0f}",
                flush=True,
            )
        real_bytes.append(results["real"][0].sent_bytes / nodes)
    ratio = max(real_bytes) / min(real_bytes)
    print(f"A node's bytes differ by {ratio:.2f} times; the limit is {LIMIT}.")
    return ratio > LIMIT


if __name__ == "__main__":
    sys.exit(main())
