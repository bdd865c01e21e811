"""Saves and restores optimizers by parameter name, so that any pipeline stage finds its own.

`KEY.state.PARAMETER.NAME` is one entry of a parameter's state, and `KEY.param_groups.PARAMETER`
has the settings of its group. A fresh optimizer's state is made from the snapshot's own list.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import _init_optim_state
from torch.distributed.tensor import DTensor

from ptc._errors import Error
from ptc.torch import _tensors, _trees, _values
from ptc.torch._snapshot import Later, Snapshot

_MEMBERS = ("params", "param_names")
_STANDARD_KEYS = ("state", "param_groups")

Allocate = Callable[..., torch.Tensor]


class Optimizer:
    """An optimizer's state as it is now. `names` has all names of each parameter, by its id."""

    def __init__(
        self, key: str, optimizer: torch.optim.Optimizer, names: Mapping[int, list[str]]
    ) -> None:
        self._key = key
        self._optimizer = optimizer
        self._packed = optimizer.state_dict()
        self._parameters: dict[int, torch.Tensor] = {
            index: parameter
            for packed, group in zip(
                self._packed["param_groups"], optimizer.param_groups, strict=True
            )
            for index, parameter in zip(packed["params"], group["params"], strict=True)
        }
        for parameter in self._parameters.values():
            if id(parameter) not in names:
                raise Error(
                    f"{key!r} has a parameter of shape {list(parameter.shape)} that belongs to no "
                    "module of the state. Make the optimizer after the model has been sharded"
                )
        self._names = {index: names[id(p)] for index, p in self._parameters.items()}

    def add_to(self, part: _trees.Part) -> None:
        for group in self._packed["param_groups"]:
            settings = {name: value for name, value in group.items() if name not in _MEMBERS}
            encoded = _values.encode(f"{self._key}.param_groups", settings)
            for index in group["params"]:
                part.put(self._settings_name(self._names[index][0]), encoded)
        for index, state in self._packed["state"].items():
            for entry, value in state.items():
                name = f"{self._key}.state.{self._names[index][0]}.{entry}"
                if isinstance(value, torch.Tensor):
                    part.add(name, value)
                else:
                    part.put(name, _values.encode(name, value))
        for name, value in self._extras():
            part.add(f"{self._key}.{name}", value)

    def allocate(self, snapshot: Snapshot) -> dict[str, torch.Tensor]:
        """Makes and touches the large tensors that `request` would need for such a snapshot."""
        made = {
            name: self._like_parameter(snapshot, index, entry, name, torch.zeros_like)
            for index, entry, name in self._saved_entries(snapshot)
            if self._existing(snapshot, index, entry, name) is None
        }
        return {name: tensor for name, tensor in made.items() if tensor is not None}

    def request(self, snapshot: Snapshot, spares: Mapping[str, torch.Tensor]) -> Later:
        groups = [self._request_settings(snapshot, group) for group in self._packed["param_groups"]]
        entries: list[tuple[int, str, Later]] = []
        for index, entry, name in self._saved_entries(snapshot):
            target = self._target(snapshot, index, entry, name, spares.get(name))
            entries.append((index, entry, _trees.request(snapshot, name, target)))
        extras = {
            name: _trees.request(snapshot, f"{self._key}.{name}", value)
            for name, value in self._extras()
        }
        return lambda: self._load(groups, entries, extras)

    def _load(
        self,
        groups: list[Later],
        entries: list[tuple[int, str, Later]],
        extras: dict[str, Later],
    ) -> None:
        state: dict[int, dict[str, Any]] = {}
        for index, entry, value in entries:
            state.setdefault(index, {})[entry] = value()
        settings = [group() for group in groups]
        packed = {name: value() for name, value in extras.items()}
        self._optimizer.load_state_dict({**packed, "state": state, "param_groups": settings})
        # That call casts all state to its parameter's dtype, which would round fp32 moments.
        for index, saved in state.items():
            own = self._optimizer.state.get(self._parameters[index], {})
            for entry, value in saved.items():
                cast = own.get(entry)
                if type(cast) in (torch.Tensor, DTensor) and cast.dtype != value.dtype:
                    own[entry] = value.to(cast.device)

    def _request_settings(self, snapshot: Snapshot, group: dict[str, Any]) -> Later:
        names = [self._settings_name(self._name(snapshot, index)) for index in group["params"]]
        saved = [snapshot.opaque(name) for name in names]

        def settings() -> dict[str, Any]:
            for name, other in zip(names, saved, strict=True):
                if other.array.tobytes() != saved[0].array.tobytes():
                    raise Error(
                        f"{names[0]!r} and {name!r} are one group now, but were saved as "
                        f"{_values.decode(saved[0])} and {_values.decode(other)}"
                    )
            loaded: dict[str, Any] = _values.decode(saved[0]) if saved else {}
            for name, value in loaded.items():
                if isinstance(value, torch.Tensor) and isinstance(group.get(name), torch.Tensor):
                    loaded[name] = value.to(group[name].device)
            return group | loaded

        return settings

    def _target(
        self, snapshot: Snapshot, index: int, entry: str, name: str, spare: torch.Tensor | None
    ) -> torch.Tensor | None:
        """The tensor to fill; None for a value, or for a whole tensor on the CPU."""
        if (existing := self._existing(snapshot, index, entry, name)) is not None:
            return existing
        if spare is not None and _fits(spare, snapshot, name):
            return spare
        target = self._like_parameter(snapshot, index, entry, name, torch.empty_like)
        saved = snapshot.saved[name]
        sharded = isinstance(self._parameters[index], DTensor)
        if target is None and sharded and saved.shape and not saved.opaque:
            # Only the optimizer knows how it cuts a tensor of another shape, such as Adafactor's.
            self._optimizer.zero_grad()
            _init_optim_state(self._optimizer)
            if (target := self._existing(snapshot, index, entry, name)) is None:
                raise Error(f"{self._key!r} makes no tensor like {name!r} of the snapshot")
        return target

    def _existing(
        self, snapshot: Snapshot, index: int, entry: str, name: str
    ) -> torch.Tensor | None:
        value = self._optimizer.state.get(self._parameters[index], {}).get(entry)
        return value if isinstance(value, torch.Tensor) and _fits(value, snapshot, name) else None

    def _like_parameter(
        self, snapshot: Snapshot, index: int, entry: str, name: str, allocate: Allocate
    ) -> torch.Tensor | None:
        saved, parameter = snapshot.saved[name], self._parameters[index]
        counter = entry == "step" and not saved.shape
        if saved.opaque or counter or list(saved.shape) != list(parameter.shape):
            return None
        return allocate(parameter, dtype=_tensors.DTYPES[saved.dtype])

    def _saved_entries(self, snapshot: Snapshot) -> Iterator[tuple[int, str, str]]:
        """The parameter, the entry and the full name of all that is saved for our parameters."""
        owners = {f"{self._key}.state.{self._name(snapshot, i)}": i for i in self._parameters}
        for name in snapshot.saved:
            owner = name
            while owner and (owner := owner.rpartition(".")[0]) not in owners:
                pass
            if owner:
                yield owners[owner], name.removeprefix(f"{owner}."), name

    def _name(self, snapshot: Snapshot, index: int) -> str:
        """A tied parameter may have been saved under any of its names."""
        names = self._names[index]
        return next((n for n in names if self._settings_name(n) in snapshot.saved), names[0])

    def _settings_name(self, parameter: str) -> str:
        return f"{self._key}.param_groups.{parameter}"

    def _extras(self) -> list[tuple[str, object]]:
        return [(name, value) for name, value in self._packed.items() if name not in _STANDARD_KEYS]


def _fits(tensor: torch.Tensor, snapshot: Snapshot, name: str) -> bool:
    saved = snapshot.saved[name]
    same_shape = list(saved.shape) == list(tensor.shape)
    return not saved.opaque and same_shape and _tensors.DTYPES[saved.dtype] == tensor.dtype
