import pytest

from tests.cluster.harness import Cluster


@pytest.fixture(scope="module")
def cluster():
    """Nodes n0 and n1, for `rig.Job`."""
    with Cluster(nodes=2) as cluster:
        yield cluster
