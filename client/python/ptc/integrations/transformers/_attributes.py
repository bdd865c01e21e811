"""Keeps what callbacks, and a subclass of the Trainer, remember in their attributes.

Only attributes that have changed since `on_train_begin` are kept. The others are settings, which
each generation makes anew, and which may depend on its ranks.
"""

import collections
import datetime
import enum
import hashlib
import io
import pickle
import random
import types
import warnings
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor
from transformers.trainer_callback import ExportableState

from ptc.integrations.transformers import _internals

# By owner and name, each value as `torch.save` writes it.
Saved = dict[tuple[str, str], bytes]

_VALUES = (
    *(type(None), bool, int, float, complex, str, bytes, range, enum.Enum, PurePath),
    *(datetime.date, datetime.timedelta, np.ndarray, np.generic, torch.dtype),
    *(random.Random, np.random.Generator, np.random.RandomState, torch.Generator),
)
_LIBRARIES = {"accelerate", "datasets", "deepspeed", "peft", "torch", "transformers", "trl"}
_MAX_DEPTH = 8
# The name under which a callback's own `state_dict` is kept.
_ITSELF = ""


class Attributes:
    """Make it right after `on_train_begin`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._settings = {key: _digest(data) for key, data in self._dump()}

    def changed(self) -> Saved:
        return {key: data for key, data in self._dump() if _digest(data) != self._settings.get(key)}

    def restore(self, saved: Saved) -> None:
        owners = self._owners()
        for (title, name), data in saved.items():
            self._settings.pop((title, name), None)
            if title not in owners:
                continue
            owner = owners[title]
            value = torch.load(io.BytesIO(data), self._place, weights_only=False)
            present = owner if name == _ITSELF else getattr(owner, name, None)
            if isinstance(value, _StateDict):
                if not isinstance(present, Stateful):
                    _warn(title, name, "it does not exist yet when training resumes")
                    continue
                present.load_state_dict(value.state)
            else:
                setattr(owner, name, _assign(present, value))

    def _place(self, storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=self._trainer.args.device)

    def _owners(self) -> dict[str, Any]:
        owners = {"Trainer": self._trainer}
        seen: collections.Counter[str] = collections.Counter()
        for callback in self._trainer.callback_handler.callbacks:
            kind = type(callback)
            # The others of transformers are progress bars and loggers, which start afresh.
            if isinstance(callback, ExportableState) or _library(kind) != "transformers":
                owners[f"{kind.__name__}[{seen[kind.__name__]}]"] = callback
                seen[kind.__name__] += 1
        return owners

    def _dump(self) -> Iterator[tuple[tuple[str, str], bytes]]:
        for title, owner in self._owners().items():
            for name, value in self._values(owner).items():
                try:
                    if _is_data(value.state if isinstance(value, _StateDict) else value):
                        stream = io.BytesIO()
                        torch.save(value, stream)
                        yield (title, name), stream.getvalue()
                except (pickle.PicklingError, AttributeError, TypeError) as error:
                    _warn(title, name, str(error))

    def _values(self, owner: Any) -> dict[str, Any]:
        if owner is self._trainer:
            own = _internals.trainer_attributes()
            return {k: v for k, v in vars(owner).items() if k not in own and "_ptc_" not in k}
        if isinstance(owner, Stateful):
            return {_ITSELF: _StateDict(owner.state_dict())}
        values = dict(getattr(owner, "__dict__", {}))
        if isinstance(owner, ExportableState):
            values = owner.state().get("attributes", {}) | values
        for name, value in values.items():
            if self._is_own_stateful(value):
                values[name] = _StateDict(value.state_dict())
            elif isinstance(value, collections.defaultdict):  # Its factory may be a lambda.
                values[name] = dict(value)
        return values

    def _is_own_stateful(self, value: object) -> bool:
        """Such as an average of the weights, and not a reference to a part of the training."""
        if isinstance(value, nn.Module):
            trained = {id(module) for module in self._trainer.model.modules()}
            return not any(id(module) in trained for module in value.modules())
        return isinstance(value, Stateful) and not _from_library(value)


class _StateDict:
    def __init__(self, state: Any) -> None:
        self.state = state


def _is_data(value: object, depth: int = 0) -> bool:
    """False for what refers to the running process, such as a file, a model or a parameter."""
    if isinstance(value, DTensor) and not isinstance(value, nn.Parameter):
        raise TypeError("it holds sharded tensors")
    if isinstance(value, _VALUES) or type(value) is torch.Tensor:
        return True
    if isinstance(value, dict):
        parts = [*value.keys(), *value.values()]
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        parts = list(value)
    elif _is_record(value):
        parts = list(vars(value).values())
    else:
        return False
    return depth < _MAX_DEPTH and all(_is_data(part, depth + 1) for part in parts)


def _is_record(value: object) -> bool:
    """An object of the script's own whose attributes are all that it has."""
    plain = type(value).__new__ is object.__new__ or isinstance(value, types.SimpleNamespace)
    return plain and hasattr(value, "__dict__") and not _from_library(value)


def _from_library(value: object) -> bool:
    return any(_library(kind) in _LIBRARIES for kind in type(value).__mro__)


def _library(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _assign(present: Any, value: Any) -> Any:
    """Fills containers in place, as the script may hold other references to them."""
    if isinstance(present, dict) and isinstance(value, dict):
        items = {key: _assign(present.get(key), item) for key, item in value.items()}
        present.clear()
        for key, item in items.items():
            present[key] = item
    elif type(present) is not type(value):
        return value
    elif isinstance(present, list | collections.deque):
        present.clear()
        present.extend(value)
    elif isinstance(present, set):
        present.clear()
        present.update(value)
    elif isinstance(present, torch.Tensor) and present.shape == value.shape:
        present.detach().copy_(value)
    elif _is_record(present) and not isinstance(present, _VALUES):
        _assign(vars(present), vars(value))
    else:
        return value
    return present


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _warn(title: str, name: str, reason: str) -> None:
    warnings.warn(
        f"{title}.{name or 'state_dict()'} starts afresh after a rescale or a crash: {reason}",
        RuntimeWarning,
        stacklevel=2,
    )
