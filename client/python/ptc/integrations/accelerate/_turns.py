"""Makes one step of the turns of the script's loop, however many the ranks need for it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ptc._errors import Error
from ptc.integrations._feed import Pass
from ptc.integrations.accelerate._state import Objects

_USE_ACCUMULATE = (
    "Pass gradient_accumulation_steps to Accelerator, and train on every batch within "
    "`with accelerator.accumulate(model):`, with accelerator.backward and then optimizer.step"
)
_ONLY_AT_SYNC = "Do that only `if accelerator.sync_gradients:`, and call zero_grad after step"


class Turn:
    """What the script has done with one batch of a loader that may train."""

    def __init__(self, one: Pass) -> None:
        self.one = one
        self.accumulates = False
        self.has_gradients = False
        self.updated = False
        self.cleared = False
        self.completed = False

    @property
    def tears_step(self) -> bool:
        """Whether to leave the loop now would leave a step's gradients half accumulated."""
        begun = self.one.index > 0 or (self.has_gradients and not self.one.ends_step)
        return begun and not self.completed


class Turns:
    """Checks that each turn is one backward pass, and that only a step's last turn updates.

    A script that does not accumulate takes every turn for a step. In the other turns of a step its
    schedulers therefore stand still, and its gradients are set aside, where nothing that it does to
    them counts. A script that accumulates must leave both alone in those turns.

    Attributes:
        current: The turn that the script is in.
        accumulation: The script's, in the job's first generation.
        stale: Counters from which no learning rate may be computed, as they have begun again.
    """

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self.current: Turn | None = None
        self.accumulation = 1
        self.stale = ""
        self._aside: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._watched: tuple[torch.Tensor, torch.Tensor, int] | None = None
        self._rates: Sequence[float] = ()

    @property
    def extra(self) -> bool:
        """Whether the script is in a turn that does not end its step."""
        return self.current is not None and not self.current.one.ends_step

    def before_backward(self, turn: Turn) -> None:
        if turn.updated:
            raise Error(
                "accelerator.backward follows optimizer.step without a new batch from the loader. "
                "In a job each batch gives one update, after all of its backward passes, and "
                "batches cannot be kept for later, as itertools.cycle does"
            )
        if self.accumulation > 1 and not turn.accumulates:
            raise Error(f"ptc cannot follow accumulation by hand. {_USE_ACCUMULATE}")
        turn.has_gradients, turn.cleared = True, False
        self._check_watched()
        for parameter, gradient in self._aside:
            parameter.grad = gradient
        self._aside = []

    def after_backward(self, turn: Turn) -> None:
        if turn.one.ends_step:
            return
        gradients = ((p, p.grad) for p in self._objects.parameters() if p.grad is not None)
        if self.accumulation > 1:
            self._watched = next(((p, grad, grad._version) for p, grad in gradients), None)
            return
        self._aside = list(gradients)
        for parameter, _ in self._aside:
            parameter.grad = None

    def may_change_gradients(self, call: str) -> bool:
        if self.extra and self.accumulation > 1:
            raise Error(
                f"{call} is called on gradients that are still being accumulated, which has "
                f"another effect on other ranks. {_ONLY_AT_SYNC}"
            )
        return not self.extra

    def before_update(self, closure: object) -> None:
        turn = self.current
        if closure is not None:
            raise Error("optimizer.step cannot take a closure in a job, as a step has many batches")
        if turn is None or not turn.has_gradients:
            raise Error(
                "optimizer.step is called without accelerator.backward on a batch of a prepared "
                f"loader, so ptc cannot keep the global batch. {_USE_ACCUMULATE}"
            )
        if self.stale and self._objects.learning_rates() != self._rates:
            raise Error(
                f"the script sets the learning rate itself, and {self.stale} has begun again after "
                "a restart. Count steps with accelerator.completed_steps"
            )
        turn.updated = True

    def clears_gradients(self) -> bool:
        if self.current is not None:
            self.current.cleared = True
        return self.accumulation == 1

    def step_scheduler(
        self, scheduler: object, step: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        if self.extra and self.accumulation > 1:
            raise Error(
                "a scheduler steps at every batch, of which other ranks have another number. Pass "
                "it to prepare, or step it only `if accelerator.sync_gradients:`"
            )
        if not self.extra:
            step(*args, **kwargs)
            if isinstance(scheduler, ReduceLROnPlateau) or not (args or kwargs):
                self.note_learning_rates()

    def note_learning_rates(self) -> None:
        if self.stale:
            self._rates = self._objects.learning_rates()

    def check_end(self, turn: Turn) -> None:
        """When the script asks for the batch after `turn`, in a read that trains."""
        if not turn.has_gradients and turn.one.count > 1:
            raise Error(f"the script leaves out a batch within a step. {_USE_ACCUMULATE}")
        if turn.has_gradients and turn.one.ends_step and not (turn.updated or turn.cleared):
            raise Error(
                "a step has ended without a call of the prepared optimizer's step, and ptc cannot "
                f"follow accumulation by hand. {_USE_ACCUMULATE}"
            )

    def _check_watched(self) -> None:
        watched, self._watched = self._watched, None
        if watched is not None:
            parameter, gradient, version = watched
            if parameter.grad is not gradient or gradient._version != version:
                raise Error(
                    "the script clears or changes gradients that are still being accumulated, "
                    f"which has another effect on other ranks. {_ONLY_AT_SYNC}"
                )
