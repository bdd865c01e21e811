"""The catalog on each release of etcd, also when the member that it reaches cannot serve."""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.bench.network import Switch
from tests.cluster.harness import BUILD, PTCD, ROOT, Cluster, CtlError, Etcd, free_port, wait_until
from tests.cluster.model_job import SPEC, Ranks, saved_job

pytestmark = [pytest.mark.stress, pytest.mark.usefixtures("etcd_release")]

MEMBERS = range(3)
NODE = len(MEMBERS)


@contextlib.contextmanager
def member(folder: Path, name: str, client: str, peer: str, *flags: str) -> Iterator[None]:
    command = ["etcd", f"--name={name}", f"--data-dir={folder / name}"]
    command += [f"--listen-client-urls=http://{client}", f"--advertise-client-urls=http://{client}"]
    command += [f"--listen-peer-urls=http://{peer}", f"--initial-advertise-peer-urls=http://{peer}"]
    with (folder / f"{name}.log").open("a") as log:
        process = subprocess.Popen([*command, *flags], stdout=log, stderr=log)
    try:
        yield
    finally:
        process.kill()
        process.wait()


def status(endpoint: str) -> dict:
    """Empty if the member does not answer."""
    command = ["etcdctl", f"--endpoints={endpoint}", "endpoint", "status", "--write-out=json"]
    result = subprocess.run(command, capture_output=True, check=False)
    return json.loads(result.stdout)[0]["Status"] if result.returncode == 0 else {}


@pytest.mark.parametrize("etcd_release", ["newer"], indirect=True)
def test_the_catalogs_own_tests_pass_on_the_newer_etcd() -> None:
    subprocess.run([BUILD / "tests/bin/catalog_test", "--gtest_brief=1"], check=True)


def test_a_node_starts_and_commits_with_a_learner_listed_first() -> None:
    with Cluster(0, "etcd") as cluster:
        voter: Etcd = cluster.etcd
        client, peer = (f"127.0.0.1:{free_port()}" for _ in range(2))
        voter.ctl("member", "add", "learner", "--learner", f"--peer-urls=http://{peer}")
        peers = (
            f"--initial-cluster=default=http://127.0.0.1:{voter.peer_port},learner=http://{peer}"
        )
        with member(
            cluster.dir, "learner", client, peer, peers, "--initial-cluster-state=existing"
        ):
            wait_until(lambda: status(client).get("isLearner"), "the learner to answer", 90)
            cluster.catalog = f"etcd://{client},127.0.0.1:{voter.port}"
            cluster.start("n0")
            saved_job(cluster, "dp=1", "n0:0")
            assert cluster.ctl("job", "show", "job")["latest_step"] == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="namespaces and mounts need root")
def test_a_node_leaves_a_cut_off_member_behind_a_name_with_several_addresses() -> None:
    network = Switch(NODE + 1, "1gbit")
    hosts = [network.address(index) for index in MEMBERS]
    peers = ",".join(f"e{index}=http://{hosts[index]}:2380" for index in MEMBERS)

    def ask(index: int) -> dict:
        with network.inside(NODE):
            return status(f"{hosts[index]}:2379")

    def route_to_others(index: int, verb: str) -> None:
        for other in set(MEMBERS) - {index}:
            with network.inside(index):
                subprocess.run(["ip", "route", verb, "blackhole", hosts[other]], check=True)

    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(Cluster(0))
        keys = cluster.dir / "keys"
        subprocess.run([ROOT / "scripts/make_certificates.sh", keys, "--etcd", "etcd"], check=True)
        server = keys / "etcd/server"
        flags = [f"--initial-cluster={peers}", f"--trusted-ca-file={server}/ca.crt"]
        flags += [f"--cert-file={server}/tls.crt", f"--key-file={server}/tls.key"]
        for index, host in enumerate(hosts):
            # The node uses TLS, since the certificate must fit whichever address it picks.
            listen = f"--listen-client-urls=http://{host}:2379,https://{host}:2381"
            with network.inside(index):
                addresses = (f"{host}:2379", f"{host}:2380")
                stack.enter_context(member(cluster.shm, f"e{index}", *addresses, listen, *flags))
        wait_until(lambda: all(ask(index).get("leader") for index in MEMBERS), "a leader", 90)

        names = cluster.dir / "hosts"
        names.write_text("".join(f"{host} etcd\n" for host in hosts))
        with_names = cluster.dir / "ptcd-with-names"
        with_names.write_text(
            "#!/bin/sh\nexec unshare --mount sh -c "
            f"""'mount --bind {names} /etc/hosts && exec "$0" "$@"' {PTCD} "$@"\n"""
        )
        with_names.chmod(0o755)
        cluster.catalog = "etcd://etcd:2381"
        with network.inside(NODE):
            tls = f"--etcd-tls-dir={keys}/etcd/client"
            cluster.start("n0", tls, f"--token-file={cluster.dir}/token", ptcd=with_names)
        stack.callback(cluster.stop, "n0")
        cluster.create_job("job", "dp=1", "n0:0", SPEC)

        def alive() -> bool:
            with contextlib.suppress(CtlError):
                return cluster.ctl("node", "list")["nodes"][0]["alive"]
            return False

        # Each in turn, so that one of them is the member that the node is using.
        with Ranks(cluster) as ranks:
            for index in MEMBERS:
                route_to_others(index, "add")
                wait_until(lambda i=index: not ask(i).get("leader"), "it to lose its leader")
                ranks.save(index + 1)
                wait_until(alive, "the node to be alive")
                route_to_others(index, "del")
                wait_until(lambda i=index: ask(i).get("leader"), "it to have a leader again", 90)
