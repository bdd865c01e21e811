"""Holds daemons at the places that call FaultPoint; see daemon/base/fault_point.h.

with Cluster(2, fault_points=True) as cluster, Hold(cluster, "move.serve") as hold:
    ...                          # Start a rescale.
    source = hold.wait()         # That node is now about to serve a chunk.
    cluster.stop(source, signal.SIGKILL)
"""

from tests.cluster.harness import wait_until


def hits(cluster, point, node="*"):
    """How often the point was reached, also by daemons that have died since."""
    return sum(file.stat().st_size for file in cluster.dir.glob(f"points-{node}/{point}.hits"))


class Hold:
    """Blocks the threads that reach `point` on `nodes`, by default all, until it is released.

    A daemon cannot shut down while it is held, and one that starts again is held again.
    """

    def __init__(self, cluster, point, *nodes):
        self.point = point
        self._folders = {node: cluster.points(node) for node in nodes or cluster.daemons}
        self.arm()

    def arm(self):
        """Holds the nodes again, after `release`."""
        for node in self._folders:
            self._file(node, "armed").touch()

    def _file(self, node, state):
        return self._folders[node] / f"{self.point}.{state}"

    def held(self):
        """The nodes that are blocked at the point."""
        return [node for node in self._folders if self._file(node, "held").exists()]

    def wait(self, timeout=60):
        """Returns a node that is blocked at the point, as soon as there is one."""
        return wait_until(self.held, f"a daemon to reach {self.point}", timeout)[0]

    def release(self, *nodes):
        """Lets those nodes go, by default all."""
        for node in nodes or self._folders:
            # In this order, or the daemon could rename the one to the other in between.
            self._file(node, "armed").unlink(missing_ok=True)
            self._file(node, "held").unlink(missing_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release()
