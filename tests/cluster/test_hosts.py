"""Ranks and daemons on different hosts find each other with default settings."""

import sys

import pytest

from tests.cluster.hosts import NODES, Hosts, needs_namespaces, outputs_of

pytestmark = needs_namespaces

SHOW = ["sh", "-c", "echo $MASTER_ADDR $GLOO_SOCKET_IFNAME"]
CHOOSE = """
import os, ptc._gloo
ptc._gloo.choose_interface()
print(os.environ.get("GLOO_SOCKET_IFNAME"))
"""
TRAIN = """
import torch, ptc.torch
with ptc.torch.Training(device="cpu") as training:
    state = {"sum": torch.ones(1)}
    training.restore(state)
    while training.step < 3:
        torch.distributed.all_reduce(state["sum"], group=training.mesh.get_group("dp"))
        training.end_step()
print(state["sum"].item())
"""


@pytest.fixture
def hosts():
    with Hosts() as hosts:
        yield hosts


def create_job(hosts, flag="--listen=0.0.0.0:0"):
    for number, node in enumerate(NODES, 1):
        hosts.start_daemon(node, "--listen=[::]:0", flag.format(number))
    hosts.create_job("job", "dp=2", "n0:0,n1:0")


def add_ipv6(hosts):
    for number, node in enumerate(NODES, 1):
        hosts.ip(node, f"address add fd00::{number}/64 dev eth0 nodad")


def variables_of_torchrun(rank, master="n0"):
    sizes = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    return sizes | {"RANK": str(rank), "MASTER_ADDR": master, "MASTER_PORT": "29500"}


def test_two_hosts_train_under_the_launcher(hosts):
    create_job(hosts)
    launchers = [hosts.launch(node, sys.executable, "-c", TRAIN) for node in NODES]
    assert outputs_of(launchers) == ["8.0", "8.0"]


@pytest.mark.stress
def test_two_hosts_train_under_another_launcher(hosts):
    create_job(hosts)
    workers = [
        hosts.spawn(node, sys.executable, "-c", TRAIN, PTC_JOB="job", **variables_of_torchrun(rank))
        for rank, node in enumerate(NODES)
    ]
    assert outputs_of(workers) == ["8.0", "8.0"]


@pytest.mark.parametrize(
    ("flag", "master"),
    [
        ("--listen=0.0.0.0:0", "10.0.0.1"),
        ("--advertise=10.0.0.{}:0", "10.0.0.1"),
        ("--advertise=[fd00::{}]:0", "fd00::1"),
    ],
)
def test_ranks_meet_on_the_network_of_the_daemons(hosts, flag, master):
    add_ipv6(hosts)
    for node in NODES:
        hosts.ip(node, "route add default dev nat0")
    create_job(hosts, flag)
    assert outputs_of([hosts.launch(node, *SHOW) for node in NODES]) == [f"{master} eth0"] * 2


def test_the_launcher_keeps_the_users_interface(hosts):
    create_job(hosts)
    launchers = [hosts.launch(node, *SHOW, GLOO_SOCKET_IFNAME="nat0") for node in NODES]
    assert outputs_of(launchers) == ["10.0.0.1 nat0"] * 2


def test_the_package_chooses_an_interface_only_where_gloo_would_fail(hosts):
    def chosen(node, master="n0", **variables):
        variables = variables_of_torchrun(0, master) | variables
        return outputs_of([hosts.spawn(node, sys.executable, "-c", CHOOSE, **variables)])[0]

    add_ipv6(hosts)
    assert chosen("n0") == "eth0"
    for node in NODES:
        hosts.ip(node, "route add default dev nat0")
    assert [chosen("n1"), chosen("n1", "fd00::1"), chosen("n0", "10.0.0.1")] == ["eth0"] * 3
    assert chosen("n0") == "nat0"
    assert chosen("n1", GLOO_SOCKET_IFNAME="mine") == "mine"
    assert chosen("n0", LOCAL_WORLD_SIZE="2") == "None"
    (hosts.dir / "n1.hosts").write_text("10.0.0.1 n0\n10.0.0.2 n1\n")
    assert chosen("n1") == "None"
