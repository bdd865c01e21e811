"""Keeps the plain attributes that a module changes while it trains.

Lightning's checkpoints leave them out, yet scripts count steps in them and collect an epoch's
outputs there. A script that was never meant to resume would go on with their first values.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

_SCALARS = (bool, int, float, str, type(None))
_ARRAYS = (torch.Tensor, np.ndarray)
# Of one attribute. It is pickled into every snapshot.
LARGEST_BYTES = 64 << 20

Stamps = dict[str, list[object]]


def stamps(owner: object, ignored: Collection[str]) -> Stamps:
    """For each attribute made of numbers, strings and arrays, something that changes with it."""
    found: Stamps = {}
    for name, value in vars(owner).items():
        if name not in ignored and all(map(_is_plain, leaves := pytree.tree_leaves(value))):
            found[name] = [stamp(leaf) if type(leaf) in _ARRAYS else repr(leaf) for leaf in leaves]
    return found


def stamp(value: object) -> tuple[int, int, object]:
    """It changes if the value is replaced, or if it is an array that is edited."""
    version = 0
    if isinstance(value, torch.Tensor) and not value.is_inference():
        version = value._version
    elif isinstance(value, np.ndarray) and value.nbytes <= LARGEST_BYTES:
        version = hash(value.tobytes())
    # It holds the value, since the next one would be likely to get a freed one's id.
    return id(value), version, value


def changed(before: Stamps, now: Stamps) -> list[str]:
    return [name for name in now if before.get(name) != now[name]]


def size_bytes(value: object) -> int:
    return sum(getattr(leaf, "nbytes", 8) for leaf in pytree.tree_leaves(value))


def unequal(states: Sequence[dict[str, Any]]) -> list[str]:
    """The attributes whose values differ from rank to rank."""

    def plain(value: object) -> list[object]:
        return [v.tolist() if isinstance(v, _ARRAYS) else v for v in pytree.tree_leaves(value)]

    return [
        name
        for name, value in states[0].items()
        if any(plain(other.get(name)) != plain(value) for other in states[1:])
    ]


def put(owner: object, name: str, value: Any) -> None:
    """A list or a dict is filled in place, since others may hold it."""
    present = vars(owner).get(name)
    if isinstance(present, list) and isinstance(value, list):
        present[:] = value
    elif isinstance(present, dict) and isinstance(value, dict):
        present.clear()
        present.update(value)
    else:
        setattr(owner, name, value)


def _is_plain(leaf: object) -> bool:
    return type(leaf) in (*_SCALARS, *_ARRAYS) or isinstance(leaf, np.number | np.bool_)
