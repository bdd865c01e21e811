"""DeepSpeed scripts train through rescales and crashes as their unchanged runs do."""

import json
import re

import pytest

from tests.frameworks import rig

BATCH = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2}
EVERY_STEP = {"PTC_SAVE_STEPS": "1"}


@pytest.fixture(scope="module")
def python():
    with rig.forking_python("tests.frameworks.deepspeed_preload", DS_ACCELERATOR="cpu") as command:
        yield command


def script(python, style, stage, batch=BATCH, *arguments, settings=None, **zero):
    sizes = {"reduce_bucket_size": 10**4, "allgather_bucket_size": 10**4}
    config = batch | {
        "zero_optimization": {"stage": stage, **sizes, **zero},
        "gradient_clipping": 0.5,
        **(settings or {}),
    }
    return [*python, rig.SCRIPTS / "deepspeed_train.py", style, json.dumps(config), *arguments]


def losses(run):
    return {step: sum(shares) for step, shares in run.values("share").items()}


def assert_same(run, unchanged):
    rig.assert_same(run, unchanged, "lr", "norm", "samples")
    assert losses(run) == pytest.approx(losses(unchanged), rel=0, abs=1e-5)
    assert largest_batch(run) <= largest_batch(unchanged)


def largest_batch(run):
    return max(max(sizes) for sizes in run.values("size").values())


def test_the_import_is_the_only_change(cluster, python, tmp_path):
    """Epochs of seven passes end in a short one with a repeated sample, and within a step."""
    import torch

    command = script(python, "epochs", 2)
    unchanged = rig.run_unchanged(command, tmp_path / "unchanged")
    with rig.Job(cluster, tmp_path / "elastic") as job:
        run = job.run(command, rig.two_three_one(3, 6, 9))
        shown = job.show()
    assert (shown["state"], shown["latest_step"]) == ("finished", 14)
    assert run.sizes() == [2, 3, 3, 1]
    assert_same(run, unchanged)

    # The skipped epochs have not overwritten their checkpoints.
    for epoch in range(4):
        name = f"checkpoints/epoch{epoch}/mp_rank_00_model_states.pt"
        saved, expected = (
            torch.load(r.folder / name, weights_only=False) for r in (run, unchanged)
        )
        assert saved["global_steps"] == expected["global_steps"]
        torch.testing.assert_close(saved["module"], expected["module"], rtol=0, atol=1e-5)


def test_a_repeating_loader_with_more_ranks_than_samples(cluster, python, tmp_path):
    command = script(python, "repeating", 3, {"train_micro_batch_size_per_gpu": 1})
    unchanged = rig.run_unchanged(command, tmp_path / "unchanged")
    with rig.Job(cluster, tmp_path / "elastic") as job:
        run = job.run(command, rig.two_three_one(2, 4, 7))
        assert job.show()["latest_step"] == 9
    assert run.sizes() == [2, 3, 3, 1]
    assert_same(run, unchanged)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "settings", "zero"),
    [
        (0, {"gradient_allreduce_op": "sum"}, {}),
        (1, {}, {"round_robin_gradients": True}),
        (2, {"zero_force_ds_cpu_optimizer": False}, {"offload_optimizer": {"device": "cpu"}}),
        (3, {}, {"stage3_param_persistence_threshold": 10, "sub_group_size": 100}),
    ],
)
def test_own_loader_and_scheduler_at_every_stage(cluster, python, tmp_path, stage, settings, zero):
    batch = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4}
    command = script(python, "shuffled", stage, batch, settings=settings, **zero)
    unchanged = rig.run_unchanged(command, tmp_path / "unchanged")
    events = rig.two_three_one(2, 4, 5)
    run = rig.run_elastic(cluster, command, tmp_path / "elastic", events, variables=EVERY_STEP)
    assert run.sizes() == [2, 3, 3, 1]
    assert_same(run, unchanged)


@pytest.mark.slow
def test_a_stream_and_a_batch_that_deepspeed_cannot_divide(cluster, python, tmp_path):
    batch = {"train_batch_size": 9, "train_micro_batch_size_per_gpu": 3}
    command = script(python, "streamed", 1, batch)
    unchanged = rig.run_unchanged(command, tmp_path / "unchanged", ranks=1)
    run = rig.run_elastic(cluster, command, tmp_path / "elastic", rig.two_three_one(3, 5, 7))
    assert run.sizes() == [2, 3, 3, 1]
    assert_same(run, unchanged)


