"""Accelerate scripts as jobs, beside their runs with the original Accelerator."""

import itertools
import statistics

import pytest
from safetensors.numpy import load_file

from tests.frameworks import rig
from tests.frameworks.accelerate_rig import PRELOAD
from tests.frameworks.rig import Crash, Rescale

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def python():
    with rig.forking_python(*PRELOAD) as python:
        yield python


@pytest.fixture
def script(python):
    """In the style of transformers' examples."""
    return lambda flags: [*python, rig.SCRIPTS / "accelerate_loop.py", *flags.split()]


def assert_same_weights(run, unchanged, folder):
    ours, theirs = (
        load_file(one.folder / folder / "model.safetensors") for one in (run, unchanged)
    )
    for name, expected in theirs.items():
        assert ours[name] == pytest.approx(expected, rel=0, abs=1e-5), (folder, name)


def assert_same(run, unchanged, *names):
    def losses(run):
        return {step: statistics.mean(own) for step, own in run.samples("losses").items()}

    rig.assert_same(run, unchanged, "rate", "norm", "evaluation", *names)
    assert run.numbers("evaluated") == unchanged.numbers("evaluated")
    assert losses(run) == pytest.approx(losses(unchanged), rel=0, abs=1e-5)
    assert_same_weights(run, unchanged, "model")
    largest = [max(map(max, one.values("size").values())) for one in (run, unchanged)]
    assert largest[0] <= largest[1]


@pytest.mark.parametrize(
    "flags",
    [
        "--max-steps 11",
        "--fsdp --accumulation 2 --batch 3 --epochs 4",
        pytest.param("--data stream", marks=slow),
        pytest.param("--fsdp --precision fp16 --batch 1 --samples 7", marks=slow),
        pytest.param("--accumulation 3 --batch 2 --samples 25 --epochs 4 --workers 1", marks=slow),
        pytest.param("--data stateful --loaders dispatch_batches=0", marks=slow),
        pytest.param("--loaders split_batches=1 use_seedable_sampler=1 --batch 8", marks=slow),
        pytest.param("--tokens", marks=slow),
    ],
)
def test_trains_as_the_unchanged_script_on_two_three_and_one_ranks(
    cluster, script, tmp_path, flags
):
    unchanged = rig.run_unchanged(script(flags), tmp_path / "unchanged")
    run = rig.run_elastic(cluster, script(flags), tmp_path / "job", rig.two_three_one(3, 6, 9))
    assert run.sizes() == [2, 3, 3, 1]
    assert_same(run, unchanged, *["scale"] * ("fp16" in flags))


@slow
@pytest.mark.parametrize("flags", ["--zero 1", "--zero 3 --configured --batch 2 --accumulation 2"])
def test_deepspeed_trains_as_in_the_unchanged_script(cluster, tmp_path, flags):
    modules = *PRELOAD, "tests.frameworks.deepspeed_preload"
    with rig.forking_python(*modules, DS_ACCELERATOR="cpu") as python:
        command = [*python, rig.SCRIPTS / "accelerate_loop.py", *flags.split()]
        unchanged = rig.run_unchanged(command, tmp_path / "unchanged")
        run = rig.run_elastic(cluster, command, tmp_path / "job", rig.two_three_one(3, 6, 9))
    assert_same(run, unchanged)


@slow
def test_gpt2_on_padded_texts_of_a_shuffled_stream_has_the_same_losses(cluster, tmp_path):
    modules = *PRELOAD, "transformers.models.gpt2.modeling_gpt2"
    with rig.forking_python(*modules) as python:
        command = [*python, rig.SCRIPTS / "accelerate_gpt2.py"]
        unchanged = rig.run_unchanged(command, tmp_path / "unchanged")
        run = rig.run_elastic(cluster, command, tmp_path / "job", rig.two_three_one(2, 4, 6))
    rig.assert_same(run, unchanged, "loss", "rate")


