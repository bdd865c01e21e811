"""An engine's state comes back bit for bit on other ranks and stages, and exports as weights."""

import itertools
import math

import pytest

from tests.frameworks import rig


@pytest.fixture(scope="module")
def python():
    with rig.forking_python("tests.frameworks.deepspeed_preload", DS_ACCELERATOR="cpu") as command:
        yield command


def train(job, python, turn, steps, cases):
    job.run([*python, rig.SCRIPTS / "deepspeed_state.py", str(turn), str(steps), *cases])


def described(job, turn, moment, rank=0):
    import torch

    return torch.load(job.folder / f"{turn}-{moment}-{rank}.pt")


def assert_equal(found, expected, what):
    import torch

    assert found.keys() == expected.keys(), what
    for name, value in expected.items():
        if isinstance(value, dict):
            assert_equal(found[name], value, f"{what}, {name}")
        elif isinstance(value, torch.Tensor):
            assert found[name].dtype == value.dtype, f"{what}, {name}"
            assert torch.equal(found[name], value), f"{what}, {name}"
        else:
            assert found[name] == value, f"{what}, {name}"


@pytest.mark.parametrize(
    "cases",
    [
        "stage2_fp16 stage3_offload stages",
        pytest.param(
            "stage0 stage0_bf16 stage0_fp16 stage1_bf16 stage2_aligned stage2_offload stage3 "
            "stage3_fp16 stages_bf16",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["some", "others"],
)
def test_the_state_is_the_same_on_other_ranks(cluster, python, tmp_path, cases):
    with rig.Job(cluster, tmp_path) as job:
        train(job, python, 0, 8, cases.split())
        for turn, (ranks, devices) in enumerate([(3, "n0:0,n1:0-1"), (1, "n1:0")], 1):
            cluster.ctl("rescale", job.name, "--mesh", f"dp={ranks}", "--devices", devices)
            train(job, python, turn, 1, cases.split())
    # Ranks 0 and 1 have their own batch statistics again, and the new rank has rank 0's.
    for turn, rank, source in [(1, 0, 0), (1, 1, 1), (1, 2, 0), (2, 0, 0)]:
        expected = described(job, turn - 1, "trained", source)
        assert_equal(described(job, turn, "restored", rank), expected, f"turn {turn}, rank {rank}")
    for case, state in described(job, 0, "trained").items():
        steps, _, skipped = state["steps"]
        assert 0 < skipped < steps if case in ("stage2_fp16", "stage3_fp16") else skipped < steps


def test_an_export_has_the_master_weights_and_starts_another_job(cluster, python, tmp_path):
    import torch
    from safetensors.torch import load_file

    folder = cluster.data / "export"
    with rig.Job(cluster, tmp_path / "first") as job:
        train(job, python, 0, 1, ["model"])
        cluster.ctl("export", job.name, folder, "--prefix", "model.")
    trained = described(job, 0, "trained")["model"]
    weights = {name: trained[name] for name in ("frozen.weight", "frozen.bias", "shift")}
    for name, value in trained.items():
        if name.startswith("trained "):
            weights[name.removeprefix("trained ")] = value[0]
    assert weights["embed.weight"].dtype == torch.float32
    assert_equal(load_file(folder / "model.safetensors"), weights, "the export")

    with rig.Job(cluster, tmp_path / "second") as job:
        cluster.ctl("import", job.name, folder)
        train(job, python, 1, 1, ["model"])
    started = described(job, 1, "restored")["model"]
    assert started["steps"] == (0, 0, 0)
    for name, value in weights.items():
        assert torch.equal(started[name], trained[name]), name
        assert torch.equal(started.get(f"trained {name}", [value])[0], value), name


@pytest.mark.parametrize("shape", [(7,), (3, 4), (1, 5, 1, 2), (2, 3, 4)])
def test_boxes_make_up_every_range_in_order(shape):
    import numpy as np

    from ptc.integrations.deepspeed._spans import boxes

    numbers = np.arange(math.prod(shape)).reshape(shape)
    for start, stop in itertools.combinations_with_replacement(range(numbers.size + 1), 2):
        found = [
            numbers[tuple(slice(at, at + n) for at, n in zip(offset, size, strict=True))]
            for offset, size in boxes(shape, start, stop)
        ]
        assert [n for box in found for n in box.flat] == list(range(start, stop))
        assert len(found) < 2 * len(shape)
