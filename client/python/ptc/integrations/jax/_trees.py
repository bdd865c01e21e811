"""Saves and restores a pytree. A leaf is named by its path, joined with dots.

The script gives the structure and the shardings. The snapshot gives each leaf's type, which
training may have changed: a step counter often begins as the number 0, and goes on as an array.
"""

import io
import json
import pickle
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from ptc._arrays import Opaque, PerRank, Shard
from ptc._errors import Error
from ptc._job import Job
from ptc._proto import worker_pb2 as pb
from ptc.integrations.jax import _arrays

_VERSION = 1
_RECORD = "ptc.jax"
_PICKLE_PROTOCOL = 4
_SMALLEST_SIZE_BYTES = 64
_EXAMPLES = 3


def named_leaves(tree: Any) -> dict[str, Any]:
    """In the order of `jax.tree.leaves`."""
    leaves: dict[str, Any] = {}
    for path, leaf in jax.tree_util.tree_leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "state"
        if name in leaves or name == _RECORD:
            raise Error(f"the name {name!r} is taken twice in the state; change one of its keys")
        leaves[name] = leaf
    return leaves


def shapes(leaves: Mapping[str, Any]) -> dict[str, tuple[int, ...] | None]:
    """The shape that a restore into each leaf needs, or None if any will do."""
    fixed = jax.Array | jax.ShapeDtypeStruct
    return {name: leaf.shape if isinstance(leaf, fixed) else None for name, leaf in leaves.items()}


def check_restorable(
    leaves: Mapping[str, Any], given: Mapping[str, tuple[int, ...] | None]
) -> None:
    """Refuses a state that would not fit into what the script has `given` to `restore`."""
    if changed := sorted(leaves.keys() ^ given.keys()):
        raise Error(
            f"the states of end_step and restore differ in {_some(changed)}, so a restart could "
            "not restore this one. Give both the same structure; for what grows, use a numpy array"
        )
    for name, leaf in leaves.items():
        if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise Error(f"{name!r} has no data; call end_step outside jit, with the state's arrays")
        if isinstance(leaf, jax.Array) and given[name] not in (None, leaf.shape):
            raise Error(
                f"{name!r} has shape {leaf.shape}, but restore was given {given[name]}, so a "
                "restart could not restore it. For what changes its shape, use a numpy array"
            )


def part(leaves: Mapping[str, Any], constants: Mapping[str, int]) -> dict[str, object]:
    """This process's part of a snapshot. It waits for the devices."""
    if gone := deleted(leaves):
        raise Error(
            f"{_some(gone)} has been donated; give end_step the state that the step returned"
        )
    # All copies start before the first is waited for.
    copies = {
        name: _arrays.start_copy(leaf)
        for name, leaf in leaves.items()
        if isinstance(leaf, jax.Array)
    }
    entries: dict[str, object] = {}
    arrays: dict[str, _arrays.Traits] = {}
    for name, leaf in leaves.items():
        if name in copies:
            entries[name], arrays[name] = _arrays.as_shards(leaf, copies[name])
        elif isinstance(leaf, PerRank):
            entries[name] = PerRank(_pickled(name, leaf.value))
        elif type(leaf) is np.ndarray and _arrays.is_storable(leaf.dtype):
            entries[name] = Shard(leaf, leaf.shape)
        else:
            entries[name] = _pickled(name, leaf)
    per_rank = [name for name, leaf in leaves.items() if isinstance(leaf, PerRank)]
    record = {"version": _VERSION, "constants": constants, "arrays": arrays, "per_rank": per_rank}
    entries[_RECORD] = _padded(json.dumps(record, sort_keys=True).encode(), b" ")
    return entries


def deleted(leaves: Mapping[str, Any]) -> list[str]:
    arrays = ((name, leaf) for name, leaf in leaves.items() if isinstance(leaf, jax.Array))
    return [name for name, array in arrays if array.is_deleted()]


