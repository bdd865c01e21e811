"""Serialises the values of a state dict that are not tensors.

The daemon compares the digests of replicas, so equal values must give equal bytes in every process.
A plain pickle does not: it records which objects are identical, the order of sets and dicts, and
the addresses of tensors' storage.
"""

import collections
import io
import pickle
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from ptc._arrays import Opaque, PerRank
from ptc._errors import Error

# A rank that did not exist at a save is told nothing of its per-rank values, and DCP would call
# their keys missing. So each comes with a replicated marker, named with this suffix.
PER_RANK_SUFFIX = "/per_rank"

_MARKER = Opaque(np.zeros(1, np.uint8))
_PROTOCOL = 4
_SMALLEST_SIZE_BYTES = 64


def entries(name: str, value: object) -> dict[str, object]:
    """What `Job.save` takes for a value, which may be a `PerRank`."""
    if isinstance(value, PerRank):
        return {name: PerRank(encode(name, value.value)), name + PER_RANK_SUFFIX: _MARKER}
    return {name: encode(name, value)}


def encode(name: str, value: object) -> Opaque:
    """Pads to a power of two, so that the size rarely changes from one step to the next."""
    try:
        data = _dumps(value)
    except RecursionError:
        raise Error(f"cannot save {name!r}: it contains itself, or is nested too deeply") from None
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise Error(f"cannot save {name!r}: {error}") from error
    size_bytes = max(_SMALLEST_SIZE_BYTES, 1 << (len(data) - 1).bit_length())
    return Opaque(np.frombuffer(data.ljust(size_bytes, b"\0"), np.uint8))


def decode(value: Opaque) -> Any:
    """Unpickles, and so runs what the job's own workers saved. Pickle ignores the padding."""
    return _Unpickler(io.BytesIO(value.array.tobytes())).load()


def _dumps(value: object) -> bytes:
    stream = io.BytesIO()
    pickler = _Pickler(stream, _PROTOCOL)
    pickler.fast = True  # No memo, so identity leaves no trace.
    pickler.dump(value)
    return stream.getvalue()


def _sorted_items(mapping: dict[Any, Any]) -> list[tuple[Any, Any]]:
    return sorted(mapping.items(), key=lambda item: _dumps(item[0]))


class _Pickler(pickle.Pickler):
    # The only hook that sees the built-in containers. Its result is pickled in their place.
    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        kind = type(value)
        if kind is dict:
            return "container", kind, _sorted_items(value)
        if kind is set or kind is frozenset:
            return "container", kind, sorted(value, key=_dumps)
        if kind is collections.defaultdict:
            return "container", kind, value.default_factory, _sorted_items(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            return "array", value.dtype, value.shape, value.tobytes()
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            flat = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
            data = flat.view(-1).view(torch.uint8).numpy()
            return "tensor", value.dtype, tuple(value.shape), data
        if kind is DTensor:
            raise TypeError("it has a DTensor inside, which only dicts and lists may have")
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, record: Any) -> Any:
        match record:
            case ("container", kind, *arguments):
                return kind(*arguments)
            case ("array", dtype, shape, data):
                return np.ndarray(shape, dtype, bytearray(data))
            case ("tensor", dtype, shape, data):
                tensor = torch.empty(shape, dtype=dtype, device="cpu")
                tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(data))
                return tensor
        raise Error(f"a saved value has a record of kind {record[0]!r}, which needs a newer ptc")
