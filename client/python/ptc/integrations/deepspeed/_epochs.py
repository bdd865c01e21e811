"""Follows the script through its epochs, and finds the job's place among them after a restart.

A restarted script begins its loop again. Each time that it reads a loader is one epoch, and those
that the job has finished are empty.
"""

import collections
from typing import TypedDict

from ptc._errors import Error
from ptc.integrations._feed import Cursor, Pass


class Place(TypedDict):
    """Where a step has ended."""

    cursor: Cursor
    # The original batches that a step had gathered when the cursor's epoch began.
    carried: int
    # By epoch, how often the script has read a loader after it without training.
    idle: dict[int, int]


class Epochs:
    """
    Attributes:
        place: Of the last step.
        pending: The snapshot's place, until the script is back there.
        last: The latest epoch that the script has trained in or skipped.
        open: Whether that epoch has batches left.
        carried: The original batches that a step had gathered when the present epoch began.
    """

    def __init__(self, place: Place | None, step_batches: int) -> None:
        self.place = self.pending = place
        self.last = -1
        self.open = False
        self.carried = 0
        self._step_batches = step_batches
        self._gathered = 0
        self._counted_here = False
        self._idle: collections.Counter[int] = collections.Counter()

    @property
    def first_unfinished(self) -> int:
        """Until the script is back at the snapshot's place; then 0."""
        cursor = self.pending and self.pending["cursor"]
        return cursor["epoch"] + cursor["ended"] if cursor else 0

    @property
    def behind(self) -> bool:
        """Whether the engine is further on than it was when the skipped epoch really ended."""
        if self.pending is None or self.last < 0:
            return False
        return self.last < self.pending["cursor"]["epoch"]

    def skip_finished(self) -> int:
        """For a script that leaves out the finished epochs itself. Returns the first other one."""
        self._counted_here = True
        self.last = max(self.last, self.first_unfinished - 1)
        return self.last + 1

    def number(self, *labels: int | None) -> int:
        """Of the next epoch. The script's own numbers count, in case it leaves some out."""
        known = [] if self._counted_here else [label for label in labels if label is not None]
        return max([self.last + 1, *known])

    def was_idle(self) -> bool:
        """Whether the script did not train on this read when it came here for the first time."""
        if self.pending and self._idle[self.last] < self.pending["idle"].get(self.last, 0):
            self._idle[self.last] += 1
            return True
        return False

    def begin(self, epoch: int) -> Cursor | None:
        """Returns the snapshot's cursor if the script has just reached it."""
        place, self.pending = self.pending, None
        self.carried = self._gathered
        if place:
            self._idle = collections.Counter(place["idle"])
            cursor = place["cursor"]
            if not cursor["ended"]:
                if epoch != cursor["epoch"]:
                    raise Error(
                        f"the job has not finished epoch {cursor['epoch']}, but the script goes on "
                        f"with epoch {epoch}. Loop over ptc.integrations.deepspeed.remaining_epochs"
                    )
                self.carried = place["carried"]
        self._idle[self.last] += 1  # Until it trains.
        return place["cursor"] if place else None

    def completes_step(self, one: Pass) -> bool:
        return one.ends_step and self._gathered + self._batches(one) == self._step_batches

    def count(self, one: Pass) -> None:
        """The engine has trained on `one`."""
        if not self.open:
            self._idle[self.last] -= 1
            self._idle = +self._idle
            self.last = one.cursor["epoch"]
        self.open = not one.ends_epoch
        if self.completes_step(one):
            self.place = Place(cursor=one.cursor, carried=self.carried, idle=dict(self._idle))
        if one.ends_step:
            self._gathered = (self._gathered + self._batches(one)) % self._step_batches

    def _batches(self, one: Pass) -> int:
        return round(one.fill * self._step_batches)
