"""Keeps the plain attributes that a module changes while it trains.

Lightning's checkpoints leave them out, yet scripts count steps in them and collect an epoch's
outputs there. A script that was never meant to resume would go on with their first values.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

_SCALARS = (bool, int, float, str, type(None))
# Of one attribute. It is pickled into every snapshot.
LARGEST_BYTES = 64 << 20

Stamps = dict[str, list[object]]


def stamps(owner: object, ignored: Collection[str]) -> Stamps:
    """For each attribute made of numbers, strings and tensors, something that changes with it."""
    found = {}
    for name, value in vars(owner).items():
        leaves = [] if name in ignored else pytree.tree_leaves(value)
        if name not in ignored and all(type(leaf) in (*_SCALARS, torch.Tensor) for leaf in leaves):
            found[name] = [
                (id(leaf), leaf.is_inference() or leaf._version) if torch.is_tensor(leaf) else leaf
                for leaf in leaves
            ]
    return found


def changed(before: Stamps, now: Stamps) -> list[str]:
    return [name for name, stamp in now.items() if before.get(name) != stamp]


def size_bytes(value: object) -> int:
    return sum(leaf.nbytes if torch.is_tensor(leaf) else 8 for leaf in pytree.tree_leaves(value))


def unequal(states: Sequence[dict[str, Any]]) -> list[str]:
    """The attributes whose values differ from rank to rank."""

    def plain(value: object) -> list[object]:
        return [v.tolist() if torch.is_tensor(v) else v for v in pytree.tree_leaves(value)]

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