class Snapshot:
    """The snapshot that this generation starts from.

    Attributes:
        found: Whether there is one.
        resumes: Whether it is one of training, and not of weights alone, as from `ptcctl import`.
        step: Its step, or 0.
        constants: What the job's first generation has fixed.
    """

    def __init__(self, job: Job, timeout: float) -> None:
        self._job = job
        self._timeout = timeout
        described = job._describe(None, timeout)
        self._saved = {tensor.name: tensor for tensor in described.tensors}
        self.found = described.HasField("step")
        self.resumes = _RECORD in self._saved
        self.step = described.step
        self._record: dict[str, Any] = {"constants": {}, "arrays": {}, "per_rank": []}
        if self.resumes:
            record = _room_for(self._saved.pop(_RECORD))
            job.load(into={_RECORD: record}, step=self.step, timeout=timeout)
            self._record = json.loads(record.array.tobytes())
            if (version := self._record["version"]) > _VERSION:
                raise Error(f"the snapshot has version {version}, which needs a newer ptc")
        elif any(tensor.opaque for tensor in self._saved.values()):
            raise Error(f"job {job.name!r} has the state of another framework; use a new job")
        self.constants: dict[str, int] = self._record["constants"]

    def load(self, leaves: Mapping[str, Any]) -> dict[str, Any]:
        """The saved value of each leaf. Of weights alone, only those that the snapshot has."""
        into: dict[str, object] = {}
        makers: dict[str, Callable[[], Any]] = {}
        for name, leaf in leaves.items():
            if name in self._saved:
                into[name], makers[name] = self._request(self._saved[name], leaf)
            elif self.resumes and name not in self._record["per_rank"]:
                raise Error(
                    f"the snapshot of step {self.step} has no {name!r}; give restore the "
                    "structure that was saved, and add new leaves in a new job"
                )
        unloaded = sorted(self._saved.keys() - into.keys())
        if not self.resumes and not into:
            raise Error(
                f"the snapshot has {_some(unloaded)}, and the state none of them: its leaves are "
                f"named {_some(list(leaves))}. Give the state the structure of the imported names"
            )
        if unloaded and self._job.rank == 0:
            message = f"the state lacks {_some(unloaded)}, so the next snapshot will too"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        self._job.load(into=into, step=self.step, timeout=self._timeout)
        into.clear()
        # Each host buffer is freed as soon as its devices have the data.
        return {name: makers.pop(name)() for name in list(makers)}

    def _request(self, saved: pb.Tensor, like: Any) -> tuple[object, Callable[[], Any]]:
        name = saved.name
        if saved.opaque:
            data = _room_for(saved)
            if saved.per_rank:
                return PerRank(data), lambda: PerRank(pickle.loads(data.array.tobytes()))
            return data, lambda: pickle.loads(data.array.tobytes())
        if self.resumes:
            if name in self._record["arrays"]:
                return _arrays.request(name, saved, self._record["arrays"][name], like)
        elif not isinstance(like, np.ndarray):
            return _arrays.request(name, saved, None, like)
        array = np.empty(tuple(saved.shape), _arrays.dtype_of(saved))
        return Shard(array, array.shape), lambda: array


def _pickled(name: str, value: object) -> Opaque:
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, _PICKLE_PROTOCOL)
    pickler.fast = True  # No memo, so that equal values give equal bytes in every process.
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise Error(
            f"cannot save {name!r}: {error}. Take it out of the state, or register its class as a "
            "pytree"
        ) from error
    return _padded(stream.getvalue(), b"\0")


def _padded(data: bytes, filler: bytes) -> Opaque:
    """To a power of two, so that the size rarely changes from one step to the next."""
    size_bytes = max(_SMALLEST_SIZE_BYTES, 1 << (len(data) - 1).bit_length())
    return Opaque(np.frombuffer(data.ljust(size_bytes, filler), np.uint8))


def _room_for(saved: pb.Tensor) -> Opaque:
    return Opaque(np.empty(tuple(saved.shape), np.uint8))


def _some(names: list[str]) -> str:
    rest = f" and {len(names) - _EXAMPLES} more" if len(names) > _EXAMPLES else ""
    return ", ".join(map(repr, names[:_EXAMPLES])) + rest
