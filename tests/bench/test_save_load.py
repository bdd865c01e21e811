"""The save and load benchmark runs, on a small state. It checks every load's bytes itself."""

import json
import subprocess
import sys

from tests.cluster.harness import ROOT


def test_the_benchmark_times_every_operation():
    flags = ["--layers=1", "--width=8", "--repetitions=2", "--json"]
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.bench.save_load", *flags], cwd=ROOT
    )
    result = json.loads(output)
    assert result["tensors"] == 48
    assert {"plain copy", "job.save", "dcp.load, files"} < result["seconds"].keys()
    assert [len(seconds) for seconds in result["seconds"].values()] == [2] * 9
