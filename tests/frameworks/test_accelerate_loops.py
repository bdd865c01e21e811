"""What becomes of a script's own loop variables and habits in a job."""

import pytest

from tests.frameworks import accelerate_rig, rig
from tests.frameworks.accelerate_rig import assert_same, interrupt
from tests.frameworks.rig import Crash, Rescale

slow = pytest.mark.slow
python, script, job = accelerate_rig.python, accelerate_rig.script, accelerate_rig.job

BY_STEPS = """
def batches():
    while True:
        yield from loader

stream = batches()
while accelerator.completed_steps < 10:
    train(next(stream))
"""
TEN_STEPS = """
for batch in itertools.islice(itertools.chain(loader, loader, loader), 10):
    train(batch)
"""


def test_a_counter_that_cannot_end_the_loop_is_named_and_the_remedy_goes_on(script, job, tmp_path):
    counting = script("""
        done = 0
        while done < 10:
            for batch in loader:
                train(batch)
                done += 1
                if done >= 10:
                    break
    """)
    interrupt(job, counting, 7)
    output = job.fail(counting)
    assert "training should have ended at" in output
    assert "`done` begins again" in output
    run = job.run(script(BY_STEPS + "accelerator.save_model(model, probe.folder())"))
    assert_same(run, rig.run_unchanged(script(TEN_STEPS), tmp_path / "unchanged", 1))
    assert len(run.values("weights")[10]) == 1


@slow
def test_a_loop_by_completed_steps_needs_no_epochs(script, cluster, tmp_path):
    events = [Rescale(5, "n0:0")]
    with rig.Job(cluster, tmp_path / "job") as job:
        job.run(script(BY_STEPS, 2), events)
        run = job.run(script(BY_STEPS.replace("10", "11"), 2))
    unchanged = script(TEN_STEPS.replace("10", "11"), 2)
    assert_same(run, rig.run_unchanged(unchanged, tmp_path / "unchanged"))


SUMS = """
class Sums(dict):
    state_dict = dict.copy
    load_state_dict = dict.update

sums = Sums(loss=0.0, steps=0)
accelerator.register_for_checkpointing(sums)
for epoch in {epochs}(3):
    sums["loss"] = 0.0
    for batch in loader:
        train(batch)
        if accelerator.sync_gradients:
            sums["loss"] += accelerator.global_loss().item()
            sums["steps"] += 1
            sums["rank"] = accelerator.process_index
    probe.record(epoch, mean=sums["loss"] / 4, steps=sums["steps"], last=len(batch) > 0)
accelerator.end_training()
"""


@slow
def test_epochs_and_registered_sums_give_each_epochs_log_once(script, cluster, tmp_path):
    command = script(SUMS.format(epochs="accelerator.epochs"), 2, 2)
    steady = rig.run_elastic(cluster, command, tmp_path / "steady", [])
    events = [Rescale(4, "n0:0,n1:0-1"), Rescale(6, "n1:0")]
    with rig.Job(cluster, tmp_path / "job") as job:
        job.run(command, events)
        run = job.run(command)
    assert_same(run, steady, "mean", "steps")
    assert [record["world"] for record in run.records if "mean" in record["values"]].count(1) == 2
    assert "began again" not in run.output


@slow
def test_a_failure_in_a_finished_epoch_names_the_remedy(script, job):
    command = script(SUMS.format(epochs="range"))
    interrupt(job, command, 7)
    assert "failed after an epoch that the job had finished" in job.fail(command)
    run = job.run(script(SUMS.format(epochs="accelerator.epochs")))
    assert run.numbers("steps") == {0: 4, 1: 8, 2: 12}


@slow
def test_a_script_that_resumes_from_its_latest_checkpoint_loses_no_epoch(script, job, tmp_path):
    command = script("""
        done = sorted(probe.folder().glob("epoch_*"))
        if done:
            accelerator.load_state(done[-1])
        for epoch in range(len(done), 4):
            for batch in loader:
                train(batch)
            accelerator.save_state(probe.folder() / f"epoch_{epoch}")
    """)
    run = job.run(command, [Crash(11)], {"PTC_SAVE_STEPS": "1"})
    assert_same(run, rig.run_unchanged(command, tmp_path / "unchanged", 1))


@slow
@pytest.mark.parametrize(
    "loss",
    [
        "torch.sum(losses) / 50",
        "torch.nn.functional.cross_entropy(losses, batch[:, 0] % 3 - 1, ignore_index=-1)",
    ],
)
def test_a_loss_that_is_no_mean_over_samples_keeps_its_batches(script, cluster, tmp_path, loss):
    command = script(f"for batch in loader:\n    train(batch, lambda losses: {loss})", 2)
    run = rig.run_elastic(cluster, command, tmp_path / "job", [Rescale(1, "n0:0,n1:0-1")])
    assert_same(run, rig.run_unchanged(command, tmp_path / "unchanged"))


@slow
def test_a_counter_of_batches_may_not_end_training_early_on_fewer_ranks(script, job, cluster):
    cluster.ctl("rescale", job.name, "--devices", "n0:0-1")
    command = script(
        """
        done = accelerator.completed_steps
        for batch in loader:
            train(batch)
            done += 1
            if done >= 4:
                break
        """,
        2,
    )
    interrupt(job, command, 2)
    cluster.ctl("rescale", job.name, "--devices", "n0:0")
    assert "training would end too soon" in job.fail(command)


