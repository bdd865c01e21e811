"""Keeps a loop's batches in line with its step counter, which alone says where a restart begins."""

from collections.abc import Callable, Iterator
from typing import Self, TypeVar

from ptc._errors import Error

T = TypeVar("T")


class Paced(Iterator[T]):
    """Gives `batches`, which are those of `steps` from the present `step()` on, one in each step.

    `spent` has the `steps` of all that the script has read to their end.
    """

    def __init__(
        self, batches: Iterator[T], steps: range, step: Callable[[], int], spent: set[range]
    ) -> None:
        self._batches = batches
        self._steps = steps
        self._step = step
        self._spent = spent
        self._next = step()
        self._ended = steps in spent

    def __iter__(self) -> Self:
        if self._ended:
            raise Error(
                f"the data has ended at step {self._steps.stop}, so another pass would be empty. "
                "In place of a loop over epochs, pass epochs= to batches"
            )
        return self

    def __next__(self) -> T:
        try:
            batch = next(self._batches)
        except StopIteration:
            self._ended = True
            self._spent.add(self._steps)
            raise
        if (step := self._step()) != self._next:
            raise Error(
                f"the loop is at step {step} and takes the batch of step {self._next}, so a "
                "restart would repeat or skip samples. Call end_step once after each batch, even "
                "one that makes no update. Do not read ahead in batches, or evaluate with it"
            )
        self._next += 1
        return batch
