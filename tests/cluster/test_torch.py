"""Real PyTorch jobs keep their state bit for bit through changing meshes."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait

import ptc
from tests.cluster import torch_rank
from tests.cluster.harness import ROOT, Cluster, free_port
from tests.cluster.launchers import ENVIRONMENT
from tests.cluster.openmp import remove_openmp_files

# Importing PyTorch takes far longer than a rank's work, so ranks are forks of one process.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["ptc.torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"]
)

BY_DP = {"axis": "dp", "dim": 0}
FSDP_SPEC = {
    "layers": {"pattern": r"layers\.(\d+)\.", "count": torch_rank.LAYERS},
    "rules": [
        {"match": r"\.up\.", "split": [{"axis": "tp", "dim": 0}, BY_DP]},
        {"match": r"\.down\.weight", "split": [{"axis": "tp", "dim": 1}, BY_DP]},
        {"match": r"layers\.", "split": [BY_DP]},
        {"match": r"\.table", "split": [{"axis": "tp", "dim": 1}]},
    ],
}


def run_generation(cluster, data_parallel):
    """Returns what each rank saw."""
    shown = cluster.ctl("job", "show", "j")
    rendezvous = cluster.dir / f"rendezvous-{shown['generation']}"
    with ProcessPoolExecutor(len(shown["ranks"]), FORKS) as pool:
        ranks = [
            pool.submit(
                torch_rank.run,
                "j",
                place["rank"],
                cluster.endpoint(place["node"]),
                rendezvous,
                data_parallel,
            )
            for place in shown["ranks"]
        ]
        done, stuck = wait(ranks, timeout=180, return_when=FIRST_EXCEPTION)
        for process in list(pool._processes.values()):
            remove_openmp_files(process.pid)
            if stuck:  # They are waiting for a rank that failed.
                process.kill()
        for rank in done:
            rank.result()
        return [rank.result() for rank in ranks]


def joined(ranks, when):
    values = {}
    for seen in ranks:
        for name, value in seen[when].items():
            assert values.setdefault(name, value) == value, f"the ranks disagree on {name}"
    return values


def take_through(layouts, spec):
    """Trains a step on each (mesh, devices, data_parallel). Returns the rescales' results."""
    rescales = []
    with Cluster(nodes=3) as cluster:
        mesh, devices, data_parallel = layouts[0]
        cluster.create_job("j", mesh, devices, spec)
        old = run_generation(cluster, data_parallel)
        assert {seen["step"] for seen in old} == {None}
        for step, (mesh, devices, data_parallel) in enumerate(layouts[1:], 1):
            saved = joined(old, "saved")
            with ptc.attach("j", read_only=True, endpoint=cluster.endpoint()) as outsider:
                _, whole = outsider.load()
            tensors = {name: value for name, value in saved.items() if isinstance(value, bytes)}
            assert {name: whole[name].tobytes() for name in tensors} == tensors

            rescales.append(cluster.ctl("rescale", "j", "--mesh", mesh, "--devices", devices))
            new = run_generation(cluster, data_parallel)
            assert {seen["step"] for seen in new} == {step}
            assert joined(new, "loaded") == saved, f"on {mesh}"
            assert joined(new, "saved") != saved
            assert [seen["own"].strip() for seen in new] == [
                f"rank {rank} at step {step}" if rank < len(old) else "fresh"
                for rank in range(len(new))
            ]
            old = new
    for rescale in rescales:
        if rescale["exact"]:
            assert rescale["moved_bytes"] == rescale["network_bytes"]
    return rescales


def test_without_a_spec_state_survives_every_kind_of_parallelism():
    rescales = take_through(
        [
            ("dp=2", "n0:0,n1:0", "ddp"),
            ("dp=3", "n0:0,n1:0,n2:0", "fsdp"),
            ("tp=3", "n1:0-1,n2:0", None),
            ("dp=2,tp=2", "n0:0-1,n2:0-1", "fsdp"),
            ("pp=2", "n0:0,n1:0", None),
            ("pp=2,dp=2,tp=2", "n1:0-3,n2:0-3", "fsdp"),
            ("dp=1", "n0:0", None),
        ],
        spec=None,
    )
    onto_new_axes = rescales[1], rescales[3]
    assert [(plan["exact"], plan["network_bytes"]) for plan in onto_new_axes] == [(False, None)] * 2


def test_without_a_spec_the_cuts_of_a_used_axis_are_learned():
    layouts = [("dp=2", "n0:0,n1:0", "fsdp"), ("dp=3", "n0:0,n1:0,n2:0", "fsdp")]
    (rescale,) = take_through(layouts, spec=None)
    assert rescale["exact"] and 0 < rescale["moved_bytes"] < rescale["full_reload_bytes"]


def test_with_a_spec_every_plan_is_exact():
    layouts = [
        ("dp=1", "n0:0", None),
        ("dp=3,tp=2", "n0:0-1,n1:0-1,n2:0-1", "fsdp"),
        ("pp=2,tp=2", "n1:0-1,n2:0-1", None),
        ("pp=3", "n0:0,n1:0,n2:0", None),
    ]
    assert [rescale["exact"] for rescale in take_through(layouts, FSDP_SPEC)] == [True] * 3


def test_a_dcp_script_under_plain_torchrun_resumes_on_fewer_ranks():
    def torchrun(ranks):
        flags = [f"--nproc-per-node={ranks}", f"--master-port={free_port()}"]
        script = ROOT / "tests/cluster/dcp_script.py"
        environment = {"PTC_JOB": "j", "PTC_ENDPOINT": cluster.endpoint(), **ENVIRONMENT}
        command = [sys.executable, "-m", "torch.distributed.run", *flags, script]
        return subprocess.check_output(command, env=os.environ | environment, text=True).split()

    with Cluster() as cluster:
        cluster.create_job("j", "dp=2", "n0:0-1")
        _, _, step, saved = torchrun(2)
        cluster.ctl("rescale", "j", "--devices", "n0:0")
        assert step == "2" and torchrun(1)[:3] == ["2", saved, "4"]
