"""Reads a data rank's lines of text from the mount, as batches of bytes."""

import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

# The target of a position that counts for nothing.
IGNORED = -100


class Batch(NamedTuple):
    inputs: torch.Tensor
    targets: torch.Tensor


def read_batches(folder: Path, data_rank: int, data_size: int, context: int) -> Iterator[Batch]:
    """This rank's share of each global batch, from its generation's first step on.

    Rows that count for nothing give all ranks' batches one shape.
    """
    global_batch = json.loads((folder.parent / "meta.json").read_text())["global_batch"]
    share = global_batch // data_size + (data_rank < global_batch % data_size)
    rows = math.ceil(global_batch / data_size)
    samples = _read_samples(folder)
    while lines := list(itertools.islice(samples, share)):
        inputs = torch.zeros(rows, context, dtype=torch.long)
        targets = torch.full_like(inputs, IGNORED)
        for row, line in enumerate(lines):
            tokens = torch.tensor(list(b"\n" + line[:context]))
            inputs[row, : len(tokens) - 1] = tokens[:-1]
            targets[row, : len(tokens) - 1] = tokens[1:]
        yield Batch(inputs, targets)


def _read_samples(folder: Path) -> Iterator[bytes]:
    for part in sorted(folder.glob("step-*.txt")):
        with part.open("rb") as lines:
            yield from lines
