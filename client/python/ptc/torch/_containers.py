"""The containers that a state's tensors may be in: dicts, lists, tuples, deques and dataclasses."""

import collections
import copy
import dataclasses
import types
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from ptc._arrays import PerRank
from ptc._errors import Error
from ptc.torch import _values

_SCALARS = (int, float, str, bytes, type(None))
_LEAVES = (*_SCALARS, torch.Tensor, PerRank, type)
_SEQUENCES = (list, tuple, collections.deque)
# A larger array gets a name of its own, so that it is not copied into the outline.
_SMALL_ARRAY_BYTES = 64 << 10


class Nested:
    """Stands for something inside a `state_dict` that saves and restores itself."""

    def add_to(self, part: Any, name: str) -> None:
        raise NotImplementedError

    def request(self, snapshot: Any, name: str) -> Any:
        raise NotImplementedError

    def original(self) -> object:
        """What the `state_dict` had here."""
        raise NotImplementedError


def has_state(value: object) -> bool:
    # A dict whose keys are also attributes may make up any that it is asked for.
    owner = type(value) if isinstance(value, Mapping) else value
    methods = hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")
    return methods and not isinstance(value, type)


def family(value: object) -> str | None:
    """Which kind of container it is, if any."""
    if isinstance(value, _LEAVES) or has_state(value):
        return None
    if isinstance(value, Mapping):
        return "dict"
    if isinstance(value, _SEQUENCES):
        return "tuple" if isinstance(value, tuple) else "list"
    record = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
    return "record" if record and hasattr(value, "__dict__") else None


def items(value: Any) -> Iterable[tuple[Any, Any]]:
    if (kind := family(value)) is None:
        return ()
    if kind in ("list", "tuple"):
        return enumerate(value)
    mapping: Mapping[Any, Any] = value if kind == "dict" else vars(value)
    return mapping.items()


def is_branch(value: object, seen: set[int] | None = None) -> bool:
    """Whether it is a container with something inside that needs a name of its own."""
    seen = set() if seen is None else seen
    seen.add(id(value))
    for _, child in items(value):
        if isinstance(child, _SCALARS) or id(child) in seen:  # Long lists of scalars are common.
            continue
        if isinstance(child, torch.Tensor | torch.Generator | PerRank | Nested) or has_state(child):
            return True
        if isinstance(child, np.ndarray) and child.nbytes > _SMALL_ARRAY_BYTES:
            return True
        if is_branch(child, seen):
            return True
    return False


def is_flat(value: object) -> bool:
    """Whether `_values.encode` keeps all of it, as it has no dict and nothing that is shared."""
    if type(value) is list or type(value) is tuple:
        return all(isinstance(child, _SCALARS) for child in value)
    return isinstance(value, (*_SCALARS, np.ndarray))


def emptied(container: Any) -> Any:
    """An empty one of the same class and settings. For a tuple, the class. None if unknown."""
    if isinstance(container, tuple):
        return type(container)
    if family(container) == "record":
        empty = copy.copy(container)
        vars(empty).clear()
        return empty
    if isinstance(container, dict | list | collections.deque | collections.UserDict):
        empty = copy.copy(container)
        empty.clear()
        return empty
    return None


def template(container: object) -> Any:
    """`emptied`, for the outline. None for a plain one, or one that only the script can make."""
    if type(container) in (dict, list, tuple):
        return None
    empty = emptied(container)
    try:
        _values.dumps("", empty)
    except Error:
        return None
    return empty


def is_mutable(container: object) -> bool:
    return isinstance(container, MutableMapping) or family(container) in ("list", "record")


def refill(container: Any, children: list[tuple[Any, Any]]) -> None:
    """Gives a mutable container just these children."""
    if family(container) == "list":
        container.clear()
        container.extend(child for _, child in children)
        return
    target = container if isinstance(container, Mapping) else vars(container)
    target.clear()  # type: ignore[union-attr]
    for key, child in children:
        target[key] = child  # type: ignore[index]


def new_tuple(kind: Any, children: Iterable[object]) -> object:
    return getattr(kind, "_make", kind)(children)


@torch.no_grad()
def take(fresh: Any, saved: Any) -> object:
    """`saved`; or `fresh` with its contents, where the script expects it to be filled in place."""
    if isinstance(fresh, torch.Tensor) and isinstance(saved, torch.Tensor):
        forms = [(t.layout, t.dtype, t.is_nested or t.shape) for t in (fresh, saved)]
        if forms[0] == forms[1] and fresh.layout == torch.sparse_coo:
            return fresh.copy_(saved)
    # It may get its tensors only later, while the script holds on to it.
    if (
        type(fresh) is type(saved)
        and isinstance(fresh, MutableMapping | list | collections.deque)
        and not fresh
    ):
        refill(fresh, list(items(saved)))
        return fresh
    return saved
