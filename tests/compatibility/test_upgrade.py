"""A cluster goes from a release's daemons to today's, a node at a time, while a job trains."""

import base64
import itertools
import os
import signal
import sys

import pytest

import ptc
from ptc.v1 import scheduler_pb2 as pb
from tests.cluster.harness import PTCCTL, Cluster
from tests.cluster.launchers import Launchers
from tests.cluster.model_job import SPEC, assert_same, scheduler, show, whole
from tests.cluster.model_worker import read_notes
from tests.compatibility import releases

# The first run builds the release.
pytestmark = [pytest.mark.stress, pytest.mark.timeout(3600)]
NODES = ["n0", "n1", "n2"]
EVERY_NODE = "n0:0,n1:0,n2:0"


class Upgrade:
    def __init__(self, cluster, launchers):
        self.cluster, self.launchers = cluster, launchers
        self.ages = dict.fromkeys(NODES, "old")
        # The age of a rescale's coordinator, a role in it, and the age of a node with that role.
        self.roles = set()

    def coordinator(self):
        reply = releases.call_etcd(
            self.cluster, "range", {"key": "AA==", "range_end": "AA=="}
        )  # All.
        (node,) = (
            base64.b64decode(entry["value"]).decode()
            for entry in reply["kvs"]
            if base64.b64decode(entry["key"]).endswith(b"/coordinator")
        )
        return node

    def train(self):
        """Waits until a new step has been saved, copied and persisted."""
        first = show(self.cluster)["latest_step"] or 0

        def safe():
            job = show(self.cluster)
            return min(job["protected_step"] or 0, job["durable_step"] or 0) > first

        self.launchers.wait_until(safe, "a new step to be safe", 120, pause=0.1)

    def replace(self, node):
        generation = show(self.cluster)["generation"]
        assert self.cluster.stop(node) == 0
        self.cluster.start(node)
        self.ages[node] = "new"
        self.train()
        assert show(self.cluster)["generation"] == generation, "the workers were restarted"

    def rescale(self, mesh, devices, asking):
        before, coordinator = show(self.cluster), self.coordinator()
        done = self.cluster.ctl("rescale", "job", "--mesh", mesh, "--devices", devices, node=asking)
        assert done["notes"] == []
        self.train()
        left = read_notes(self.cluster.dir, "left", before["generation"])
        assert [note["step"] for note in left] == [done["step"]] * len(before["ranks"])
        assert self.loaded_steps() == {done["step"]}
        operation = scheduler(self.cluster).GetOperation(pb.OperationRequest(id=done["operation"]))
        for node in operation.plan.nodes:
            for role, size in ("source", node.send_bytes), ("receiver", node.receive_bytes):
                if size > 0:
                    self.roles.add((self.ages[coordinator], role, self.ages[node.name]))

    def loaded_steps(self):
        generation = show(self.cluster)["generation"]
        return {note["step"] for note in read_notes(self.cluster.dir, "loaded", generation)}

    def crash(self):
        before = show(self.cluster)
        worker = read_notes(self.cluster.dir, "loaded", before["generation"])[0]
        os.kill(worker["pid"], signal.SIGKILL)
        self.launchers.wait_until(
            lambda: show(self.cluster)["generation"] > before["generation"], "a restart", pause=0.1
        )
        self.train()
        (step,) = self.loaded_steps()
        assert step >= before["latest_step"]

    def work_under(self, coordinator, asking):
        """Ends with the job on every node."""
        # A job's only node must become its coordinator, and stays that while it has ranks.
        self.rescale("dp=1", f"{coordinator}:0", asking)
        self.rescale("tp=3", EVERY_NODE, asking)
        self.rescale("pp=3", EVERY_NODE, asking)
        self.crash()
        assert self.coordinator() == coordinator


@pytest.mark.parametrize("clients", ["old", "new"])
def test_a_job_trains_through_a_rolling_upgrade_and_loses_no_step(release, clients, tmp_path):
    programs = releases.build_programs(release)
    command, ptcctl = [sys.executable, "-m", "tests.cluster.model_worker"], PTCCTL
    if clients == "old":
        releases.unpack(release / "clients.tar.gz", tmp_path)
        command = ["env", f"PYTHONPATH={releases.generate_messages(tmp_path)}", *command]
        ptcctl = programs / "ptcctl"

    with Cluster(nodes=0, catalog="etcd") as cluster:
        for node in NODES:
            cluster.start(node, ptcd=programs / "ptcd")
        durable = f"--durable={cluster.data}/durable"
        cluster.create_job("job", "tp=3", EVERY_NODE, SPEC, "--copies=2", durable)
        with Launchers(cluster, "job", [*command, cluster.dir], 1, ptcctl=ptcctl) as launchers:
            upgrade = Upgrade(cluster, launchers)
            upgrade.train()
            # First with one new daemon, and then with one old one.
            for new, old in itertools.pairwise(NODES):
                upgrade.replace(new)
                upgrade.work_under(new, asking=old)
                upgrade.work_under(old, asking=new)
            upgrade.replace(NODES[-1])
            upgrade.rescale("tp=2", "n1:0,n2:0", asking="n0")
            last = show(cluster)["latest_step"] + 3
            (cluster.dir / "last").write_text(str(last))
            launchers.wait_for_end()

        ages = ["old", "new"]
        assert upgrade.roles == set(itertools.product(ages, ["source", "receiver"], ages))
        assert read_notes(cluster.dir, "wrong") == []
        (finished,) = {note["step"] for note in read_notes(cluster.dir, "finished")}
        with ptc.attach("job", read_only=True, endpoint=cluster.endpoint()) as reader:
            step, state = reader.load()
        assert step == finished >= last
        assert_same(state, whole(step))
