"""Saves and restores learning-rate schedulers by parameter name.

A scheduler keeps lists with an item for each group of its optimizer, and another pipeline stage has
other groups. So its state is saved with the names of each group's parameters, and those lists are
put together anew.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LRScheduler

from ptc._arrays import PerRank
from ptc._errors import Error
from ptc.torch import _containers, _parameters, _values, _wrappers
from ptc.torch._index import Child, Index

# In SequentialLR and ChainedScheduler, the states of the schedulers inside.
_INNER = "_schedulers"


class _Source(NamedTuple):
    """Where a group was saved: in which state, at which position, and among how many."""

    state: Any
    position: int
    groups: int


def members(name: str, value: object, index: Index) -> list[Any]:
    """The schedulers that `value` is: one, or a list as for a rank with several stages."""
    values = value if type(value) in (list, tuple) else [value]
    assert isinstance(values, Sequence)
    return list(values) if all(_is_scheduler(name, one, index) for one in values) else []


def describe(name: str, schedulers: list[Any], index: Index) -> list[dict[str, Any]]:
    """`turn` tells apart those that drive one optimizer."""
    optimizers = [_optimizer(scheduler) for scheduler in schedulers]
    return [
        {
            "groups": [[names[0] for names in group] for group in _groups(name, scheduler, index)],
            "turn": sum(other is optimizers[at] for other in optimizers[:at]),
            "state": index.state_dict(name, scheduler),
        }
        for at, scheduler in enumerate(schedulers)
    ]


def states(
    name: str, schedulers: list[Any], saved: list[dict[str, Any]], index: Index
) -> list[Any]:
    """What each of `schedulers` loads, of the `saved` ones of all stages."""
    found = []
    for scheduler, fresh in zip(schedulers, describe(name, schedulers, index), strict=True):
        peers = [member for member in saved if member["turn"] == fresh["turn"]]
        if not peers:
            raise Error(f"{name!r} has more schedulers for one optimizer than the snapshot has")
        same = next((member for member in peers if member["groups"] == fresh["groups"]), None)
        if same is not None:
            found.append(same["state"])
            continue
        places = {
            parameter: _Source(member["state"], position, len(member["groups"]))
            for member in peers
            for position, group in enumerate(member["groups"])
            for parameter in group
        }
        sources = [
            next((places[n] for names in group for n in names if n in places), None)
            for group in _groups(name, scheduler, index)
        ]
        base = next((source.state for source in sources if source), peers[0]["state"])
        found.append(_regroup(base, fresh["state"], sources))
    return found


def _regroup(saved: Any, fresh: Any, sources: list[_Source | None]) -> Any:
    """A list is by group if its length is the number of groups, both when saved and now."""
    if isinstance(saved, dict):
        regrouped = {}
        for key, value in saved.items():
            mine = _item(fresh, key)
            inner = [s and s._replace(state=_item(s.state, key)) for s in sources]
            if key == _INNER:
                regrouped[key] = [
                    _regroup(one, mine[at], [s and s._replace(state=s.state[at]) for s in inner])
                    for at, one in enumerate(value)
                ]
            else:
                regrouped[key] = _regroup(value, mine, inner)
        return regrouped
    if not isinstance(saved, list | tuple) or not any(sources):
        return saved
    if any(not _has_length(source.state, source.groups) for source in sources if source):
        return saved
    if fresh is not None and not _has_length(fresh, len(sources)):
        return saved
    # Such as milestones or phases, which only happen to be that many.
    if _bytes(saved) == _bytes(fresh):
        return saved
    # A group without parameters on this stage keeps what it has.
    return type(saved)(
        source.state[source.position] if source else (fresh[at] if fresh else saved[0])
        for at, source in enumerate(sources)
    )


def _item(state: object, key: object) -> Any:
    return state.get(key) if isinstance(state, dict) else None


def _bytes(value: object) -> bytes:
    return _values.encode("a scheduler's state", value).array.tobytes()


def _has_length(value: object, length: int) -> bool:
    return isinstance(value, list | tuple) and len(value) == length


def _groups(name: str, scheduler: object, index: Index) -> list[list[list[str]]]:
    """All names of each parameter of each group."""
    optimizer = _optimizer(scheduler)
    assert optimizer is not None
    names = _parameters.names(index.name_of(optimizer) or name, optimizer, index)
    return [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]


def _optimizer(scheduler: object) -> torch.optim.Optimizer | None:
    """Accelerate's wrapper has the scheduler as an attribute."""
    if isinstance(inner := getattr(scheduler, "__dict__", {}).get("scheduler"), LRScheduler):
        return inner.optimizer
    optimizers = list(_wrappers.attributes(scheduler).values())
    alone = len(optimizers) == 1 and not isinstance(scheduler, torch.optim.Optimizer)
    return optimizers[0] if alone else None


def _is_scheduler(name: str, value: object, index: Index) -> bool:
    if not _containers.has_state(value) or _optimizer(value) is None or index.names(value):
        return False
    # What has an optimizer and large tensors, such as an average of the weights, is something else.
    return isinstance(value, LRScheduler) or all(
        child.value.ndim == 0 if isinstance(child.value, torch.Tensor) else _is_data(child.value)
        for child in index.walk(Child(name, name, index.opener(name, value), None, False))
    )


def _is_data(value: object) -> bool:
    special = isinstance(value, _containers.Nested | PerRank | torch.Generator)
    return not special and not _containers.has_state(value)
