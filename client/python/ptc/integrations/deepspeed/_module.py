"""The engine's module: its parameters, at the best precision that there is, and its buffers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ptc._arrays import PerRank
from ptc.integrations.deepspeed import _internals
from ptc.torch import _exports, _trees, _values
from ptc.torch._entries import RankZero
from ptc.torch._index import WRAPPERS
from ptc.torch._ranks import Ranks
from ptc.torch._snapshot import Later, Snapshot

# DeepSpeed lets buffers drift apart, as batch norm's do, so each rank keeps its own. Larger ones
# are tables rather than statistics; they are saved once, and must be equal on all ranks.
_OWN_BUFFER_BYTES = 1 << 20


def plain(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in WRAPPERS)


class Module:
    """A view of the module as it is now.

    Attributes:
        names: All names of each parameter, by its id. A tied one is saved under the first.
    """

    def __init__(
        self, module: nn.Module, masters: Sequence[_internals.Master], ranks: Ranks
    ) -> None:
        self._module = module
        self._ranks = ranks
        self.names: dict[int, list[str]] = {}
        for name, parameter in module.named_parameters(remove_duplicate=False):
            self.names.setdefault(id(parameter), []).append(plain(name))
        held = {id(p): (master.tensor, span) for master in masters for p, span in master.spans}
        self._parameters = [
            (self.names[id(p)], *(held.get(id(p)) or _internals.own_part(p, ranks.rank)))
            for p in module.parameters()
        ]
        taken = {name for names in self.names.values() for name in names}
        self._buffers: dict[str, Any] = {
            name: value
            for name, value in module.state_dict(keep_vars=True).items()
            if id(value) not in self.names and plain(name) not in taken
        }

    def add_to(self, part: _trees.Part, key: str, own_key: str) -> None:
        for names, tensor, span in self._parameters:
            span.add_to(part, f"{key}.{names[0]}", tensor)
        own = {}
        for name, value in self._buffers.items():
            if _is_large(value):
                part.add(f"{key}.{plain(name)}", value)
                continue
            own[plain(name)] = value
            if not isinstance(value, torch.Tensor):
                RankZero(value).add_to(part, f"{key}.{plain(name)}", self._ranks)
            elif self._ranks.rank == 0:
                part.add(f"{key}.{plain(name)}", value)
        part.put(own_key, PerRank(_values.encode(own_key, own)))
        for name, record in _exports.record([self._root(key)]).items():
            part.put(name, record)

    def request(self, snapshot: Snapshot, key: str, own_key: str) -> Later:
        """A rank that has no buffers of its own in the snapshot gets rank 0's."""
        self._request_parameters(snapshot, f"{key}.")
        buffers = {name: self._request_buffer(snapshot, f"{key}.", name) for name in self._buffers}
        own = snapshot.value(own_key) if own_key in snapshot.saved else dict

        def finish() -> None:
            found: dict[str, Any] = own()
            self._load({name: found.get(plain(name), value()) for name, value in buffers.items()})

        return finish

    def request_weights(self, snapshot: Snapshot, key: str) -> Later:
        """From a file's tensors, whose names may lack the key."""
        names = [name for names in self.names.values() for name in names]
        prefix = max((f"{key}.", ""), key=_counter(names, snapshot))
        self._request_parameters(snapshot, prefix)
        buffers = {
            name: self._request_buffer(snapshot, prefix, name)
            for name, value in self._buffers.items()
            if isinstance(value, torch.Tensor)
        }
        return lambda: self._load({name: value() for name, value in buffers.items()})

    def _root(self, key: str) -> _exports.Root:
        """With the shapes and dtypes that are saved, which under ZeRO are not the module's."""
        state = {
            names[0]: torch.empty(span.shape, dtype=tensor.dtype, device="meta")
            for names, tensor, span in self._parameters
        }
        return _exports.Root(key, self._module, plain, state | self._buffers)

    def _request_parameters(self, snapshot: Snapshot, prefix: str) -> None:
        for names, tensor, span in self._parameters:
            name = next((name for name in names if prefix + name in snapshot.saved), names[0])
            span.request(snapshot, prefix + name, tensor)
            snapshot.wanted.update(prefix + name for name in names)

    def _request_buffer(self, snapshot: Snapshot, prefix: str, name: str) -> Later:
        if _is_large(value := self._buffers[name]):
            snapshot.tensor(prefix + plain(name), value)
            return lambda: value
        return snapshot.value(prefix + plain(name))

    def _load(self, buffers: dict[str, Any]) -> None:
        if buffers:
            self._module.load_state_dict(buffers, strict=False)


def _is_large(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.nbytes > _OWN_BUFFER_BYTES


def _counter(names: Sequence[str], snapshot: Snapshot) -> Callable[[str], int]:
    return lambda prefix: sum(prefix + name in snapshot.saved for name in names)
