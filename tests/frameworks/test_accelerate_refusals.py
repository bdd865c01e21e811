"""Scripts that would train differently in a job fail, and are told what to change."""

import textwrap
from types import SimpleNamespace

import pytest

import ptc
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
            "DistributedSampler gives other samples",
            """
            sampler = torch.utils.data.DistributedSampler(range(8))
            for batch in accelerator.prepare(DataLoader(parts.samples(8), 4, sampler=sampler)):
                train(batch)
            """,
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


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("MEGATRON_LM", {"distributed_type": "MEGATRON_LM"}),
        ("XLA", {"distributed_type": "XLA"}),
        ("FSDP1", {"distributed_type": "FSDP"}),
        ("tensor, context", {"parallelism_config": SimpleNamespace(non_data_parallel_size=2)}),
        ("use_stateful_dataloader", {"use_stateful_dataloader": True}),
        (
            "sync_with_dataloader",
            {"gradient_state": SimpleNamespace(num_steps=2, sync_with_dataloader=False)},
        ),
    ],
)
def test_settings_that_a_job_cannot_keep_are_refused(message, changes):
    """Accelerate makes most of these only with a GPU, so a stand-in has its attributes."""
    from accelerate import DistributedType

    from ptc.integrations.accelerate._setup import check_settings

    def check(distributed_type="MULTI_GPU", **changes):
        settings = {
            "distributed_type": DistributedType(distributed_type),
            "is_fsdp2": False,
            "parallelism_config": SimpleNamespace(non_data_parallel_size=1),
            "use_stateful_dataloader": False,
            "gradient_state": SimpleNamespace(num_steps=2, sync_with_dataloader=True),
        }
        check_settings(SimpleNamespace(**settings | changes))

    check("FSDP", is_fsdp2=True)
    with pytest.raises(ptc.Error, match=message):
        check(**changes)


def check_loop(folder, header, condition, *, has_source=True):
    """Runs a loop whose loader checks it as the adapter's does."""
    from tqdm import tqdm

    from ptc.integrations.accelerate._counters import Counters

    def batches():
        counters = Counters(None)
        for _ in range(2):
            yield [0]
            counters.observe(0, None, 1)
            counters.check_bounds()

    source = f"""
        def train(limit=-1, mode="full"):
            {header}
                if {condition}:
                    break
            return i
        last = train()
    """
    file = folder / "script.py"
    if has_source:
        file.write_text(textwrap.dedent(source))
    variables = {"loader": batches(), "tqdm": tqdm}
    exec(compile(textwrap.dedent(source), file, "exec"), variables)
    return variables["last"]


ENUMERATE = "for i, batch in enumerate(tqdm(loader)):"


@pytest.mark.parametrize(
    "condition", ["i == limit", "limit > 0 and i >= limit", "mode == 'quick' and i > 5"]
)
def test_a_limit_on_batches_that_is_off_is_not_refused(tmp_path, condition):
    assert check_loop(tmp_path, ENUMERATE, condition) == 1


def test_a_script_without_source_is_not_refused(tmp_path):
    assert check_loop(tmp_path, ENUMERATE, "i > 5", has_source=False) == 1


@pytest.mark.parametrize(
    ("header", "condition"),
    [
        (ENUMERATE, "i == 5"),
        (ENUMERATE, "mode == 'full' and i > 5"),
        ("bar = tqdm(enumerate(loader))\n            for i, batch in bar:", "i > 5"),
    ],
)
def test_a_limit_on_batches_is_refused(tmp_path, header, condition):
    with pytest.raises(ptc.Error, match="ends training after a number of batches"):
        check_loop(tmp_path, header, condition)
