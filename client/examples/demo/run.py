"""One job's training: `ptcctl run` on every node, and the records of its workers."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import checks
from checks import Record
from cluster import Cluster

_WORKER = Path(__file__).resolve().with_name("worker.py")


class Run:
    """Starts the launchers, which end with the cluster at the latest."""

    def __init__(self, cluster: Cluster, job: str, last_step: int) -> None:
        self._processes = cluster.processes
        self.records = cluster.folder / f"{job}-records"
        self.records.mkdir()
        cwd = cluster.folder / "workers"
        environment = {"OMP_NUM_THREADS": "1", "TMPDIR": str(cwd)}
        # The nodes are all this machine, which need not have as many GPUs as they claim.
        flags = [f"--steps={last_step}", "--early", "--device=cpu"]
        arguments = ["run", job, "--max-restarts=0", "--", sys.executable, str(_WORKER)]
        self._launchers = [
            self._processes.start(
                f"`ptcctl run {job}` on {node}",
                [*cluster.ptcctl(node), *arguments, self.records, *flags],
                cluster.folder / f"{job}-{node}.log",
                environment,
                cwd,
            )
            for node in cluster.nodes
        ]
        cluster.cleanup.callback(self.stop)

    def wait_for_steps(self, generation: int, count: int) -> None:
        self._processes.wait_until(
            lambda: len(checks.read_steps(self.records, generation)) >= count, f"{count} steps"
        )

    def states(self, event: str, generation: int) -> list[Record]:
        """Waits for the record of each rank that took a step in the generation."""
        ranks = {record["rank"] for record in checks.read_records(self.records, "step", generation)}

        def complete() -> list[Record]:
            records = checks.read_records(self.records, event, generation)
            return records if len(records) == len(ranks) else []

        return self._processes.wait_until(complete, f"the ranks' state when they {event}")

    def wait_for_end(self) -> None:
        self._processes.wait_until(
            lambda: all(launcher.ended() for launcher in self._launchers), "the job to finish", 900
        )

    def stop(self) -> None:
        self._processes.stop(self._launchers)
        for note in self.records.glob("*.pid"):
            # A DataLoader's worker may outlive its rank by a few seconds.
            with contextlib.suppress(OSError):
                while bytes(self.records) in Path(f"/proc/{note.stem}/cmdline").read_bytes():
                    os.kill(int(note.stem), signal.SIGKILL)
                    time.sleep(0.01)
            # The OpenMP runtime of some PyTorch builds removes this only at a normal exit.
            Path(f"/dev/shm/__KMP_REGISTERED_LIB_{note.stem}_{os.getuid()}").unlink(missing_ok=True)
            note.unlink()
