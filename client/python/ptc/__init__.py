"""Saves and loads a training job's state through the ptcd of its node.

Start with `attach`. `ptc.torch` adds training loops, datasets and checkpoints for PyTorch.
"""

from ptc._arrays import PerRank, Shard
from ptc._errors import Error, Fenced, Full
from ptc._job import Job, attach

__all__ = ["Error", "Fenced", "Full", "Job", "PerRank", "Shard", "attach"]
