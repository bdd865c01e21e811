"""Runs the manual's snippets on DCP folders."""

import re

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ptc
import ptc.torch
from tests.cluster.harness import ROOT, Cluster

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def state_of(value):
    weight = torch.arange(12.0).reshape(3, 4) * value
    return {"model": {"w": weight, "b": weight[0].bfloat16()}, "schedule": {"epoch": value}}


def test_a_job_starts_from_a_dcp_folder_and_another_is_written_from_its_snapshot(
    tmp_path, monkeypatch
):
    section = (ROOT / "docs" / "checkpoints.md").read_text().split("## DCP folders")[1]
    start, write = re.findall(r"```python\n(.*?)```", section, re.DOTALL)

    def run(snippet, **names):
        state = state_of(0)
        folders = {"old_folder": tmp_path / "old", "new_folder": tmp_path / "new"}
        exec(snippet, {"ptc": ptc, "dcp": dcp, "state": state, **folders, **names})
        return state

    def assert_is(state, value):
        torch.testing.assert_close(state, state_of(value), rtol=0, atol=0)

    dcp.save(state_of(1), checkpoint_id=tmp_path / "old")
    with Cluster() as cluster:
        monkeypatch.setenv("PTC_ENDPOINT", cluster.endpoint())
        cluster.create_job("gpt", "dp=1", "n0:0")
        with ptc.attach("gpt", rank=0) as job:
            assert_is(run(start, job=job), 1)
            dcp.save(state_of(2), storage_writer=ptc.torch.Writer(job, 1))
            job.wait(1)
        with ptc.attach("gpt", rank=0) as job:
            assert_is(run(start, job=job), 2)
            run(write)
    written = state_of(0)
    dcp.load(written, checkpoint_id=tmp_path / "new")
    assert_is(written, 2)
