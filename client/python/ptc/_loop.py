"""Counts a loop's steps, saves when that is due, and stops for a rescale. It knows no framework."""

import dataclasses
import os
import time
from collections.abc import Callable, Mapping
from typing import Self

from ptc import _environment
from ptc._errors import Error
from ptc._job import DEFAULT_TIMEOUT_SECONDS, Job
from ptc._order import checked

# Starts to send rank 0's value to all ranks. The result waits for the value, and returns it.
Broadcast = Callable[[bool], Callable[[], bool]]
# Returns this rank's part of a snapshot, as `Job.save` takes it.
Collect = Callable[[], Mapping[str, object]]

DEFAULT_SAVE_SECONDS = 60.0


@dataclasses.dataclass(frozen=True)
class Policy:
    """A snapshot is due at each multiple of `steps`, and when the last one is `seconds` old."""

    steps: int | None = None
    seconds: float | None = DEFAULT_SAVE_SECONDS

    def __post_init__(self) -> None:
        if self.steps is not None:
            checked("save_steps", self.steps, 1)
        seconds = self.seconds
        if seconds is not None and not (isinstance(seconds, int | float) and seconds >= 0):
            raise Error(f"save_seconds must be None, or 0 or more, not {seconds!r}")

    @classmethod
    def from_environment(cls) -> Self:
        """For scripts that have no argument for it: PTC_SAVE_STEPS and PTC_SAVE_SECONDS."""
        steps = _environment.number("PTC_SAVE_STEPS") or None
        text = os.environ.get("PTC_SAVE_SECONDS", "").strip().lower()
        if text == "off":
            return cls(steps, None)
        try:
            return cls(steps, float(text or DEFAULT_SAVE_SECONDS))
        except (ValueError, Error):
            raise Error(f"PTC_SAVE_SECONDS must be 'off', or 0 or more, not {text!r}") from None


class Loop:
    """One rank's progress. Every rank makes the same calls, and gets the same answers.

    The age of a snapshot is judged by rank 0's clock. Its verdict travels during the next step, so
    that no rank waits for another.

    Attributes:
        step: The number of global batches consumed.
        saved_step: The last step that the job has in full, as far as this rank knows.
    """

    def __init__(
        self,
        job: Job,
        policy: Policy,
        broadcast: Broadcast,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        self._job = job
        self._policy = policy
        self._broadcast = broadcast
        self._timeout = timeout
        self._verdict: Callable[[], bool] | None = None
        self.begin(0, saved=False)

    def begin(self, step: int, *, saved: bool) -> None:
        """Goes on from `step`. `saved` says whether the job has a whole snapshot of it."""
        self.step = step
        self.saved_step = step if saved else None
        self._saved_at = time.monotonic()

    @property
    def unsaved(self) -> bool:
        """Whether a step has been made since the last snapshot."""
        return self.step > (self.saved_step or 0)

    def end_step(self, collect: Collect, *, save: bool = False) -> bool:
        """Counts a step, and saves it if that is due. True: a rescale has committed, so exit."""
        self.step += 1
        steps, seconds = self._policy.steps, self._policy.seconds
        due = self._take_verdict() or (steps is not None and self.step % steps == 0)
        stop = self._job.should_stop(self.step, timeout=self._timeout)
        # Rescales are planned from a snapshot, so the job should have a whole one soon.
        if save or due or stop or self.saved_step is None:
            self._save(collect)
        if stop and self._job.leave(timeout=self._timeout):
            return True
        if seconds is not None:
            self._verdict = self._broadcast(time.monotonic() - self._saved_at >= seconds)
        return False

    def finish(self, collect: Collect | None, timeout: float | None = None) -> None:
        """Saves the last step, unless `collect` is None, and waits until the last save commits."""
        self._take_verdict()
        if collect is not None and self.unsaved:
            self._save(collect)
        if self.saved_step is not None:
            self._job.wait(self.saved_step, self._timeout if timeout is None else timeout)

    def _take_verdict(self) -> bool:
        verdict, self._verdict = self._verdict, None
        return verdict is not None and verdict()

    def _save(self, collect: Collect) -> None:
        self._job.save(self.step, collect(), timeout=self._timeout)
        self.saved_step = self.step
        self._saved_at = time.monotonic()
