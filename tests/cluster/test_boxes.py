"""Several boxes of a tensor on one rank, through `Writer` and `Reader`."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.cluster.harness import Cluster
from tests.cluster.launchers import Launchers
from tests.frameworks.rig import forking_python

SCRIPT = Path(__file__).with_name("boxes_script.py")


def test_any_arrangement_of_boxes_is_loaded_into_any_other():
    with Cluster(nodes=2) as cluster, forking_python() as python:
        cluster.create_job("job", "dp=2", "n0:0,n1:0")
        for step, devices in enumerate([None, "n0:0-1,n1:0", "n1:0", "n0:0,n1:0-2"], 1):
            if devices:
                cluster.ctl("rescale", "job", "--devices", devices)
            with Launchers(cluster, "job", [*python, SCRIPT]) as launchers:
                launchers.wait_for_end()

            exported = load_file(cluster.ctl("export", "job", cluster.data / str(step))["path"])
            whole = torch.arange(91.0).view(13, 7) + 100 * step
            assert len(exported) == 6
            for name, tensor in exported.items():
                assert torch.equal(tensor, whole.to(tensor.dtype)), name
