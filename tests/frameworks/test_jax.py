"""A JAX loop goes on through rescales and crashes as plain JAX does without them."""

import re
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.frameworks import rig

CASES = rig.SCRIPTS / "jax_cases.py"
ONE = {"devices": "n0:0", "mesh": "dp=1"}


@pytest.fixture(scope="module")
def python():
    with rig.forking_python("ptc.integrations.jax", "optax", "pytest") as command:
        yield command


def test_training_goes_on_through_two_three_and_one_processes(cluster, python, tmp_path):
    command = [*python, rig.SCRIPTS / "jax_train.py"]
    unchanged = rig.run_unchanged(command, tmp_path / "unchanged", ranks=1)
    with rig.Job(cluster, tmp_path / "elastic") as job:
        run = job.run(command, rig.two_three_one(2, 4, 6))
        assert job.show()["latest_step"] == 8
    assert run.sizes() == [2, 3, 3, 1]
    rig.assert_same(run, unchanged, "loss")


@pytest.mark.parametrize("mesh", ["dp", "explicit", pytest.param("tp", marks=pytest.mark.slow)])
def test_every_kind_of_leaf_comes_back(cluster, python, tmp_path, mesh):
    command = [*python, rig.SCRIPTS / "jax_leaves.py", mesh]
    events = [rig.Rescale(2, "n0:0,n1:0-1", "dp=3"), rig.Rescale(3, "n1:0")]
    run = rig.run_elastic(cluster, command, tmp_path, events, mesh="tp=2")
    assert run.values("wrong") == {0: [[]] * 2, 2: [[]] * 3, 3: [[]]}
    assert run.values("own")[2] == [[2, 0], [2, 1], [0, 2]]


def test_what_cannot_be_restored_is_refused(cluster, python, tmp_path):
    with rig.Job(cluster, tmp_path, **ONE) as job:
        assert job.run([*python, CASES, "refusals"]).numbers("refused") == {0: True}
        assert job.run([*python, CASES, "other_state"]).numbers("other_state") == {0: True}


def test_an_array_ahead_of_the_job_is_refused(cluster, python, tmp_path):
    with rig.Job(cluster, tmp_path, **ONE) as job:
        assert "ahead of its first array" in job.fail([*python, CASES, "too_late"])


def test_a_step_without_a_save_does_not_wait_for_the_device(cluster, python, tmp_path):
    run = rig.run_elastic(cluster, [*python, CASES, "busy_device"], tmp_path, [], **ONE)
    assert run.numbers("ready") == {0: False}


def test_an_exception_restarts_the_job_at_once_from_a_save_by_the_clock(cluster, python, tmp_path):
    began = time.monotonic()
    with rig.Job(cluster, tmp_path) as job:
        command = [*python, CASES, "by_the_clock"]
        assert "a fault of the script" in job.fail(command, {"PTC_SAVE_SECONDS": "0"})
        # JAX by itself waits for five minutes for the other process.
        assert time.monotonic() - began < 120
        assert job.run(command).values("start") == {0: [5, 5]}


def test_imported_weights_replace_the_leaves_of_their_names(cluster, python, tmp_path):
    from safetensors.numpy import save_file

    file = cluster.data / "weights.safetensors"
    save_file({"params.w": np.arange(4, dtype=np.float32)}, file)
    with rig.Job(cluster, tmp_path, **ONE) as job:
        cluster.ctl("import", job.name, file)
        run = job.run([*python, CASES, "imported"])
    assert (run.numbers("w"), run.numbers("moment")) == ({0: [0, 1, 2, 3]}, {0: [1, 1]})


def test_the_example_gives_the_same_losses_in_a_job_and_outside(cluster, python, tmp_path):
    arguments = [rig.EXAMPLES / "jax_train.py", "210"]
    without_torch = (
        "import runpy, sys; sys.modules['torch'] = None; del sys.argv[0]; "
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    command = [sys.executable, "-c", without_torch, *arguments]
    outside = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    inside = rig.run_elastic(cluster, [*python, *arguments], tmp_path, []).output
    losses = [[float(x) for x in re.findall(r"loss (\S+)", text)] for text in (outside, inside)]
    assert losses[0][2] < losses[0][0] / 2
    assert losses[1] == pytest.approx(losses[0], abs=2e-4)
