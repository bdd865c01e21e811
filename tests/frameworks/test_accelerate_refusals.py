"""Scripts that would train differently in a job fail, and are told what to change."""

import pytest

from tests.frameworks import accelerate_rig
from tests.frameworks.accelerate_rig import interrupt

slow = pytest.mark.slow
python, script, job = accelerate_rig.python, accelerate_rig.script, accelerate_rig.job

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
