"""What a rescale would change is refused, with the remedy."""

import pytest

import ptc
from tests.frameworks import rig

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def mistakes():
    with rig.forking_python("tests.frameworks.deepspeed_preload", DS_ACCELERATOR="cpu") as python:
        yield [*python, rig.SCRIPTS / "deepspeed_mistakes.py"]


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        ("own_loader", "prepare(engine, your_loader)"),
        ("own_count", "End the loop by engine.global_steps"),
        pytest.param("own_scheduler", "keep(engine, scheduler=scheduler)", marks=slow),
        pytest.param("scheduler_for_each_batch", "only if engine.was_step_applied()", marks=slow),
        pytest.param("other_sampler", "pass sampler=", marks=slow),
        pytest.param("other_batch", "batches of 4, but the config has", marks=slow),
        pytest.param("short_epochs", "leave an epoch early only to end", marks=slow),
        pytest.param("dropped_batch", "for each batch before you fetch the next", marks=slow),
        pytest.param("direct_backward", "call engine.backward(loss)", marks=slow),
        pytest.param("adafactor", "Use an elementwise optimizer", marks=slow),
    ],
)
def test_a_script_is_refused_in_its_first_generation(cluster, mistakes, tmp_path, mistake, remedy):
    with rig.Job(cluster, tmp_path, "n0:0", "dp=1") as job:
        output = job.fail([*mistakes, mistake])
    assert any("ptc.Error" in line and remedy in line for line in output.splitlines()), output


@slow
def test_a_script_that_only_logs_the_steps_is_warned_once(cluster, mistakes, tmp_path):
    with rig.Job(cluster, tmp_path, "n0:0", "dp=1") as job:
        assert job.run([*mistakes, "logged_count"]).output.count("by a count of its own") == 1


@slow
def test_the_last_step_is_saved_only_if_the_script_succeeds(cluster, mistakes, tmp_path):
    with rig.Job(cluster, tmp_path, "n0:0", "dp=1") as job:
        output = job.fail([*mistakes, "gives_up", "1"], {"PTC_SAVE_STEPS": "1"})
        assert "called exit(1)" in output
        assert job.show()["latest_step"] == 2
        assert "count of its own" not in job.run([*mistakes, "gives_up", "0"]).output
        assert job.show()["latest_step"] == 3
        job.run([*mistakes, "destroys_on_exit"])
        assert job.show()["latest_step"] == 4


@slow
def test_a_skipped_epoch_loads_no_older_checkpoint(cluster, mistakes, tmp_path):
    with rig.Job(cluster, tmp_path, "n0:0", "dp=1") as job:
        assert "ended at 4" in job.run([*mistakes, "goes_back", "2"]).output
        assert "ended at 8" in job.run([*mistakes, "goes_back", "3"]).output


@slow
def test_a_schedule_that_follows_the_ranks_is_refused(cluster, mistakes, tmp_path):
    with rig.Job(cluster, tmp_path, "n0:0", "dp=1") as job:
        job.run([*mistakes, "stretched_schedule"])
        cluster.ctl("rescale", job.name, "--mesh", "dp=2", "--devices", rig.TWO)
        output = job.fail([*mistakes, "stretched_schedule"])
    assert "lr_scheduler gives other learning rates on 2 ranks than it did on 1" in output


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "NVMe"),
        ({"zero_optimization": {"stage": 2, "zenflow": {}}}, "zenflow"),
        ({"tensor_parallel": {"autotp_size": 2}}, "autotp_size"),
        ({"expert_parallel": {"enabled": True}}, "expert_parallel"),
        ({"data_efficiency": {"enabled": True}}, "data_efficiency"),
    ],
)
def test_a_feature_is_refused_before_the_job_is_joined(monkeypatch, config, named):
    import torch

    from ptc.integrations.deepspeed import initialize

    monkeypatch.setenv("PTC_JOB", "unused")
    with pytest.raises(ptc.Error, match=named):
        initialize(model=torch.nn.Linear(1, 1), config=config)


@pytest.mark.parametrize("named", ["pipeline", "MoE"])
def test_a_model_that_deepspeed_splits_is_refused(monkeypatch, named):
    import torch
    from deepspeed import PipelineModule
    from deepspeed.moe.layer import MoE

    from ptc.integrations.deepspeed import initialize

    model = object.__new__(PipelineModule if named == "pipeline" else MoE)
    torch.nn.Module.__init__(model)  # Their own constructors need a process group.
    monkeypatch.setenv("PTC_JOB", "unused")
    with pytest.raises(ptc.Error, match=named):
        initialize(model=model, config={"train_batch_size": 1})
