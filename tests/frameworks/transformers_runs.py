"""Runs scripts/transformers_cases.py unchanged and as a job, and compares all that they report."""

import json

import pytest

from tests.frameworks import rig

PRELOAD = (
    "ptc.integrations.transformers",
    "tests.frameworks.deepspeed_preload",
    "datasets",
    "peft",
    "trl.trainer.sft_trainer",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "bert", "t5")),
)
TIMINGS = ("_runtime", "_per_second", "_time")


def command(python, **choices):
    return [*python, rig.SCRIPTS / "transformers_cases.py", json.dumps(choices)]


def result(run):
    return json.loads((run.folder / "result.json").read_text())


def history(run, without=()):
    return [
        {key: value for key, value in entry.items() if not key.endswith((*TIMINGS, *without))}
        for entry in result(run)["history"]
    ]


def events(run):
    """Rank 0's logs, checkpoints and epochs' ends in order, without those that a crash undid."""
    kept = []
    for record in run.records:
        if record["rank"] == 0 and "starts" in record["values"]:
            kept = [(step, event) for step, event in kept if step <= record["step"]]
        elif "event" in record["values"]:
            kept.append((record["step"], record["values"]["event"]))
    return kept


def assert_same(run, unchanged, *, fillers=False, without=()):
    """With `fillers`, a rank may also run samples that count for nothing."""
    samples, expected = run.samples(), unchanged.samples()
    if fillers:
        samples, expected = ({n: set(ids) for n, ids in one.items()} for one in (samples, expected))
    assert samples and samples == expected, (samples, expected)
    assert run.numbers("epoch") == unchanged.numbers("epoch"), run.numbers("epoch")
    assert events(run) == events(unchanged), (events(run), events(unchanged))
    for entry, wanted in zip(history(run, without), history(unchanged, without), strict=True):
        # A gradient's norm may be far above 1, and is no loss.
        norm = pytest.approx(wanted.pop("grad_norm", 0), rel=1e-4)
        assert entry.pop("grad_norm", 0) == norm, entry
        assert entry == pytest.approx(wanted, rel=0, abs=1e-5), (entry, wanted)
    ours, theirs = result(run), result(unchanged)
    assert ours["train_loss"] == pytest.approx(theirs["train_loss"], rel=0, abs=1e-5)
    assert (ours["best"], ours["memory"]) == (theirs["best"], theirs["memory"]), (ours, theirs)


def compare(cluster, python, folder, events, *, ranks=2, fillers=False, without=(), **choices):
    """Returns the job's run and the unchanged one. The job saves every second step."""
    script = command(python, **choices)
    unchanged = rig.run_unchanged(script, folder / "unchanged", ranks)
    devices = {1: "n0:0", 2: rig.TWO}[ranks]
    variables = {"PTC_SAVE_STEPS": "2"}
    run = rig.run_elastic(
        cluster, script, folder / "job", events, devices, f"dp={ranks}", variables
    )
    assert_same(run, unchanged, fillers=fillers, without=without)
    return run, unchanged
