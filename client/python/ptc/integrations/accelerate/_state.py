"""The script's objects, as the job's state."""

from collections.abc import Sequence
from typing import Any

from ptc.integrations.accelerate import _internals, _schedules
from ptc.torch._session import Session


class Objects:
    """What was prepared or registered, and the schedulers that were neither."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._unprepared: list[Any] = []

    @property
    def can_train(self) -> bool:
        return bool(_internals.optimizers(self._accelerator))

    def models(self) -> dict[str, Any]:
        return _named("model", _internals.models(self._accelerator))

    def schedulers(self) -> list[Any]:
        prepared = [one.scheduler for one in _internals.schedulers(self._accelerator)]
        registered = [one for one in self._registered() if _schedules.is_scheduler(one)]
        return [*prepared, *registered, *self._unprepared]

    def find_schedulers(self) -> None:
        """Takes in those that the script steps without Accelerate."""
        optimizers = _internals.optimizers(self._accelerator)
        self._unprepared += _schedules.unprepared(optimizers, self.schedulers())

    def plain_schedulers(self) -> list[Any]:
        """Those that Accelerate does not wrap."""
        return self.schedulers()[len(_internals.schedulers(self._accelerator)) :]

    def entries(self) -> dict[str, Any]:
        accelerator = self._accelerator
        optimizers = [one.optimizer for one in _internals.optimizers(accelerator)]
        others = [one for one in self._registered() if not _schedules.is_scheduler(one)]
        return {
            **self.models(),
            **_named("optimizer", optimizers),
            **_named("scheduler", self.schedulers()),
            **_named("scaler", [] if accelerator.scaler is None else [accelerator.scaler]),
            **_named("registered", others),
        }

    def parameters(self) -> list[Any]:
        return [parameter for group in self._groups() for parameter in group["params"]]

    def learning_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._groups() if group.get("lr") is not None]

    def _groups(self) -> list[dict[str, Any]]:
        optimizers = _internals.optimizers(self._accelerator)
        return [group for optimizer in optimizers for group in optimizer.param_groups]

    def _registered(self) -> list[Any]:
        """Without those that are prepared too."""
        accelerator = self._accelerator
        prepared = _internals.models(accelerator)
        prepared += [one.module for one in prepared if hasattr(one, "module")]
        for one in _internals.optimizers(accelerator):
            prepared += [one, one.optimizer]
        for one in _internals.schedulers(accelerator):
            prepared += [one, one.scheduler]
        taken = set(map(id, prepared))
        return [one for one in _internals.registered(accelerator) if id(one) not in taken]


def preview(session: Session, entries: dict[str, Any]) -> None:
    """Loads these entries of the snapshot ahead of the restore."""
    session.preview(entries)


def _named(name: str, values: Sequence[Any]) -> dict[str, Any]:
    return {f"{name}_{index}" if index else name: value for index, value in enumerate(values)}
