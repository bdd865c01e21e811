"""A short run of the fault campaign, and a long one without faults."""

import os
import re
from pathlib import Path

import pytest

from tests.cluster.harness import wait_until
from tests.cluster.model_job import SPEC, Ranks, await_protected, blocks
from tests.faults import campaign
from tests.faults.rig import NODES, Rig

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 and not os.environ.get("CI"), reason="namespaces and mounts need root"
)


@pytest.mark.parametrize(("catalog", "seed"), [("sqlite", 1), ("etcd", 2)])
def test_the_job_survives_faults(catalog, seed):
    assert campaign.run(catalog, 5, seed).total() == 5


def test_many_saves_and_rescales_leave_memory_descriptors_and_the_catalog_flat():
    layouts = [("tp=2", "n0:0,n1:0"), ("dp=2", "n1:0,n2:0"), ("pp=2", "n2:0,n3:0")]
    layouts.append(("dp=1", "n3:0"))

    def measure(rig, step):
        await_protected(rig, step)
        wait_until(lambda: not any(blocks(rig, node) for node in NODES[:3]), "nodes to be freed")
        folders = [Path(f"/proc/{daemon.pid}") for daemon in rig.daemons.values()]
        statuses = "".join((folder / "status").read_text() for folder in folders)
        entries = rig.entries()
        return {
            "heap": sum(map(int, re.findall(r"RssAnon:\s+(\d+)", statuses))) << 10,
            "descriptors": sum(len(os.listdir(folder / "fd")) for folder in folders),
            "blocks": len(blocks(rig, "n3")),
            # The history has a fixed length, which this run does not reach.
            "catalog": sum(len(value) for key, value in entries.items() if "/history/" not in key),
        }

    with Rig("sqlite", rate="10gbit") as rig:
        rig.create_job("job", "dp=1", "n3:0", SPEC, "--copies=2")
        step = 0
        for round_, (mesh, devices) in enumerate(layouts * 42, 1):
            with Ranks(rig) as ranks:
                for step in range(10 * round_ - 9, 10 * round_ + 1):
                    ranks.save(step)
            rig.ctl("rescale", "job", "--mesh", mesh, "--devices", devices)
            # By then the job's record remembers as many request ids as it ever does.
            if round_ == 68:
                early = measure(rig, step)
        late = measure(rig, step)
    assert step == 680 + 1000
    assert late["heap"] < 1.25 * early["heap"], (early, late)
    assert late["descriptors"] <= early["descriptors"] + 16, (early, late)
    assert late["blocks"] <= early["blocks"] + 2, (early, late)
    assert late["catalog"] < 1.1 * early["catalog"], (early, late)
