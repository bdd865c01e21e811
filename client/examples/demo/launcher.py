"""Starts the ranks of a job's current generation, as a cluster's launcher would on each node."""

import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from cluster import Cluster
from processes import Process


def launch(cluster: Cluster, job: str, script: Sequence[str | Path], cwd: Path) -> list[Process]:
    """Runs a Python script once for each rank, with torchrun's environment."""
    shown = cluster.ctl("job", "show", job)
    nodes = [place["node"] for place in sorted(shown["ranks"], key=lambda place: place["rank"])]
    port = _free_port()
    workers = []
    for rank, node in enumerate(nodes):
        environment = {
            "PTC_JOB": job,
            "PTC_ENDPOINT": cluster.endpoint(node),
            "PTC_GENERATION": shown["generation"],
            "RANK": rank,
            "WORLD_SIZE": len(nodes),
            "LOCAL_RANK": nodes[:rank].count(node),
            "LOCAL_WORLD_SIZE": nodes.count(node),
            "GROUP_RANK": list(dict.fromkeys(nodes)).index(node),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": 1,
            "TMPDIR": cwd,
        }
        workers.append(
            cluster.processes.start(
                f"rank {rank} of job {job} on {node}",
                [sys.executable, *script],
                cluster.folder / f"{job}-{shown['generation']}-{rank}.log",
                {name: str(value) for name, value in environment.items()},
                cwd,
            )
        )
    return workers


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
