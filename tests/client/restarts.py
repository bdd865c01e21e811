"""Restarts a `Training` within one process, and compares it with a run that never stopped."""

import warnings

import pytest
import torch
import torch.distributed as dist

from ptc import _exit
from ptc.torch import Training


@pytest.fixture
def job(jobs, monkeypatch):
    """The name of the job that a `Training` joins."""
    name = jobs.create()
    for variable, value in ("PTC_JOB", name), ("PTC_ENDPOINT", jobs.cluster.endpoint()):
        monkeypatch.setenv(variable, value)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(_exit, "skip_teardown", lambda: None)
    yield name
    if dist.is_initialized():
        dist.destroy_process_group()


def start(**options):
    return Training(device="cpu", **options)


def inputs(step, width=3):
    return (torch.arange(4.0 * width).view(4, width) + step).sin()


def assert_resumes(script, stops=(1, 3, 4, 6)):
    """`script()` makes a state, and a function that takes a step and returns what it saw."""

    def fresh():
        torch.manual_seed(0)
        return script()

    seen = []
    for stop in stops:
        with start() as training:
            state, train = fresh()
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "no rank loads")
                training.restore(state)
            while training.step < stop:
                seen.append(train(training.step))
                training.end_step()
    with start():
        state, train = fresh()
        unbroken = [train(step) for step in range(stops[-1])]
    assert seen == unbroken
    assert unbroken[-1] != unbroken[-2], "the script's result does not depend on its state"


def save_and_restore(saved, fresh):
    """Returns `fresh`, restored from a job that began like it and then came to hold `saved`."""
    with start() as training:
        training.restore(state := fresh())
        state.update(saved)
        training.end_step()
    with start() as training:
        training.restore(state := fresh())
    return state
