"""Keeps learning-rate schedules as the job's first generation made them."""

import functools
import gc
import types
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from torch.optim.lr_scheduler import LRScheduler

from ptc._errors import Error
from ptc.integrations.accelerate import _internals

# Where a schedule's function is sampled, to tell whether it is still the same.
_STEPS = sorted({int(1.3**power) for power in range(70)} | {0})


class Function(TypedDict):
    """A function of a `LambdaLR`, which the scheduler's own state leaves out."""

    samples: list[float | None]
    numbers: dict[str, int | float]


def is_scheduler(value: object) -> bool:
    # `isinstance` would ask every proxy in the process for its class.
    return issubclass(type(value), LRScheduler)


def unprepared(optimizers: Sequence[Any], known: Sequence[Any]) -> list[LRScheduler]:
    """The schedulers of these optimizers that the script has not passed to `prepare`."""
    ours = {id(one) for optimizer in optimizers for one in _layers(optimizer)}
    found = [
        one
        for one in gc.get_objects()
        if is_scheduler(one) and id(getattr(one, "optimizer", None)) in ours
    ]
    nested = [child for one in found for child in _internals.nested_schedulers(one)]
    taken = set(map(id, [*known, *nested]))
    found = [one for one in found if id(one) not in taken]

    def place(scheduler: Any) -> tuple[int, str]:
        owners = [scheduler.optimizer in _layers(one) for one in optimizers]
        return owners.index(True), type(scheduler).__name__

    if len(set(map(place, found))) < len(found):
        raise Error(
            "an optimizer has two schedulers of one class, which a restart could not tell apart. "
            "Pass them to accelerator.register_for_checkpointing, or to prepare"
        )
    return sorted(found, key=place)


def intercept(scheduler: LRScheduler, around: Callable[..., None]) -> None:
    """Has `around(scheduler, step, ...)` called for its `step`. Its state stays as it is."""
    kind = type(scheduler)
    if kind.__module__ == __name__:
        return

    def step(self: LRScheduler, *args: Any, **kwargs: Any) -> None:
        around(self, functools.partial(kind.step, self), *args, **kwargs)

    def reduce(self: LRScheduler, protocol: int) -> tuple[Any, ...]:
        return _blank, (kind,), vars(self)

    members = {"__module__": __name__, "step": step, "__reduce_ex__": reduce}
    scheduler.__class__ = type(kind.__name__, (kind,), members)


def describe(schedulers: Sequence[Any]) -> list[Function]:
    return [
        Function(samples=_sample(functions[index]), numbers=_numbers(functions[index]))
        for functions, index in _places(schedulers)
    ]


def put_back(schedulers: Sequence[Any], saved: Sequence[Function]) -> None:
    """For other ranks than the first: a script often computes its warm-up from their number."""
    for (functions, index), first in zip(_places(schedulers), saved, strict=False):
        if _sample(functions[index]) != first["samples"]:
            functions[index] = _with_numbers(functions[index], first["numbers"])
        if _sample(functions[index]) != first["samples"]:
            raise Error(
                "the learning-rate schedule is not the one that the job began with on another "
                "number of ranks. Compute it from accelerator.first_num_processes, and not from "
                "num_processes"
            )


def _layers(optimizer: Any) -> list[Any]:
    """An optimizer, and those that it wraps."""
    inner = getattr(optimizer, "optimizer", None)
    return [optimizer] if inner is None else [optimizer, *_layers(inner)]


def _blank(kind: type) -> object:
    return object.__new__(kind)


def _places(schedulers: Sequence[Any]) -> list[tuple[list[Any], int]]:
    every = [one for top in schedulers for one in (top, *_internals.nested_schedulers(top))]
    lists = [getattr(one, "lr_lambdas", []) for one in every]
    # The attributes of any other callable are in the scheduler's state.
    kinds = (types.FunctionType, functools.partial)
    return [(own, at) for own in lists for at, one in enumerate(own) if isinstance(one, kinds)]


def _sample(function: Callable[[int], float]) -> list[float | None]:
    def at(step: int) -> float | None:
        try:
            # Another machine's math library may differ in the last digit.
            value = float(f"{float(function(step)):.12g}")
        except Exception:  # It need not be defined beyond the end of training.
            return None
        return value if value == value else None

    return [at(step) for step in _STEPS]


def _bound(function: Any) -> dict[str, Any]:
    if isinstance(function, functools.partial):
        return function.keywords
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def _numbers(function: Any) -> dict[str, int | float]:
    return {name: value for name, value in _bound(function).items() if type(value) in (int, float)}


def _with_numbers(function: Any, numbers: dict[str, int | float]) -> Any:
    """A copy, since the script's other functions may share its variables."""
    if isinstance(function, functools.partial):
        return functools.partial(function, **numbers)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(
        types.CellType(numbers[name]) if name in numbers else one for name, one in cells
    )
    return types.FunctionType(
        function.__code__, function.__globals__, argdefs=function.__defaults__, closure=closure
    )
