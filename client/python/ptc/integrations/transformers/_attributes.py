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
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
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
# So many values of each of a module's tensors tell whether it has changed.
_SAMPLE_SIZE = 4096
# The name under which a callback's own `state_dict` is kept.
_ITSELF = ""


class Attributes:
    """Make it right after `on_train_begin`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._settings = dict(self._each(lambda _, value: _digest(value)))

    def changed(self) -> Saved:
        def dump(key: tuple[str, str], value: Any) -> bytes:
            same = key in self._settings and _digest(value) == self._settings[key]
            return b"" if same else _dump(value)

        return {key: data for key, data in self._each(dump) if data}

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

    def _each(
        self, convert: Callable[[tuple[str, str], Any], bytes]
    ) -> Iterator[tuple[tuple[str, str], bytes]]:
        for title, owner in self._owners().items():
            for name, value in self._values(owner).items():
                try:
                    if _is_data(value.state if isinstance(value, _StateDict) else value):
                        yield (title, name), convert((title, name), value)
                except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
                    _warn(title, name, str(error))

    def _values(self, owner: Any) -> dict[str, Any]:
        values = dict(getattr(owner, "__dict__", {}))
        if owner is self._trainer:
            own = _internals.trainer_attributes()
            values = {k: v for k, v in values.items() if k not in own and "_ptc_" not in k}
        elif isinstance(owner, Stateful):
            return {_ITSELF: _StateDict(owner.state_dict())}
        elif isinstance(owner, ExportableState):
            values = owner.state().get("attributes", {}) | values
        for name, value in values.items():
            if self._is_own_stateful(value):
                if isinstance(value, nn.Module) and _internals.is_partitioned(value):
                    _warn(type(owner).__name__, name, "it holds sharded tensors")
                    continue
                kind = _Weights if isinstance(value, nn.Module) else _StateDict
                values[name] = kind(value.state_dict())
            elif type(value) is nn.Parameter:
                if not any(value is other for other in self._trainer.model.parameters()):
                    values[name] = value.detach()
            elif isinstance(value, collections.defaultdict):  # Its factory may be a lambda.
                values[name] = dict(value)
        return values

    def _is_own_stateful(self, value: object) -> bool:
        """Such as an average of the weights, and not a reference to a part of the training."""
        if isinstance(value, nn.Module):
            trained = {id(module) for module in self._trainer.model.modules()}
            return not any(id(module) in trained for module in value.modules())
        if isinstance(value, Optimizer | LRScheduler):
            trainer = self._trainer
            parts = (
                *_layers(trainer.optimizer, "optimizer"),
                *_layers(trainer.lr_scheduler, "scheduler"),
            )
            return not any(value is part for part in parts)
        return isinstance(value, Stateful) and not _from_library(value)


class _StateDict:
    def __init__(self, state: Any) -> None:
        self.state = state


class _Weights(_StateDict):
    """A module's. It may be a frozen teacher, which is too large to read in full at every save."""


def _layers(wrapper: Any, inner: str) -> Iterator[Any]:
    """`wrapper`, and all that it wraps."""
    while wrapper is not None:
        yield wrapper
        wrapper = vars(wrapper).get(inner)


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
    elif isinstance(present, nn.Parameter) and isinstance(value, torch.Tensor):
        present.detach().copy_(value)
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


def _dump(value: object) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def _digest(value: object) -> bytes:
    if isinstance(value, _Weights):
        value = [_sample(part) if torch.is_tensor(part) else part for part in value.state.values()]
    return hashlib.sha256(_dump(value)).digest()


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    # An odd stride, so that it does not stay in a few columns of a matrix.
    return tensor.flatten()[:: tensor.numel() // _SAMPLE_SIZE | 1].clone()


def _warn(title: str, name: str, reason: str) -> None:
    warnings.warn(
        f"{title}.{name or 'state_dict()'} starts afresh after a rescale or a crash: {reason}",
        RuntimeWarning,
        stacklevel=2,
    )
