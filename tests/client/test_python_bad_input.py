"""Bad input to the Python package gets an error that names the cause, and changes nothing."""

import copy
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ptc
from ptc import _environment

ONES = np.ones((2, 3), np.float32)


@pytest.fixture(autouse=True)
def _empty_environment(monkeypatch, tmp_path):
    for variable in ("PTC_JOB", "PTC_GENERATION", "RANK"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PTC_ENDPOINT", f"unix:{tmp_path}/absent.sock")


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        ({"rank": 0}, {}, "PTC_JOB"),
        ({"job": "j"}, {}, "set RANK"),
        ({"job": "j"}, {"RANK": "first"}, "RANK must be a whole number.*'first'"),
        ({"job": "j", "rank": 0}, {"PTC_GENERATION": "-1"}, "PTC_GENERATION must be"),
        ({"job": "j", "rank": -1}, {}, "rank must be.*-1"),
        ({"job": "j", "rank": 0, "read_only": True}, {}, "takes no rank"),
        ({"job": "j", "rank": 0, "endpoint": "127.0.0.1:1"}, {}, "must be unix:PATH"),
        ({"job": "j", "rank": 0, "timeout": -1}, {}, "timeout must be"),
        ({"job": "j", "rank": 0, "timeout": None}, {}, "timeout must be"),
        ({"job": "j", "rank": 0}, {}, "cannot reach ptcd at unix:.*absent.sock: No such file"),
    ],
)
def test_attach_names_the_bad_argument(arguments, environment, message, monkeypatch):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(ptc.Error, match=message):
        ptc.attach(**arguments)


def test_attach_names_an_unknown_job_or_rank(jobs):
    with pytest.raises(ptc.Error, match="nobody"):
        jobs.attach("nobody", 0)
    with pytest.raises(ptc.Error, match="rank 5"):
        jobs.attach(jobs.create(), 5)


def test_the_default_endpoint_is_that_of_a_plain_daemon(monkeypatch):
    monkeypatch.delenv("PTC_ENDPOINT")
    monkeypatch.setenv("HOME", "/home/u")
    monkeypatch.setenv("XDG_STATE_HOME", "/state")
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert _environment.socket_path(None) == "/var/lib/ptcd/ptcd.sock"
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert _environment.socket_path(None) == "/state/ptcd/ptcd.sock"
    monkeypatch.delenv("XDG_STATE_HOME")
    assert _environment.socket_path(None) == "/home/u/.local/state/ptcd/ptcd.sock"


@pytest.mark.parametrize(
    ("step", "state", "message"),
    [
        (-1, {"w": ONES}, "step must be.*-1"),
        (2.0, {"w": ONES}, "step must be.*2.0"),
        (1 << 63, {"w": ONES}, "step must be"),
        (0, {"w": ONES}, "steps must rise"),
        (2, [ONES], "maps names to arrays"),
        (2, {3: ONES}, "3 is not"),
        (2, {"w": {"nested": ONES}}, "'w': it is a dict"),
        (2, {"w": np.array(["text"])}, "'w': its dtype, <U4"),
        (2, {"w": np.array([None])}, "'w': its dtype, object"),
        (2, {"w": np.zeros(2, np.complex128)}, "'w': its dtype, complex128"),
        (2, {"w": np.ma.masked_equal([1, 2], 1)}, "'w': a masked array"),
        (2, {"w": ptc.Shard(ONES, (2, 3), dtype="BF16")}, "BF16 needs uint16, not float32"),
        (2, {"w": ptc.Shard(ONES, (2, 3), dtype="float")}, "'float' is none of"),
        (2, {"w": ptc.Shard(ONES, (2, 3), (0, -1))}, r"'w': \[0, -1\] is out of range"),
        (2, {"w": ptc.Shard(ONES, (2, 3.0))}, "'w': 'float' object"),
        (2, {"w": ptc.Shard(ONES, (2, 3), (0, 0), boxes=[])}, "not both"),
        (2, {"w": ptc.Shard(ONES, (2, 3), boxes=[((0, 0), (2, 3))])}, "each box is"),
        (2, {"w": ptc.Shard(ONES, (2, 3), (1, 0))}, "'w'"),
    ],
)
def test_a_bad_save_changes_nothing(lone_rank, step, state, message):
    lone_rank.save(1, {"w": ONES})
    lone_rank.wait(1)
    with pytest.raises(ptc.Error, match=message):
        lone_rank.save(step, state)
    assert lone_rank.load()[0] == 1
    lone_rank.save(2, {"w": 2 * ONES})
    lone_rank.wait(2)
    assert_array_equal(lone_rank.load()[1]["w"], 2 * ONES)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"b": np.zeros((3, 2), np.float32)}, "'b'"),
        ({"b": np.zeros((2, 3), np.float64)}, "'b'"),
        ({"b": np.broadcast_to(np.float32(0), (2, 3))}, "'b': the array is read-only"),
        ({"b": [[0.0] * 3] * 2}, "'b': it is a list"),
        ({"b": np.float32(0)}, "'b': it is a float32"),
        ({"missing": np.zeros(1)}, "'missing'"),
    ],
)
def test_a_bad_load_changes_nothing(lone_rank, bad, message):
    lone_rank.save(1, {"a": ONES, "b": ONES})
    lone_rank.wait(1)
    good = np.zeros_like(ONES)
    with pytest.raises(ptc.Error, match=message):
        lone_rank.load(into={"a": good, **bad})
    assert_array_equal(good, 0)


def test_a_missing_step_is_an_error(lone_rank):
    lone_rank.save(1, {"w": ONES})
    lone_rank.wait(1)
    with pytest.raises(ptc.Error, match="step 7"):
        lone_rank.load(step=7)


def test_a_read_only_attachment_cannot_save_or_take_samples(jobs):
    reader = jobs.attach(jobs.create())
    with pytest.raises(ptc.Error, match="read-only"):
        reader.save(1, {"w": ONES})
    with pytest.raises(ptc.Error, match="read-only"):
        reader.data_dir("text")


def test_data_dir_says_that_there_is_no_mount(lone_rank):
    with pytest.raises(ptc.Error, match="--mount"):
        lone_rank.data_dir("text")


def test_an_attachment_cannot_be_copied_or_used_after_closing(lone_rank):
    with pytest.raises(ptc.Error, match="cannot be copied"):
        copy.deepcopy(lone_rank)
    lone_rank.close()
    with pytest.raises(ptc.Error, match="closed"):
        lone_rank.should_stop(1)
