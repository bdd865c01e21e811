"""The data plane's benchmark runs, on a small state. It checks every load's bytes itself."""

import subprocess
import sys

import pytest

from tests.cluster.harness import ROOT

ROWS = {
    "saves": 2,
    "loads": 6,
    "links": 8,
    "fan_out": 1,
    "loopback": 2,
    "small_tensors": 1,
    "growth": 4,
}


@pytest.mark.parametrize(
    "groups",
    [["saves", "loads"], ["links", "fan_out"], ["loopback", "small_tensors", "growth"]],
    ids="-".join,
)
def test_every_row_is_measured(groups):
    flags = ["--scale=0.0001", "--repetitions=1"]
    command = [sys.executable, "-m", "tests.bench.data_plane", *flags, *groups]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    # Its exit status judges times, which mean nothing at this size.
    assert "Traceback" not in result.stderr
    rows = [line.split("|") for line in result.stdout.splitlines()[4:]]
    if "cannot make shaped links" in rows[0][1]:
        pytest.skip(rows[0][1].strip())
    assert len(rows) == sum(ROWS[group] for group in groups)
    assert all(float(row[4]) > 0 for row in rows)
