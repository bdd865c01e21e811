"""Writes short Accelerate scripts that share a model and a loader, and runs them as jobs."""

import textwrap

import pytest

from tests.frameworks import rig

# Accelerate imports the others in every worker, if they are installed.
PRELOAD = (
    "ptc.integrations.accelerate",
    "datasets",
    "deepspeed",
    "torchao",
    "torchdata.stateful_dataloader",
)

# Four steps in an epoch. A test's loop follows it.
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
loader = DataLoader({loader})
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
    with rig.forking_python(*PRELOAD) as python:
        yield python


@pytest.fixture
def script(python, tmp_path):
    def write(loop, ranks=1, accumulation=1, loader=None):
        file = tmp_path / f"script{len(list(tmp_path.glob('*.py')))}.py"
        loader = loader or f"parts.samples(32), {8 // ranks // accumulation}, shuffle=True"
        setup = SETUP.format(loader=loader, accumulation=accumulation)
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
