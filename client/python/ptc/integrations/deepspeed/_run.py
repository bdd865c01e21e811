"""One generation of a script's training: its batch, its steps, and its end."""

import copy
import warnings
from typing import Any

from ptc._errors import Error
from ptc.integrations import _ending, _worker
from ptc.integrations._batching import Batching
from ptc.integrations._feed import Cursor, Pass
from ptc.integrations.deepspeed import _internals, _optimizer
from ptc.integrations.deepspeed._epochs import Epochs
from ptc.integrations.deepspeed._script import Script
from ptc.integrations.deepspeed._state import EngineState
from ptc.torch import _random
from ptc.torch._entries import RankZero
from ptc.torch._session import Session

_KEY = "deepspeed"
_USE_GLOBAL_STEPS = "End the loop by engine.global_steps, which goes on from the job's step"


class Run:
    """Restores the engine, and then hears from it and from the loaders what the script does.

    A step ends when the script asks for the next batch, and not within `engine.step()`. So whatever
    the script logs or saves after that call is done before a worker leaves.

    Attributes:
        limit: The most samples of a micro-batch.
        passes: The micro-batches of a full step on each rank.
        batch: What a loader has handed out, until `engine.step()`.
        has_trained: Whether this process has called `engine.step()`.
        reads_steps: Whether the script has looked at the engine's count of steps.
        tests_steps: Whether it has done more with that than to log it.
    """

    def __init__(
        self, engine: Any, session: Session, batching: Batching, limit: int, whole_batches: bool
    ) -> None:
        self.engine = engine
        self.session = session
        self.batching = batching
        self.limit = limit
        self.whole_batches = whole_batches
        self.passes = batching.passes(session.ranks.size, limit)
        self.batch: Pass | None = None
        self.has_trained = self.reads_steps = self.tests_steps = False
        self._counts = self._step_is_open = self._updating = self._finished = False
        self._warned_of_count = False

        saved = session.peek(_KEY, {})
        self.epochs = Epochs(saved.get("place"), batching.batches)
        self.script = Script(saved.get("script"), session.ranks.size)
        # The script may yet draw its data, or a split of it, as it did in the first generation.
        generators = _random.states(session.device)
        session.restore({"model": EngineState(engine), _KEY: RankZero(self)})
        _random.resume(session.device, generators)
        self._rates = copy.deepcopy(self._learning_rates())
        _ending.at_normal_exit(self.finish)

    def state_dict(self) -> dict[str, Any]:
        return {"place": self.epochs.place, "script": self.script.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The constructor has read it already."""

    def begin_epoch(self, epoch: int, *, counts: bool) -> Cursor | None:
        """Returns the snapshot's cursor if the script has just reached it."""
        self.end_step()
        self._counts = counts
        if (cursor := self.epochs.begin(epoch)) is not None:
            # On its way here the script has run the code around the finished epochs once more.
            self._set_learning_rates(*self._rates)
            self.script.restore_again()
            self.session.restore_generators()
        return cursor

    def offer(self, batch: Pass | None) -> None:
        self.batch = batch
        self.engine.tput_timer.start()

    def require_batch(self) -> Pass:
        if self.batch is None:
            raise Error(
                "ptc does not know this batch, so it could neither keep the global batch nor go on "
                "with the data after a rescale. Train on the loader that initialize returns for "
                "training_data=, or on ptc.integrations.deepspeed.prepare(engine, your_loader). "
                "Read it with a for loop or through deepspeed.utils.RepeatingLoader. Call "
                "engine.backward and engine.step for each batch before you fetch the next, and "
                "leave an epoch early only to end the training"
            )
        return self.batch

    def loss_factor(self) -> float:
        """DeepSpeed divides a loss by `passes`. This turns that into the micro-batch's weight."""
        batch = self.require_batch()
        factor = batch.weight * batch.fill * self.passes
        if not self.engine.gradient_average:
            factor *= self.batching.ranks / self.session.ranks.size
        return factor

    def before_update(self) -> None:
        batch, inner = self.require_batch(), _internals.inner_optimizer(self.engine)
        if not self.has_trained:
            self.script.check_schedules(self.engine.lr_scheduler, inner)
        self.script.check_pace(inner, begins_step=batch.index == 0)
        self._updating = True

    def after_update(self) -> None:
        batch, self.batch = self.require_batch(), None
        if self.epochs.completes_step(batch):
            self._step_is_open = True
            self.engine.micro_steps = self.engine.global_steps * self.passes
        self.epochs.count(batch)
        self.has_trained, self._updating = True, False

    def end_step(self) -> None:
        """Ends the step that the engine has made, if any, and the process if a rescale is due."""
        if not self._step_is_open:
            return
        if self._counts and not self.reads_steps:
            raise Error(
                "the script seems to count its steps itself, so it would start to count again "
                f"after a rescale, and train for too long. {_USE_GLOBAL_STEPS}"
            )
        if self._counts and not self.tests_steps:
            self._warn_of_own_count()
        self._step_is_open = False
        if self.session.end_step():
            self._finished = True
            _worker.leave()

    def finish(self) -> None:
        """Saves the last step. It needs no process group, which the script may have destroyed."""
        if self._finished or self._updating:
            return
        self._finished = True
        self._warn_of_wrong_end()
        _ending.finish(self.session, ends_step=self._step_is_open)

    def abandon(self) -> None:
        """The engine's state is going, so nothing more can be saved."""
        self._finished = True

    def _warn_of_wrong_end(self) -> None:
        if self.epochs.behind:
            warnings.warn(
                "the script has ended before it reached the job's epoch. Loop over "
                "ptc.integrations.deepspeed.remaining_epochs",
                RuntimeWarning,
                stacklevel=1,
            )
        elif self.session.resumes and self.epochs.open and not self.tests_steps:
            self._warn_of_own_count()

    def _warn_of_own_count(self) -> None:
        if not self._warned_of_count:
            self._warned_of_count = True
            warnings.warn(
                "the script seems to end its loop by a count of its own. That begins again after "
                f"each restart, so the job then trains for too long. {_USE_GLOBAL_STEPS}",
                RuntimeWarning,
                stacklevel=1,
            )

    def _learning_rates(self) -> tuple[list[dict[str, Any]], dict[str, Any] | None]:
        scheduler = self.engine.lr_scheduler
        groups = _optimizer.settings(_internals.inner_optimizer(self.engine))
        return groups, None if scheduler is None else _internals.schedule(scheduler)

    def _set_learning_rates(
        self, groups: list[dict[str, Any]], schedule: dict[str, Any] | None
    ) -> None:
        if schedule is not None:
            _internals.set_schedule(self.engine.lr_scheduler, schedule)
        _optimizer.set_settings(_internals.inner_optimizer(self.engine), groups)