@pytest.mark.slow
def test_a_global_batch_that_is_no_multiple_of_the_micro_batch(cluster, python, tmp_path):
    whole = script(python, "skipping", 2, {"train_batch_size": 7})
    unchanged = rig.run_unchanged(whole, tmp_path / "unchanged", ranks=1)
    cut = script(python, "skipping", 2, BATCH | {"train_batch_size": 7})
    run = rig.run_elastic(cluster, cut, tmp_path / "elastic", rig.two_three_one(4, 6, 9))
    assert_same(run, unchanged)
    assert largest_batch(run) == 2


@pytest.mark.slow
def test_a_job_starts_from_a_checkpoint_of_the_engine(cluster, python, tmp_path):
    checkpoints = tmp_path / "first/checkpoints"
    command = script(python, "resumed", 2, BATCH, checkpoints)
    first = rig.run_unchanged(command, tmp_path / "first")
    events = rig.two_three_one(5, 7, 10)
    with rig.Job(cluster, tmp_path / "elastic") as job:
        run = job.run(command, events)
        assert job.show()["latest_step"] == 12
    assert run.sizes() == [2, 3, 3, 1]
    assert run.samples() == {step: ids for step, ids in first.samples().items() if step > 4}
    expected = {step: loss for step, loss in losses(first).items() if step > 4}
    assert losses(run) == pytest.approx(expected, rel=0, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "precision"), [(1, "bf16"), (3, "fp16")])
def test_restarts_on_as_many_ranks_are_exact(cluster, python, tmp_path, stage, precision):
    """With dropout, and with steps that overflow."""
    scale = {"initial_scale_power": 18, "loss_scale_window": 2} if precision == "fp16" else {}
    command = script(python, "dropout", stage, settings={precision: {"enabled": True, **scale}})
    unchanged = rig.run_unchanged(command, tmp_path / "unchanged")
    events = [rig.Rescale(3, "n0:0-1"), rig.Crash(6), rig.Rescale(8, "n1:0-1")]
    run = rig.run_elastic(cluster, command, tmp_path / "elastic", events, variables=EVERY_STEP)
    assert run.sizes() == [2, 2, 2, 2]
    assert run.samples() == unchanged.samples()
    assert run.values("share") == unchanged.values("share")


def test_the_example_learns(cluster, python, tmp_path):
    command = [*python, rig.EXAMPLES / "deepspeed_train.py", "--epochs=2"]
    with rig.Job(cluster, tmp_path, "n0:0", "dp=1") as job:
        output = job.run(command).output
        assert job.show()["latest_step"] == 16
    found = [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", output)]
    assert len(found) == 16
    assert found[-1] < found[0] / 1.5


@pytest.mark.slow
def test_whole_batches_keep_a_loss_over_tokens_and_the_export_opens(cluster, tmp_path):
    import torch
    from transformers import GPT2LMHeadModel

    modules = ("tests.frameworks.deepspeed_preload", "transformers.models.gpt2.modeling_gpt2")
    with rig.forking_python(*modules, DS_ACCELERATOR="cpu") as python:
        command = [*python, rig.SCRIPTS / "deepspeed_gpt2.py"]
        unchanged = rig.run_unchanged(command, tmp_path / "unchanged")
        with rig.Job(cluster, tmp_path / "elastic") as job:
            run = job.run(command, rig.two_three_one(2, 4, 6))
            cluster.ctl("export", job.name, cluster.data / "gpt2", "--prefix", "model.")
    assert run.sizes() == [2, 3, 3, 1]
    assert run.samples() == unchanged.samples()
    assert losses(run) == pytest.approx(losses(unchanged), rel=0, abs=1e-5)
    exported = GPT2LMHeadModel.from_pretrained(cluster.data / "gpt2").state_dict()
    torch.testing.assert_close(exported, torch.load(run.folder / "weights.pt"), rtol=0, atol=0)
