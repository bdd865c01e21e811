"""torchtitan's Trainer under real daemons, beside its unchanged run. It needs a newer PyTorch."""

import importlib.util
import json
import math
import os
import re
from pydoc_data.topics import topics

import pytest

from tests.frameworks import rig
from tests.frameworks.rig import Crash, Rescale

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not importlib.util.find_spec("torchtitan"), reason="run scripts/test-frameworks.sh newest"
    ),
]

LOGGED = ("loss", "grad_norm", "lr", "tokens")
THREE = "n0:0,n1:0-1"
# Eight micro-batches, which three ranks do not divide.
FULL = ("--micro-batches=8", "--validation-steps=2", "--checkpoints")


@pytest.fixture(scope="module")
def python():
    path = os.pathsep.join([str(rig.EXAMPLES), str(rig.ROOT), os.environ.get("PYTHONPATH", "")])
    modules = ("torchtitan_cpu", "torchtitan.train", "torchtitan.models.llama3")
    with rig.forking_python(*modules, PYTHONPATH=path, HF_HUB_OFFLINE="1") as command:
        yield command


@pytest.fixture(scope="module")
def recipe(python, tmp_path_factory):
    """The command, with a corpus so small that it repeats, and a tokenizer trained on it."""
    from tokenizers import ByteLevelBPETokenizer

    assets = tmp_path_factory.mktemp("assets")
    paragraphs = [text for topic in topics.values() for text in topic.split("\n\n")]
    paragraphs = [text for text in paragraphs if 60 < len(text) < 200]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(paragraphs, vocab_size=2048, show_progress=False)
    tokenizer.save(str(assets / "tokenizer.json"))
    for name, texts in ("train", paragraphs[:40]), ("short", paragraphs[40:60]):
        lines = (json.dumps({"text": text}) + "\n" for text in texts)
        (assets / f"{name}.jsonl").write_text("".join(lines))
    return [*python, rig.SCRIPTS / "torchtitan_recipe.py", assets]


@pytest.fixture(scope="module")
def unchanged(recipe, tmp_path_factory):
    return rig.run_unchanged([*recipe, *FULL], tmp_path_factory.mktemp("unchanged"))


@pytest.fixture(scope="module")
def rescaled(cluster, recipe, tmp_path_factory):
    """It leaves at steps that validate, and three ranks write the checkpoint of step 6."""
    events = rig.two_three_one(3, 5, 6)
    return rig.run_elastic(cluster, [*recipe, *FULL], tmp_path_factory.mktemp("job"), events)


def read_checkpoint(run, step):
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(run.folder / f"checkpoint/step-{step}", run.folder / "checkpoint.pt")
    return torch.load(run.folder / "checkpoint.pt", weights_only=False)


def assert_same_averages(state, expected):
    import torch

    averages = [name for name in expected["ema"] if name.startswith("state.")]
    assert averages
    for name in averages:
        torch.testing.assert_close(state["ema"][name], expected["ema"][name], rtol=0, atol=1e-4)


def assert_goes_on_after_step_6(run, unchanged):
    assert run.samples() == {step: ids for step, ids in unchanged.samples().items() if step > 6}
    for name in (*LOGGED, "validation"):
        expected = {step: value for step, value in unchanged.numbers(name).items() if step > 6}
        assert run.numbers(name) == pytest.approx(expected, rel=0, abs=1e-5), name


def test_training_goes_on_through_rescales_and_a_crash(rescaled, unchanged):
    assert rescaled.sizes() == [2, 3, 3, 1]
    rig.assert_same(rescaled, unchanged, *LOGGED, "validation")
    assert list(unchanged.numbers("validation")) == [1, 3, 6, 9]
    assert "so they also run 1 of padding" in rescaled.output
    assert "RuntimeWarning" not in rescaled.output


def test_the_last_checkpoint_is_that_of_the_unchanged_run(rescaled, unchanged):
    state, expected = read_checkpoint(rescaled, 10), read_checkpoint(unchanged, 10)
    assert state.keys() == expected.keys()
    for key in "train_state", "lr_scheduler", "dataloader":
        assert state[key] == expected[key]
    assert_same_averages(state, expected)


def test_the_stock_trainer_starts_from_a_jobs_checkpoint(recipe, rescaled, unchanged, tmp_path):
    initial = f"--initial={rescaled.folder}/checkpoint/step-6"
    assert_goes_on_after_step_6(rig.run_unchanged([*recipe, *FULL, initial], tmp_path), unchanged)


def test_a_job_starts_from_a_checkpoint_of_other_ranks(cluster, recipe, unchanged, tmp_path):
    command = [*recipe, *FULL, f"--initial={unchanged.folder}/checkpoint/step-6"]
    run = rig.run_elastic(cluster, command, tmp_path, [Rescale(8, rig.TWO)], "n0:0", "dp=1")
    assert run.sizes() == [1, 2]
    assert_goes_on_after_step_6(run, unchanged)