@slow
def test_a_loop_as_in_run_glue_ends_right_and_can_be_run_again(script, cluster, tmp_path):
    """It has no `accumulate`, counts batches, and computes its warm-up from the ranks."""
    loop = """
        def warm_up(steps):
            return lambda step: min(1, (step + 1) / steps)

        rate = warm_up(5 * accelerator.num_processes)
        scheduler = accelerator.prepare(torch.optim.lr_scheduler.LambdaLR(optimizer, rate))
        accelerator.project_configuration.set_directories(str(probe.folder()))
        accelerator.project_configuration.automatic_checkpoint_naming = True
        max_steps, completed_steps = 3 * len(loader), 0
        for epoch in range(3):
            for index, batch in enumerate(loader):
                step = step_of()
                accelerator.backward(model(batch).mean())
                if index % 1 == 0 or index == len(loader) - 1:
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                    completed_steps += 1
                if accelerator.sync_gradients:
                    probe.record(step, weights=model.module.head.bias.abs().sum().item())
                    probe.gate(step)
                if completed_steps >= max_steps:
                    break
            accelerator.save_state()
        accelerator.save_model(model, probe.folder())
    """
    command = script(loop, 2)
    with rig.Job(cluster, tmp_path / "job") as job:
        run = job.run(command, [Rescale(9, "n0:0")])
        assert_same(run, rig.run_unchanged(command, tmp_path / "unchanged"))
        assert len(list(run.folder.glob("checkpoints/*"))) == 3
        result = run.folder / "model.safetensors"
        weights = result.read_bytes()
        result.unlink()
        assert job.run(command).records == run.records
        assert result.read_bytes() == weights


@slow
@pytest.mark.parametrize(
    "loader",
    [
        "parts.samples(29), 4, True, generator=torch.Generator().manual_seed(4), num_workers=1, "
        "persistent_workers=True",
        "parts.samples(32), batch_sampler=[range(4 * i, 4 * i + 1 + i % 4) for i in range(7)]",
    ],
)
def test_the_training_loader_may_also_be_evaluated(script, cluster, tmp_path, loader):
    loop = """
        for epoch in range(2):
            for batch in loader:
                train(batch)
            losses = []
            for batch in loader:
                with torch.no_grad():
                    losses += accelerator.gather_for_metrics(model(batch).mean(1).tolist())
            if accelerator.is_main_process:
                probe.record(epoch, mean=sum(losses) / len(losses), count=len(losses))
    """
    command = script(loop, 2, loader=loader)
    run = rig.run_elastic(cluster, command, tmp_path / "job", [Rescale(6, "n0:0,n1:0-1")])
    assert_same(run, rig.run_unchanged(command, tmp_path / "unchanged"), "mean", "count")


@slow
def test_a_function_for_each_epoch_that_saves_on_the_main_process_alone(script, cluster, tmp_path):
    """Its counter begins again with each call, and the score that may end it is not carried on."""
    loop = """
        import accelerate.logging, logging
        logger = accelerate.logging.get_logger("script", "INFO")
        logger.logger.addHandler(logging.FileHandler(probe.folder() / "log"))

        def train_epoch(epoch):
            steps = 0
            for batch in loader:
                train(batch)
                steps += 1
                if accelerator.is_main_process and steps == 1:
                    accelerator.save_state(probe.folder() / f"{os.getpid()}_{epoch}_1")
                if steps >= 3:
                    break

        score = 0.0
        for epoch in range(4):
            train_epoch(epoch)
            score = model.module.head.bias.abs().sum().item()
            logger.info(epoch)
            if score > 100:
                break
    """
    command = script(loop, 2)
    with rig.Job(cluster, tmp_path / "job") as job:
        run = job.run(command, [Crash(9)], {"PTC_SAVE_SECONDS": "off"})
    assert_same(run, rig.run_unchanged(command, tmp_path / "unchanged"))
    first = run.records[0]["generation"]
    assert min(one["step"] for one in run.records if one["generation"] > first) == 8
    logged = "".join(line[-1] for line in (run.folder / "log").read_text().splitlines())
    assert logged in ("0123", "01223")  # Rank 0 may end epoch 2 before it learns of the crash.


@slow
def test_a_job_starts_from_imported_weights(script, job, cluster, tmp_path):
    weights = cluster.dir / "data/weights"
    saving = f"{TEN_STEPS}accelerator.save_model(model, '{weights}')"
    rig.run_unchanged(script(saving), tmp_path / "first", 1)
    cluster.ctl("import", job.name, weights)
    loading = (
        f"import safetensors.torch as s\ns.load_model(model.module, '{weights}/model.safetensors')"
    )
    unchanged = rig.run_unchanged(script(loading + TEN_STEPS), tmp_path / "unchanged", 1)
    assert_same(job.run(script(BY_STEPS), [Crash(6)]), unchanged)


def test_outside_a_job_it_is_the_original_with_the_same_additions(script, tmp_path):
    original = script("for _ in range(3):\n  for batch in loader:\n    train(batch)", 1, 2)
    ours = script(SUMS.format(epochs="accelerator.epochs"), 1, 2)
    ours[-1].write_text(ours[-1].read_text().replace('"PTC_JOB" in os.environ', "True"))
    run = rig.run_unchanged(ours, tmp_path / "ours", 1)
    assert_same(run, rig.run_unchanged(original, tmp_path / "original", 1))
    assert run.numbers("steps") == {0: 4, 1: 8, 2: 12}
    assert 2 < run.numbers("mean")[0] < 4
