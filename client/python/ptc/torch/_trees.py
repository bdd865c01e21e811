"""Saves and restores nested dicts and lists.

A tensor is named by its path, joined with dots as in DCP. Whatever has no tensor inside is one
value, so it comes back whole, with the keys that it has gained and their types.
"""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.stateful import Stateful

from ptc._arrays import PerRank
from ptc._errors import Error
from ptc.torch import _boxes, _tensors, _values
from ptc.torch._snapshot import Later, Snapshot


class Part(dict[str, object]):
    """This rank's part of a snapshot, as `Job.save` takes it."""

    def add(self, name: str, value: object) -> None:
        if isinstance(value, torch.Tensor):
            if (box := _boxes.local_box(name, value)) is not None:
                self.put(name, _tensors.as_shard(name, box[0], value.shape, box[1]))
        elif _is_branch(name, value):
            for key, child in _children(value):
                self.add(f"{name}.{key}", child)
        else:
            for key, entry in _values.entries(name, value).items():
                self.put(key, entry)

    def put(self, name: str, entry: object) -> None:
        if name in self:
            raise Error(f"two entries of the state are named {name!r}")
        self[name] = entry


def request(snapshot: Snapshot, name: str, value: object) -> Later:
    """Asks for what was saved in the place of `value`. Tensors are filled in place."""
    if isinstance(value, torch.Tensor):
        snapshot.tensor(name, value)
        return lambda: value
    if isinstance(value, PerRank):
        if name not in snapshot.saved and name + _values.PER_RANK_SUFFIX in snapshot.saved:
            return lambda: value
        own = snapshot.value(name)
        return lambda: _set(value, own())
    if not _is_branch(name, value) and (name in snapshot.saved or not _children(value)):
        return snapshot.value(name)
    parts = {key: request(snapshot, f"{name}.{key}", child) for key, child in _children(value)}
    return lambda: _with_children(value, {key: part() for key, part in parts.items()})


def tensors_in(name: str, value: object) -> dict[str, torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return {name: value}
    inner = (tensors_in(f"{name}.{key}", child) for key, child in _children(value))
    return {path: tensor for found in inner for path, tensor in found.items()}


def _is_branch(name: str, value: object) -> bool:
    """Whether something inside needs a name of its own."""
    found = False
    for key, child in _children(value):
        if isinstance(child, int | float | str):  # Long lists of these are common.
            continue
        if isinstance(child, torch.Tensor | PerRank) or _is_branch(f"{name}.{key}", child):
            found = True
        elif isinstance(child, Stateful):
            raise Error(f"'{name}.{key}' has a state_dict, so it needs its own key in the state")
    return found


def _children(value: object) -> Iterable[tuple[Any, object]]:
    if isinstance(value, Mapping):
        return value.items()
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def _with_children(container: Any, children: dict[Any, object]) -> object:
    if isinstance(container, tuple):
        return getattr(container, "_make", type(container))(children.values())
    changed = copy.copy(container)
    for key, child in children.items():
        changed[key] = child
    return changed


def _set(holder: PerRank[object], value: object) -> PerRank[object]:
    holder.value = value
    return holder
