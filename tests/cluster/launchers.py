"""`ptcctl run` on the nodes of a test's cluster."""

import os
import subprocess

from tests.cluster.harness import PTCCTL, wait_until

# The nodes share this machine's few cores.
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


class Launchers:
    """One for each node. They end with the `with` block, which prints their output if it fails."""

    def __init__(self, cluster, job, command, max_restarts=0):
        self._logs = {node: cluster.dir / f"run-{job}-{node}.txt" for node in cluster.daemons}
        self._processes = {}
        arguments = ["run", job, f"--max-restarts={max_restarts}", "--", *command]
        for node, path in self._logs.items():
            with path.open("w") as log:
                self._processes[node] = subprocess.Popen(
                    [PTCCTL, "--endpoint", cluster.endpoint(node), *arguments],
                    stdout=log,
                    stderr=log,
                    env=os.environ | ENVIRONMENT,
                )

    def wait_until(self, condition, what, timeout=400):
        """Fails as soon as a launcher does."""

        def met():
            statuses = {node: process.poll() for node, process in self._processes.items()}
            assert not any(statuses.values()), f"while waiting for {what}: {statuses}"
            return condition()

        return wait_until(met, what, timeout)

    def wait_for_end(self):
        processes = self._processes.values()
        self.wait_until(lambda: all(p.poll() == 0 for p in processes), "the job to finish")

    def kill(self, node):
        process = self._processes.pop(node)
        process.kill()
        process.wait()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for process in self._processes.values():
            process.terminate()
        for node, process in list(self._processes.items()):
            try:
                process.wait(timeout=60)
            finally:
                self.kill(node)
        for log in self._logs.values() if failure else ():
            print(f"--- {log.name}\n{log.read_text()[-5000:]}")
