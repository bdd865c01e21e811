"""A reader in a mount namespace of its own, as in a container, while the daemon restarts."""

import os
import subprocess
import sys

import pytest

from tests.cluster.harness import Cluster
from tests.cluster.hosts import needs_namespaces

READER = """
import sys, ptc
from ptc._parts import Parts
with ptc.attach("job", rank=0) as job:
    folder = job.data_dir("d")
    print("ready", flush=True)
    input()
    try:
        print("seed", Parts(folder, 0, timeout=1).seed)
    except TimeoutError as error:
        print(error)
"""


@needs_namespaces
@pytest.mark.parametrize(("propagation", "said"), [("slave", "seed 7"), ("private", "with rslave")])
def test_a_container_follows_the_new_mount_or_is_told_how_to(propagation, said):
    with Cluster(nodes=0, mount=True) as cluster:
        # systemd shares a host's mounts like this.
        subprocess.run(["mount", "--bind", "--make-shared", cluster.dir, cluster.dir], check=True)
        try:
            cluster.start("n0")
            cluster.create_job("job", "dp=1", "n0:0")
            (cluster.data / "d.txt").write_text("a\nb\n")
            cluster.ctl("dataset", "add", "job", "d", cluster.data, "--global-batch=1", "--seed=7")
            with subprocess.Popen(
                ["unshare", "-m", f"--propagation={propagation}", sys.executable, "-c", READER],
                env=os.environ | {"PTC_ENDPOINT": cluster.endpoint()},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            ) as reader:
                assert reader.stdout.readline() == "ready\n"
                cluster.stop("n0")
                cluster.start("n0")
                assert said in reader.communicate("\n", timeout=60)[0]
        finally:
            subprocess.run(["umount", "--lazy", cluster.dir], check=True)
