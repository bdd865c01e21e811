"""Decides after which steps a snapshot is due, the same way on every rank."""

import math
import time

import torch
import torch.distributed as dist

from ptc._errors import Error
from ptc._order import checked


class Policy:
    """Rank 0's clock counts. Its verdict travels during the next step, so that nobody waits."""

    def __init__(self, steps: int | None, seconds: float | None) -> None:
        self._steps = None if steps is None else checked("save_steps", steps, 1)
        if seconds is not None and not (isinstance(seconds, int | float) and seconds >= 0):
            raise Error(f"save_seconds must be None, or 0 or more, not {seconds!r}")
        self._seconds = math.inf if seconds is None else seconds
        self._saved_at = time.monotonic()
        self._overdue = torch.zeros(1, dtype=torch.uint8, device="cpu")
        self._on_its_way: dist.Work | None = None

    def due(self, step: int) -> bool:
        self.settle()
        return bool(self._overdue) or (self._steps is not None and step % self._steps == 0)

    def saved(self) -> None:
        self._saved_at = time.monotonic()

    def look_at_clock(self, group: dist.ProcessGroup) -> None:
        if self._seconds != math.inf:
            self._overdue.fill_(time.monotonic() - self._saved_at >= self._seconds)
            self._on_its_way = dist.broadcast(self._overdue, 0, group, async_op=True)

    def settle(self) -> None:
        if self._on_its_way is not None:
            self._on_its_way.wait()
            self._on_its_way = None
