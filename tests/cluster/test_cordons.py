"""Keeping new work off a node."""

import re
import subprocess

import pytest

from tests.cluster.harness import PTCCTL, Cluster, CtlError
from tests.cluster.model_job import Ranks, await_protected, labelled_blocks, lose, saved_job

REFUSAL = "node 'n1' is cordoned.*ptcctl node uncordon n1"


def cordoned(cluster):
    return [node["name"] for node in cluster.ctl("node", "list")["nodes"] if node["cordoned"]]


def test_a_cordoned_node_keeps_its_jobs_and_takes_no_new_ranks():
    with Cluster(nodes=2, catalog="etcd") as cluster:
        saved_job(cluster, "dp=2", "n0:0,n1:0")
        with pytest.raises(CtlError, match="node 'n9' is unknown"):
            cluster.ctl("node", "cordon", "n9")
        for _ in range(2):
            assert cluster.ctl("node", "cordon", "n1") == {"cordoned": "n1"}
        cluster.stop("n1")
        cluster.start("n1")
        assert cordoned(cluster) == ["n1"]
        for command in (["node", "list"], ["status"]):
            text = subprocess.check_output([PTCCTL, "--endpoint", cluster.endpoint(), *command])
            assert re.search(rb"^n0 +alive .*\nn1 +(alive|silent),cordoned ", text, re.M)

        with pytest.raises(CtlError, match=REFUSAL):
            cluster.create_job("other", "dp=1", "n1:1")
        for flags in ([], ["--dry-run"]):
            with pytest.raises(CtlError, match=REFUSAL):
                cluster.ctl("rescale", "job", "--devices=n0:0,n1:0-1", *flags)
        cluster.ctl("rescale", "job", "--devices=n0:0-1,n1:0")
        with Ranks(cluster) as ranks:
            ranks.check(1)

        assert cluster.ctl("node", "uncordon", "n1") == {"uncordoned": "n1"}
        cluster.create_job("other", "dp=1", "n1:1")


def test_a_drained_node_gets_no_ranks_or_copies_until_it_is_removed():
    with Cluster(nodes=3) as cluster:
        saved_job(cluster, "tp=3", "n0:0,n1:0,n2:0", "--copies=2")
        with pytest.raises(CtlError, match="no mesh for its other devices"):
            cluster.ctl("node", "drain", "n1")
        assert cordoned(cluster) == []

        cluster.ctl("rescale", "job", "--mesh=dp=3", "--devices=n0:0,n1:0,n2:0")
        cluster.ctl("node", "drain", "n1")
        assert cordoned(cluster) == ["n1"]
        with pytest.raises(CtlError, match=REFUSAL):
            cluster.ctl("rescale", "job", "--devices=n0:0,n1:0,n2:0")
        lose(cluster, "n1")
        cluster.start("n1")
        with Ranks(cluster) as ranks:
            ranks.save(2)
        await_protected(cluster, 2)
        assert labelled_blocks(cluster, "n1") == []

        cluster.stop("n1")
        cluster.ctl("node", "remove", "n1")
        cluster.start("n1")
        assert cordoned(cluster) == []
