"""A Megatron model, as an entry of a session's state."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedBase,
    ShardedObject,
    is_main_replica,
)
from megatron.core.utils import unwrap_model

from ptc._errors import Error
from ptc.integrations.megatron import _internals, _pieces
from ptc.integrations.megatron._pieces import Piece, Request
from ptc.torch import _values
from ptc.torch._entries import Entry
from ptc.torch._ranks import Ranks
from ptc.torch._snapshot import Later, Snapshot
from ptc.torch._trees import Part


def is_megatron_model(value: object) -> bool:
    return isinstance(value, torch.nn.Module) and hasattr(unwrap_model(value), "sharded_state_dict")


class Model(Entry):
    """A rank's chunks of a model. Tensors have the keys of `sharded_state_dict`, after `prefix`."""

    def __init__(self, chunks: Sequence[Any], prefix: str = "") -> None:
        self._chunks = chunks
        self._prefix = prefix
        self._modules = [unwrap_model(chunk) for chunk in chunks]
        self._described: dict[Any, dict[str, Any]] = {}
        for module in self._modules:
            if not hasattr(module, "sharded_state_dict"):
                raise Error(
                    f"a {type(module).__name__} has no sharded_state_dict; pass a MegatronModule, "
                    "bare or in Megatron's DistributedDataParallel"
                )

    @property
    def can_save(self) -> bool:
        """False if weights are yet to be gathered, and the script has destroyed the groups."""
        return _internals.has_groups() or not any(map(_internals.gathers_late, self._chunks))

    def tensor_entries(self) -> dict[int, Any]:
        """By the `id` of their data."""
        entries = (entry for _, _, entry in self._entries())
        return {id(entry.data): entry for entry in entries if _pieces.is_tensor_entry(entry)}

    def add_to(self, part: Part, key: str, ranks: Ranks) -> None:
        # A collective call, but all ranks save the same steps.
        for chunk in filter(_internals.gathers_late, self._chunks):
            chunk.start_param_sync(force_sync=True)
        pieces: list[Piece] = []
        for _, local_key, entry in self._entries():
            # Every rank saves its parameters, so that its next load is local and replicas are
            # compared. Other replicas may differ, and as in Megatron's files the main one counts.
            if not _pieces.is_tensor_entry(entry):
                name, value = self._object(local_key, entry)
                main = is_main_replica(getattr(entry, "replica_id", ranks.rank))
                if main and value is not None and name not in part:
                    part.put(name, _values.encode(name, value))
            elif isinstance(entry.data, torch.nn.Parameter) or is_main_replica(entry.replica_id):
                pieces += _pieces.cut(entry, entry.data)[0]
        _pieces.add_to(part, ((self._prefix + piece.name, piece) for piece in pieces))

    def request(self, snapshot: Snapshot, key: str, ranks: Ranks) -> Later:
        return self._request(snapshot, ranks, lambda piece: (self._prefix + piece.name, False))

    def request_weights(self, snapshot: Snapshot, key: str, ranks: Ranks) -> Later:
        def find(piece: Piece) -> tuple[str, bool]:
            name, stacked = self._prefix + piece.name, self._prefix + piece.source.key
            return (stacked, True) if stacked in snapshot.saved else (name, False)

        return self._request(snapshot, ranks, find)

    def _request(
        self, snapshot: Snapshot, ranks: Ranks, find: Callable[[Piece], tuple[str, bool]]
    ) -> Later:
        request = Request(snapshot, ranks.job)
        merges = []
        values: dict[Any, dict[str, Later]] = collections.defaultdict(dict)
        for module, local_key, entry in self._entries():
            if _pieces.is_tensor_entry(entry):
                pieces, merge = _pieces.cut(entry, entry.data)
                merges.append(merge)
                for piece in pieces:
                    name, stacked = find(piece)
                    request.add(name, piece, stacked=stacked)
                values[module][local_key] = lambda entry=entry: entry.data  # type: ignore[misc]
            else:
                name, fresh = self._object(local_key, entry)
                if name in snapshot.saved or not (fresh is None or snapshot.only_tensors):
                    values[module][local_key] = snapshot.value(name)

        def finish() -> None:
            request.load()
            for merge in merges:
                merge()
            # For extra state, hooks, and entries that are copies. The rest is in its place.
            for module, own in values.items():
                module.load_state_dict({name: get() for name, get in own.items()}, strict=False)

        return finish

    def _entries(self) -> Iterator[tuple[Any, str, Any]]:
        for module in self._modules:
            for local_key, entry in self._sharded_state_dict(module).items():
                if isinstance(entry, dict | list):
                    raise Error(f"cannot save {local_key!r}: a sharded_state_dict must be flat")
                if not isinstance(entry, LocalNonpersistentObject):
                    yield module, local_key, entry

    def _sharded_state_dict(self, module: Any) -> dict[str, Any]:
        """That call needs the groups. Without them, its last result gets the present values."""
        if _internals.has_groups() or module not in self._described:
            self._described[module] = module.sharded_state_dict()
            return self._described[module]
        described, now = dict(self._described[module]), module.state_dict(keep_vars=True)
        for name in described.keys() & now.keys():
            entry, value = described[name], now[name]
            is_sharded = isinstance(entry, ShardedBase)
            described[name] = dataclasses.replace(entry, data=value) if is_sharded else value
        return described

    def _object(self, local_key: str, entry: Any) -> tuple[str, Any]:
        if isinstance(entry, ShardedObject):
            return self._prefix + entry.unique_key, entry.data
        return self._prefix + local_key, entry
