"""Shows the training's progress, and keeps the records from which the demo checks it."""

import hashlib
import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor


class Report:
    """Prints losses. Given a folder, it also appends JSON lines to a file of this rank's there."""

    def __init__(self, folder: Path | None) -> None:
        self._path = folder / f"rank-{dist.get_rank()}.jsonl" if folder else None

    def loss(self, step: int, loss: float) -> None:
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.6f}", flush=True)
            self._append(event="step", step=step, loss=loss, time=time.time())

    def state(self, event: str, step: int, owner: Stateful) -> None:
        """Records a digest of every whole tensor and value. All ranks must call it together."""
        if self._path:
            self._append(event=event, step=step, digests=dict(_digests("", owner.state_dict())))

    def _append(self, **record: Any) -> None:
        if self._path:
            with self._path.open("a") as file:
                file.write(json.dumps(record) + "\n")


def _digests(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, entry in value.items():
            yield from _digests(f"{name}/{key}", entry)
    elif isinstance(value, torch.Tensor):
        whole = value.full_tensor() if isinstance(value, DTensor) else value
        yield name, hashlib.sha256(whole.numpy(force=True).tobytes()).hexdigest()
    else:
        yield name, repr(value)
