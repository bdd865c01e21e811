"""What becomes of a script's own loop variables and habits: the unchanged result, or an error."""

import textwrap

import pytest

from tests.frameworks import rig
from tests.frameworks.rig import Crash, Rescale

slow = pytest.mark.slow

# Four steps in an epoch. The loops below follow it.
SETUP = """
import itertools, os, torch
from torch.utils.data import DataLoader
from tests.frameworks import probe
from tests.frameworks.scripts import accelerate_parts as parts
if "PTC_JOB" in os.environ:
    from ptc.integrations.accelerate import Accelerator
else:
    from accelerate import Accelerator

accelerator = Accelerator(cpu=True, gradient_accumulation_steps={accumulation})
torch.manual_seed(0)
model = parts.Model()
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
loader = DataLoader(parts.samples(32), 8 // {ranks} // {accumulation}, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
step_of = parts.step_counter(accelerator)

def train(batch, loss_of=torch.mean):
    step = step_of()
    with accelerator.accumulate(model):
        accelerator.backward(loss_of(model(batch)))
        optimizer.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        probe.record(step, weights=sum(one.abs().sum() for one in model.parameters()).item() / 100)
        probe.gate(step)
"""


@pytest.fixture(scope="module")
def python():
    with rig.forking_python("ptc.integrations.accelerate") as python:
        yield python


@pytest.fixture
def script(python, tmp_path):
    def write(loop, ranks=1, accumulation=1):
        file = tmp_path / f"script{len(list(tmp_path.glob('*.py')))}.py"
        setup = SETUP.format(ranks=ranks, accumulation=accumulation)
        file.write_text(setup + textwrap.dedent(loop))
        return [*python, file]

    return write


@pytest.fixture
def job(cluster, tmp_path):
    with rig.Job(cluster, tmp_path / "job", "n0:0", "dp=1") as job:
        yield job


def interrupt(job, command, step):
    """Leaves the job with a snapshot of the step before."""
    (job.folder / f"crash-{step}").touch()
    job.fail(command, {"PTC_SAVE_STEPS": "1"})


def assert_same(run, unchanged, *names):
    rig.assert_same(run, unchanged, "weights", *names, samples=None)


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


AFTER_A_RESTART = {
    "sets the learning rate itself": """
        step = 0
        for batch in loader:
            optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
            train(batch)
            step += 1
    """,
    "save_state would overwrite": """
        step = 0
        for batch in loader:
            train(batch)
            step += 1
            accelerator.save_state(probe.folder() / f"step_{step}")
    """,
    "training should have ended": """
        step, done = 0, False
        for batch in loader:
            train(batch)
            step += 1
            done = step >= 3
            if done:
                break
    """,
    "`patience` was 1 when the job saved": """
        patience = 2
        for batch in loader:
            train(batch)
            patience -= accelerator.completed_steps == 1
            if patience < 0:
                break
    """,
}


@slow
@pytest.mark.parametrize("message", AFTER_A_RESTART)
def test_a_variable_that_began_again_may_not_change_training(script, job, message):
    command = script(AFTER_A_RESTART[message])
    interrupt(job, command, 3)
    assert message in job.fail(command)


def refusal(message, loop, accumulation=1, marks=slow):
    return pytest.param(message, loop, accumulation, id=message, marks=marks)


@pytest.mark.parametrize(
    ("message", "loop", "accumulation"),
    [
        refusal(
            "cannot follow accumulation by hand",
            """
            for index, batch in enumerate(loader):
                accelerator.backward(model(batch).mean())
                if index % 2:
                    optimizer.step()
            """,
            marks=(),
        ),
        refusal(
            "clears or changes gradients that are still being accumulated",
            "for batch in loader:\n    model.zero_grad()\n    train(batch)",
            2,
        ),
        refusal(
            "ends training after a number of batches",
            "stream = iter(loader)\nfor step in range(3):\n    train(next(stream))",
        ),
        refusal(
            "without a new batch", "batch = next(it := iter(loader))\ntrain(batch)\ntrain(batch)"
        ),
        refusal("takes several batches", "it = iter(loader)\nnext(it)\ntrain(next(it))"),
        refusal("not of the training loader", "train(next(iter(DataLoader(parts.samples(4), 4))))"),
        refusal(
            "reads two loaders",
            """
            other = accelerator.prepare(DataLoader(parts.samples(4), 4))
            for one, two in zip(loader, other):
                train(torch.cat([one, two]))
            """,
        ),
        refusal(
            "without accelerator.backward",
            "for batch in loader:\n    model(batch).mean().backward()\n    optimizer.step()",
        ),
        refusal(
            "is a rank's share already",
            """
            import ptc.torch
            from ptc.integrations._worker import job
            accelerator.prepare(ptc.torch.Sampler(job(), 8, global_batch=4).loader(range(8)))
            """,
        ),
    ],
)
def test_what_other_ranks_could_not_repeat_is_refused_at_once(
    script, job, message, loop, accumulation
):
    assert message in job.fail(script(loop, accumulation=accumulation))


@slow
def test_it_is_refused_within_training(script, job):
    command = script("")
    within = "import ptc.torch\ntraining = ptc.torch.Training()\n"
    command[-1].write_text(within + command[-1].read_text())
    assert "ptc.torch.Training" in job.fail(command).rpartition("Error: ")[2]


def test_outside_a_job_it_is_the_original_with_the_same_additions(script, tmp_path):
    original = script("for _ in range(3):\n  for batch in loader:\n    train(batch)", 1, 2)
    ours = script(SUMS.format(epochs="accelerator.epochs"), 1, 2)
    ours[-1].write_text(ours[-1].read_text().replace('"PTC_JOB" in os.environ', "True"))
    run = rig.run_unchanged(ours, tmp_path / "ours", 1)
    assert_same(run, rig.run_unchanged(original, tmp_path / "original", 1))
    assert run.numbers("steps") == {0: 4, 1: 8, 2: 12}
    assert 2 < run.numbers("mean")[0] < 4