def test_a_loop_that_does_not_accumulate_goes_on_and_keeps_its_earlier_results(
    cluster, python, tmp_path
):
    command = [*python, rig.SCRIPTS / "accelerate_plain.py"]
    unchanged = rig.run_unchanged([*command, "4"], tmp_path / "unchanged")
    with rig.Job(cluster, tmp_path / "job") as job:
        # The first rescale is at an epoch's end. The finished job then gets one more epoch.
        job.run([*command, "3"], [Rescale(4, "n0:0,n1:0-1"), Rescale(10, "n1:0")])
        run = job.run([*command, "4"])
    assert run.sizes() == [2, 3, 1, 1]
    rig.assert_same(run, unchanged, "loss", "rate")
    assert len(run.values("loss")) == 16
    for epoch in range(4):
        assert_same_weights(run, unchanged, f"epoch_{epoch}")


@pytest.mark.parametrize("ranks", [2, pytest.param(1, marks=slow)])
def test_dropout_goes_on_exactly_after_crashes(cluster, script, tmp_path, ranks):
    command = script(f"--dropout 0.3 --batch {8 // ranks}")
    unchanged = rig.run_unchanged(command, tmp_path / "unchanged", ranks)
    run = rig.run_elastic(
        cluster,
        command,
        tmp_path / "job",
        [Crash(6), Crash(8)][: 3 - ranks],
        f"n0:0-{ranks - 1}",
        f"dp={ranks}",
        {"PTC_SAVE_STEPS": "2" if ranks == 1 else "5"},
    )
    assert_same(run, unchanged)


@slow
def test_a_job_that_began_on_one_rank_keeps_its_short_last_batch(cluster, script, tmp_path):
    command = script("--batch 7")
    unchanged = rig.run_unchanged(command, tmp_path / "unchanged", 1)
    events = [Rescale(3, "n0:0,n1:0-1")]
    run = rig.run_elastic(cluster, command, tmp_path / "job", events, "n0:0", "dp=1")
    assert_same(run, unchanged)


@slow
def test_global_batch_takes_the_place_of_accumulation(cluster, script, tmp_path):
    unchanged = rig.run_unchanged(script("--batch 2 --accumulation 3"), tmp_path / "unchanged")
    command = script("--batch 2 --global-batch 12")
    run = rig.run_elastic(cluster, command, tmp_path / "job", [Rescale(4, "n0:0,n1:0-1")])
    assert_same(run, unchanged)


@slow
def test_a_global_batch_need_not_be_a_multiple_of_anything(cluster, script, tmp_path):
    events = [Rescale(4, "n0:0,n1:0-1")]
    run = rig.run_elastic(cluster, script("--global-batch 13"), tmp_path / "job", events)
    samples = list(run.samples().values())
    assert list(map(len, samples)) == [13, 13, 3] * 3
    for epoch in range(3):
        assert sorted(itertools.chain(*samples[3 * epoch : 3 * epoch + 3])) == list(range(29))
    steady = rig.run_elastic(cluster, script("--global-batch 13"), tmp_path / "steady", [])
    assert_same(run, steady)


@slow
def test_a_job_starts_from_a_checkpoint_that_then_loses_to_its_snapshot(cluster, script, tmp_path):
    first = rig.run_unchanged(script("--checkpoint-steps 5"), tmp_path / "first")
    command = script(f"--epochs 4 --checkpoint-steps 14 --resume {first.folder}/step_5")
    unchanged = rig.run_unchanged(command, tmp_path / "unchanged")
    events = [Rescale(2, "n0:0,n1:0-1"), Rescale(6, "n1:0")]
    with rig.Job(cluster, tmp_path / "job") as job:
        run = job.run(command, events)
    assert min(run.samples()) == 6
    assert_same(run, unchanged)
    assert_same_weights(run, unchanged, "step_14")


def test_the_example_learns(cluster, python, tmp_path):
    run = rig.run_elastic(cluster, [*python, rig.EXAMPLES / "accelerate_train.py"], tmp_path, [])
    assert "step 120: loss" in run.output
    assert float(run.output.partition("epoch 7: accuracy ")[2][:4]) > 0.9
