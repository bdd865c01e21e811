"""The dict that a user gives to `Training.restore`, entry by entry."""

import collections
from collections.abc import MutableMapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.checkpoint.stateful import Stateful

from ptc._errors import Error
from ptc.torch import _trees
from ptc.torch._entries import Entry
from ptc.torch._modules import Module
from ptc.torch._optimizers import Optimizer
from ptc.torch._ranks import Ranks
from ptc.torch._snapshot import Later, Snapshot

T = TypeVar("T")

# Of the way in which a state is laid out in a snapshot.
VERSION = 1
# The names of what `Training` saves for itself begin with this.
OWN_PREFIX = "ptc."


def members(value: object, kind: type[T]) -> list[T]:
    """A list of modules or of optimizers counts as one, as for a rank with several stages."""
    values = value if isinstance(value, list | tuple) else [value]
    return list(values) if all(isinstance(member, kind) for member in values) else []


class State:
    """A view of the user's dict as it is now, for one save or restore."""

    def __init__(self, entries: MutableMapping[str, Any], ranks: Ranks) -> None:
        if not isinstance(entries, MutableMapping):
            raise Error(f"the state must be a dict, not a {type(entries).__name__}")
        self._entries = entries
        self._ranks = ranks
        self._custom: dict[str, Entry] = {}
        self._modules: list[Module] = []
        self._others: dict[str, Any] = {}
        optimizers = []
        for key, value in entries.items():
            if not isinstance(key, str) or f"{key}.".startswith(OWN_PREFIX):
                raise Error(f"a key of the state is a string other than 'ptc', and {key!r} is not")
            if isinstance(value, Entry):
                self._custom[key] = value
            elif modules := members(value, nn.Module):
                self._modules += (Module(key, module) for module in modules)
            elif found := members(value, torch.optim.Optimizer):
                optimizers += [(key, optimizer) for optimizer in found]
            else:
                self._others[key] = value.state_dict() if isinstance(value, Stateful) else value
        names = collections.defaultdict(list)
        for parameters in (*(module.parameters for module in self._modules), self._others):
            for name, parameter in parameters.items():
                names[id(parameter)].append(name)
        self._optimizers = [Optimizer(key, optimizer, names) for key, optimizer in optimizers]

    def part(self) -> _trees.Part:
        part = _trees.Part()
        for key, entry in self._custom.items():
            entry.add_to(part, key, self._ranks)
        for module in self._modules:
            module.add_to(part)
        for optimizer in self._optimizers:
            optimizer.add_to(part)
        for key, value in self._others.items():
            part.add(key, value)
        return part

    def allocate(self, snapshot: Snapshot) -> dict[str, torch.Tensor]:
        """Spare tensors for a `request` of a snapshot like this one."""
        made = (optimizer.allocate(snapshot) for optimizer in self._optimizers)
        return {name: tensor for tensors in made for name, tensor in tensors.items()}

    def request(self, snapshot: Snapshot, spares: dict[str, torch.Tensor]) -> list[Later]:
        """Returns what is left to do after the load."""
        return [
            *(entry.request(snapshot, key, self._ranks) for key, entry in self._custom.items()),
            *(module.request(snapshot) for module in self._modules),
            *(optimizer.request(snapshot, spares) for optimizer in self._optimizers),
            *(
                self._setter(key, _trees.request(snapshot, key, value))
                for key, value in self._others.items()
            ),
        ]

    def request_weights(self, snapshot: Snapshot) -> list[Later]:
        """Modules must be there in full. Any other entry has all of its tensors there, or none."""
        rest = [module.request_weights(snapshot) for module in self._modules]
        for key, entry in self._custom.items():
            rest.append(entry.request_weights(snapshot, key, self._ranks))
        for key, value in self._others.items():
            tensors = _trees.tensors_in(key, value)
            if tensors.keys() & snapshot.saved.keys():
                for name, tensor in tensors.items():
                    snapshot.tensor(name, tensor)
                rest.append(self._setter(key, lambda value=value: value))  # type: ignore[misc]
        if not self._modules and not snapshot.wanted:
            raise Error(f"the snapshot of step {snapshot.step} has only weights, for no module")
        return rest

    def _setter(self, key: str, value: Later) -> Later:
        if isinstance(owner := self._entries[key], Stateful):
            return lambda: owner.load_state_dict(value())
        return lambda: self._entries.update({key: value()})
