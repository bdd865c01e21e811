"""What the script itself has, beside the engine, that must outlast a restart."""

import contextlib
import copy
import io
from collections.abc import MutableMapping
from typing import Any

import torch
from torch.distributed.checkpoint.stateful import Stateful

from ptc._errors import Error
from ptc.integrations.deepspeed import _internals

# What `load_checkpoint` returns: a path and the client state, or twice None.
Loaded = tuple[Any, Any]

_VERSION = 1
_PROBED_STEPS = [2**power for power in range(24)]


class Script:
    """The objects of `keep`, what `load_checkpoint` gave, and the shapes of the schedules.

    `saved` is the `state_dict` in the job's snapshot, if it has one.
    """

    def __init__(self, saved: dict[str, Any] | None, ranks: int) -> None:
        self._saved = saved or _fresh_state()
        if self._saved["version"] > _VERSION:
            raise Error(f"the snapshot has version {self._saved['version']}; upgrade ptc")
        self._ranks = ranks
        self._kept: dict[str, Any] = {}
        self._pace: list[object] = []
        self._loads = iter(self._saved["loads"])

    def state_dict(self) -> dict[str, Any]:
        kept = {name: _state_of(value) for name, value in self._kept.items()}
        return self._saved | {"kept": self._saved["kept"] | kept}

    def keep(self, name: str, value: object) -> None:
        if not isinstance(value, Stateful | MutableMapping):
            raise Error(
                f"cannot keep {name!r}: a {type(value).__name__} cannot be restored in place. Put "
                "it in a dict, and keep that"
            )
        if self._kept.setdefault(name, value) is not value:
            raise Error(f"another object is kept as {name!r} already")
        self._restore(name)

    def restore_again(self) -> None:
        """Undoes what the script has done to its objects on its way back to the job's place."""
        for name in self._kept:
            self._restore(name)

    def note_load(self, result: Loaded) -> None:
        self._saved["loads"].append(_pack(result))

    def note_save(self, result: Loaded) -> None:
        self._saved["last_save"] = _pack(result)

    def repeat_load(self) -> Loaded:
        """What this call gave in the first generation, so that the script takes the same course.

        A call that it did not make is for a checkpoint that the job has written since.
        """
        packed = next(self._loads, self._saved["last_save"])
        loaded: Loaded = (None, None)
        if packed is not None:
            loaded = torch.load(io.BytesIO(packed), map_location="cpu", weights_only=False)
        return loaded

    def check_schedules(self, scheduler: object, optimizer: torch.optim.Optimizer) -> None:
        """Refuses schedules that a rescale would start again or stretch. The engine has one."""
        found = {name: value for name, value in self._kept.items() if hasattr(value, "optimizer")}
        if scheduler is not None:
            found["lr_scheduler"] = scheduler
        # PyTorch's schedulers leave this mark.
        if not found and any("initial_lr" in group for group in optimizer.param_groups):
            raise Error(
                "the script has a scheduler that would start again after a rescale. Pass it to "
                "initialize as lr_scheduler, or if the script steps it, call "
                "ptc.integrations.deepspeed.keep(engine, scheduler=scheduler)"
            )
        for name, value in found.items():
            curve = _curve(value)
            ranks, before = self._saved["curves"].get(name, (self._ranks, curve))
            if ranks != self._ranks and curve != before:
                raise Error(
                    f"{name} gives other learning rates on {self._ranks} ranks than it did on "
                    f"{ranks}. Work its length out from len(dataset) and the global batch, and not "
                    "from len(loader) or the number of ranks"
                )
            self._saved["curves"][name] = (self._ranks, curve)

    def check_pace(self, optimizer: torch.optim.Optimizer, *, begins_step: bool) -> None:
        """Refuses a schedule that moves with each micro-batch, whose number follows the ranks."""
        before, self._pace = self._pace, [group.get("lr") for group in optimizer.param_groups]
        self._pace += (one.last_epoch for one in self._kept.values() if hasattr(one, "last_epoch"))
        if not begins_step and self._pace != before:
            raise Error(
                "the script moves its learning rate between the micro-batches of a step, and their "
                "number follows the ranks. Step a scheduler only if engine.was_step_applied(), or "
                "work the rate out from engine.global_steps"
            )

    def _restore(self, name: str) -> None:
        if name in self._saved["kept"]:
            value, saved = self._kept[name], copy.deepcopy(self._saved["kept"][name])
            if isinstance(value, Stateful):
                value.load_state_dict(saved)
            else:
                value.clear()
                value.update(saved)


def _fresh_state() -> dict[str, Any]:
    return {"version": _VERSION, "kept": {}, "loads": [], "last_save": None, "curves": {}}


def _state_of(value: Any) -> Any:
    return value.state_dict() if isinstance(value, Stateful) else dict(value)


def _pack(result: Loaded) -> bytes:
    """With `torch.save`, which has taken the same client state for the checkpoint."""
    stream = io.BytesIO()
    torch.save(result, stream)
    return stream.getvalue()


def _curve(scheduler: Any) -> list[Any]:
    """What shapes a schedule, and yet is not restored with its `state_dict`."""
    curve: list[Any] = [_internals.schedule_settings(scheduler)]
    for function in getattr(scheduler, "lr_lambdas", ()):
        with contextlib.suppress(ArithmeticError, LookupError, ValueError, AssertionError):
            # It may be undefined beyond the end of training.
            for step in _PROBED_STEPS:
                curve.append(repr(function(step)))
    return curve + [_curve(inner) for inner in getattr(scheduler, "_schedulers", ())]
