"""Runs the Lightning scripts, and compares what they leave behind."""

import csv
import json

import pytest

from tests.frameworks import rig

THREE = "n0:0,n1:0-1"
ONE = "n1:0"


@pytest.fixture(scope="module")
def script():
    """Gives the command for a script's name, its trainer's arguments and its other options."""
    modules = "lightning", "torchmetrics", "torch._dynamo", "torch.distributed.fsdp", "ptc.torch"
    with rig.forking_python(*modules) as python:

        def command(name, arguments=None, **options):
            path = rig.SCRIPTS / f"lightning_{name}.py"
            return [*python, path, json.dumps(arguments or {}), json.dumps(options)]

        command.python = python
        yield command


def unchanged(command, folder, ranks=2):
    return rig.run_unchanged(command, folder / "unchanged", ranks, {"TORCHELASTIC_RUN_ID": "stock"})


def files(run):
    logs = run.folder / "lightning_logs"
    return sorted(str(p.relative_to(logs)) for p in logs.rglob("*") if ".ckpt/" not in str(p))


def rows(run):
    with open(run.folder / "lightning_logs/version_0/metrics.csv") as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def assert_same_results(run, stock, tolerance=1e-5):
    """The same log, row by row, the same checkpoints, and the same state at the end."""
    for ours, theirs in zip(rows(run), rows(stock), strict=True):
        assert ours == pytest.approx(theirs, rel=0, abs=tolerance), (ours, theirs)
    assert files(run) == files(stock), (files(run), files(stock))
    ours, theirs = run.numbers("end")[0], stock.numbers("end")[0]
    assert ours == pytest.approx(theirs, rel=0, abs=tolerance), (ours, theirs)


def assert_same_samples_but_for_fillers(run, stock):
    ours, theirs = run.samples(), stock.samples()
    assert theirs
    assert {step: set(ids) for step, ids in ours.items()} == {
        step: set(ids) for step, ids in theirs.items()
    }


def largest_batch(run):
    return max(size for sizes in run.values("size").values() for size in sizes)
