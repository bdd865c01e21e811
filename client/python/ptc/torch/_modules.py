"""Saves and restores modules, under names that no wrapper changes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from ptc._errors import Error
from ptc.torch import _trees
from ptc.torch._snapshot import Later, Snapshot

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


class Module:
    """A module's tensors as they are now."""

    def __init__(self, key: str, module: nn.Module) -> None:
        self._key = key
        self._module = module
        inner = dict(module.named_modules())
        if any(isinstance(part, FullyShardedDataParallel) for part in inner.values()):
            raise Error(f"{key!r} uses FSDP1; use fully_shard, or dcp.save with a ptc.torch.Writer")
        self._replicas = {
            f"{path}." if path else "": part
            for path, part in reversed(inner.items())
            if isinstance(part, DistributedDataParallel)
        }
        # First, because it makes FSDP2 put its sharded parameters back.
        self._state: dict[str, Any] = module.state_dict()
        self.parameters = {
            f"{key}.{self._plain(name)}": parameter
            for name, parameter in module.named_parameters(remove_duplicate=False)
        }

    def add_to(self, part: _trees.Part) -> None:
        for replica in self._replicas.values():
            # Batch norm's statistics differ by rank until the next forward pass does this.
            syncs = getattr(replica, "forward_sync_buffers", replica.broadcast_buffers)
            if syncs and replica.modules_buffers:
                replica._sync_buffers()
        for name, value in self._state.items():
            part.add(f"{self._key}.{self._plain(name)}", value)

    def request(self, snapshot: Snapshot) -> Later:
        values = {
            name: _trees.request(snapshot, f"{self._key}.{self._plain(name)}", value)
            for name, value in self._state.items()
        }
        return lambda: self._load(values)

    def request_weights(self, snapshot: Snapshot) -> Later:
        """From a file's tensors, whose names may lack the key, and which has tied weights once."""
        tensors = {
            self._plain(name): value
            for name, value in self._state.items()
            if isinstance(value, torch.Tensor)
        }
        prefix = max((f"{self._key}.", ""), key=_counter(tensors, snapshot))
        parameters = {name: self.parameters.get(f"{self._key}.{name}") for name in tensors}
        found = {id(parameters[name]) for name in tensors if prefix + name in snapshot.saved}
        for name, tensor in tensors.items():
            tied = parameters[name] is not None and id(parameters[name]) in found
            if prefix + name in snapshot.saved or not tied:
                snapshot.tensor(prefix + name, tensor)
        return lambda: self._load({})

    def _load(self, values: dict[str, Later]) -> None:
        """The tensors are in place already, but hooks and extra state need the call."""
        self._state.update((name, value()) for name, value in values.items())
        self._module.load_state_dict(self._state)

    def _plain(self, name: str) -> str:
        for path in self._replicas:
            if name.startswith(f"{path}module."):
                name = path + name.removeprefix(f"{path}module.")
        return ".".join(word for word in name.split(".") if word not in _WRAPPERS)


def _counter(names: dict[str, torch.Tensor], snapshot: Snapshot) -> Callable[[str], int]:
    return lambda prefix: sum(prefix + name in snapshot.saved for name in names)