def test_a_stream_goes_on_with_an_idle_rank_tensor_parallelism_and_a_pipeline(
    cluster, recipe, tmp_path
):
    command = [*recipe, "--data=streamed", "--entry=import", "--validation-steps=1"]
    events = [
        Rescale(2, THREE),
        Rescale(4, rig.TWO, "tp=2"),
        Rescale(6, rig.TWO, "pp=2"),
        Rescale(9, rig.TWO, "dp=2"),
    ]
    run = rig.run_elastic(cluster, command, tmp_path / "job", events)
    rig.assert_same(run, rig.run_unchanged(command, tmp_path / "unchanged"), *LOGGED, "validation")
    assert "pp=1, dp_replicate=1, dp_shard=1, cp=1, tp=2" in run.output
    assert "pp=2, dp_replicate=1, dp_shard=1, cp=1, tp=1" in run.output
    assert all(math.isfinite(loss) for step in run.values("max_loss").values() for loss in step)


def test_data_that_ends_does_so_at_the_same_step_on_more_ranks(cluster, recipe, tmp_path):
    command = [*recipe, "--data=finite", "--micro-batches=3", "--validation-steps=-1", "--steps=99"]
    with rig.Job(cluster, tmp_path / "job", "n0:0", "dp=1") as job:
        run = job.run(command, [Rescale(2, rig.TWO)])
        shown = job.show()
    unchanged = rig.run_unchanged(command, tmp_path / "unchanged", ranks=1)
    rig.assert_same(run, unchanged, *LOGGED, "validation")
    assert 3 < max(unchanged.samples()) < 99
    assert (shown["state"], shown["latest_step"]) == ("finished", max(unchanged.samples()))


def test_replicated_weights_go_on_through_a_crash_and_a_rescale(cluster, recipe, tmp_path):
    command = [*recipe, "--replicas=2", "--micro-batches=6", "--steps=5"]
    run = rig.run_elastic(cluster, command, tmp_path / "job", [Crash(2), Rescale(3, THREE)])
    rig.assert_same(run, rig.run_unchanged(command, tmp_path / "unchanged"), *LOGGED)


def test_a_job_that_begins_as_a_pipeline_goes_on_with_data_ranks(cluster, recipe, tmp_path):
    command = [*recipe, "--pp=2", "--steps=4", "--validation-steps=1"]
    events = [Rescale(2, rig.TWO, "dp=2")]
    run = rig.run_elastic(cluster, command, tmp_path / "job", events, mesh="pp=2")
    rig.assert_same(run, rig.run_unchanged(command, tmp_path / "unchanged"), *LOGGED, "validation")


def test_padding_leaves_a_mixture_of_experts_as_it_is(cluster, recipe, tmp_path):
    command = [*recipe, "--moe", "--micro-batches=3", "--steps=4"]
    events = [Rescale(1, rig.TWO)]
    run = rig.run_elastic(cluster, command, tmp_path / "job", events, "n0:0", "dp=1")
    rig.assert_same(run, rig.run_unchanged(command, tmp_path / "unchanged", ranks=1), *LOGGED)


def test_a_job_starts_from_imported_weights(cluster, recipe, unchanged, tmp_path):
    import torch
    from safetensors.torch import save_file

    state = read_checkpoint(unchanged, 6)
    file = cluster.data / "llama.safetensors"
    save_file({name: value for name, value in state.items() if torch.is_tensor(value)}, file)
    command = [*recipe, "--checkpoints", "--steps=2"]
    with rig.Job(cluster, tmp_path / "job") as job:
        cluster.ctl("import", job.name, file)
        run = job.run(command)
    initial = [f"--initial={unchanged.folder}/checkpoint/step-6", "--model-only"]
    stock = rig.run_unchanged([*command, *initial], tmp_path / "stock")
    rig.assert_same(run, stock, *LOGGED)
    assert_same_averages(read_checkpoint(run, 2), read_checkpoint(stock, 2))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--tp=2", "tensor_parallel_degree=2, but the job begins with tp=1"),
        ("--data=stateless", "the state_dict of StatelessLoader is empty"),
        ("--entry=plain", "an elastic config was passed to a plain Trainer"),
    ],
)
def test_what_would_train_differently_is_refused(cluster, recipe, tmp_path, flag, message):
    with rig.Job(cluster, tmp_path) as job:
        assert message in job.fail([*recipe, flag])


def test_another_size_of_micro_batch_is_refused_and_the_job_can_go_on(cluster, recipe, tmp_path):
    with rig.Job(cluster, tmp_path) as job:
        job.run([*recipe, "--steps=1"])
        output = job.fail([*recipe, "--tokens=64"])
        assert "Set training.num_tokens_per_microbatch_per_dp_rank=32" in output
        cluster.ctl("rescale", job.name, "--devices=n0:0,n1:0", "--mesh=tp=2")
        assert job.run([*recipe, "--steps=2"]).numbers("tokens") == {1: 64, 2: 128}


def test_the_example_learns(cluster, python, tmp_path):
    command = [*python, rig.EXAMPLES / "torchtitan_train.py", "--steps=4", f"--output={tmp_path}"]
    with rig.Job(cluster, tmp_path) as job:
        losses = dict(re.findall(r"step: +(\d+) +loss: +([\d.]+)", job.run(command).output))
        assert job.show()["latest_step"] == 4
    assert float(losses["4"]) < float(losses["1"]) - 0.5
