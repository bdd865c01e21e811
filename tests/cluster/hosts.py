"""Hosts as Debian's installer leaves them: each takes its own name for 127.0.1.1."""

import os
import subprocess

import pytest

from tests.bench.network import Switch
from tests.cluster.harness import PTCCTL, PTCD, Cluster

NODES = ["n0", "n1"]

needs_namespaces = pytest.mark.skipif(
    os.geteuid() != 0 and "CI" not in os.environ, reason="namespaces need root"
)


class Hosts(Cluster):
    """Two nodes, each with its own network, host name and /etc/hosts.

    They share the network of `eth0`. Each also has `nat0`, which leads nowhere.
    """

    def __init__(self):
        super().__init__(nodes=0, flags=["--insecure"])
        self.network = Switch(len(NODES), "10gbit")
        for node in NODES:
            names = [f"{'127.0.1.1' if n == node else self.address(n)} {n}\n" for n in NODES]
            (self.dir / f"{node}.hosts").write_text("".join(["127.0.0.1 localhost\n", *names]))
            self.ip(node, "link add name nat0 up type bridge")
            self.ip(node, "address add 10.0.2.15/24 dev nat0")

    def address(self, node):
        return self.network.address(NODES.index(node))

    def ip(self, node, arguments):
        with self.network.inside(NODES.index(node)):
            subprocess.run(["ip", *arguments.split()], check=True)

    def program(self, node, program):
        """A script that runs the program on that host."""
        script = self.dir / f"{os.path.basename(program)}-on-{node}"
        setup = f'hostname {node} && mount --bind {self.dir}/{node}.hosts /etc/hosts && exec "$@"'
        script.write_text(
            f"#!/bin/sh\nexec unshare --uts --mount sh -c '{setup}' - {program} \"$@\""
        )
        script.chmod(0o755)
        return script

    def start_daemon(self, node, *flags):
        with self.network.inside(NODES.index(node)):
            self.start(node, *flags, ptcd=self.program(node, PTCD))

    def spawn(self, node, program, *arguments, **variables):
        environment = os.environ | {"PTC_ENDPOINT": self.endpoint(node)} | variables
        command = [self.program(node, program), *arguments]
        with self.network.inside(NODES.index(node)):
            return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    def launch(self, node, *command, **variables):
        arguments = ["run", "job", "--max-restarts=0", "--", *command]
        return self.spawn(node, PTCCTL, *arguments, **variables)


def outputs_of(processes):
    """Waits until all have succeeded, and leaves none running."""
    try:
        outputs = [process.communicate(timeout=200)[0].strip() for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return outputs
