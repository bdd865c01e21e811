"""Starting and stopping the daemon."""

import json
import os
import subprocess

import pytest

from tests.cluster.harness import PTCCTL, PTCD, Cluster, wait_until


@pytest.fixture(scope="module")
def cluster():
    with Cluster(nodes=1) as cluster:
        yield cluster


def test_a_daemon_with_only_a_folder_is_a_cluster_and_sigterm_leaves_no_mount(tmp_path):
    socket = tmp_path / "ptcd.sock"
    with subprocess.Popen([PTCD, "--dir", tmp_path]) as daemon:
        try:
            wait_until(socket.exists, "the socket")
            command = [PTCCTL, "--endpoint", f"unix:{socket}", "node", "list", "--json"]
            (node,) = json.loads(subprocess.check_output(command))["nodes"]
            assert (node["name"], node["alive"]) == (os.uname().nodename, True)
            assert os.path.ismount(tmp_path / "mnt")
            assert (tmp_path / "token").stat().st_mode & 0o77 == 0
        finally:
            daemon.terminate()
    assert daemon.returncode == 0
    assert not socket.exists() and not os.path.ismount(tmp_path / "mnt")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--node=n0", "another ptcd is alive as node 'n0'"),
        ("--node=../x", "../x"),
        ("--dir={dir}/n0", "another ptcd is using"),
        ("--dir={dir}/" + "long" * 30, "choose a shorter --dir"),
        ("--listen={address}", "cannot listen on"),
        ("--listen=7000", "is not HOST:PORT"),
        ("--listen=0.0.0.0:0", "not a loopback address"),
        ("--advertise=0.0.0.0:0", "not a loopback address"),
        ("--admin=no such user", "is not a Unix user"),
        ("--etcd-tls-dir={dir}", "needs --catalog etcd"),
        ("--token-file={dir}/n0.log", "is open to another user"),
        ("--memory=lots", "--memory"),
        ("--catalog=redis://x", "redis://x"),
    ],
)
def test_a_bad_start_says_why_and_disturbs_no_one(cluster, flag, message):
    address = cluster.ctl("node", "list")["nodes"][0]["address"]
    flags = [f"--dir={cluster.dir}/second", f"--catalog={cluster.catalog}", "--node=second"]
    flags += [f"--shm-dir={cluster.shm}/second", "--mount=none"]
    flags.append(flag.format(dir=cluster.dir, address=address))
    result = subprocess.run([PTCD, *flags], capture_output=True, text=True, timeout=30)
    assert result.returncode != 0
    assert message in result.stderr
    assert [(n["name"], n["alive"]) for n in cluster.ctl("node", "list")["nodes"]] == [("n0", True)]
