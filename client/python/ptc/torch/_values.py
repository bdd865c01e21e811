"""Serialises the values of a state dict that are not tensors.

The daemon compares the digests of replicas, so `encode` gives equal values equal bytes in every
process. A plain pickle does not: it records which objects are identical, the order of sets and
dicts, and the addresses of tensors' storage. `encode_exactly` keeps identity and order, and is for
values that only one rank saves. `decode` reads both.
"""

import collections
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from ptc._arrays import Opaque, PerRank
from ptc._errors import Error
from ptc.torch import _internals

# A rank that did not exist at a save is told nothing of its per-rank values, and DCP would call
# their keys missing. So each comes with a replicated marker, named with this suffix.
PER_RANK_SUFFIX = "/per_rank"

_MARKER = Opaque(np.zeros(1, np.uint8))
_PROTOCOL = 4
_SMALLEST_SIZE_BYTES = 64
_SCALARS = frozenset((int, float, str, bytes, bool, type(None)))
_FAILURES = (pickle.PicklingError, AttributeError, TypeError, ValueError, RuntimeError)

# The name of an object that is saved elsewhere in the state, so that a value only refers to it.
NameOf = Callable[[object], str | None]


class TooDeepError(Error):
    """The value may contain itself, which only `encode_exactly` can record."""


def entries(name: str, value: object) -> dict[str, object]:
    """What `Job.save` takes for a value, which may be a `PerRank`."""
    if isinstance(value, PerRank):
        return {name: PerRank(encode_exactly(name, value.value)), name + PER_RANK_SUFFIX: _MARKER}
    return {name: encode(name, value)}


def encode(name: str, value: object, name_of: NameOf | None = None) -> Opaque:
    return _padded(_dumps(name, value, _CanonicalPickler, name_of))


def encode_exactly(name: str, value: object, name_of: NameOf | None = None) -> Opaque:
    return _padded(dumps(name, value, name_of))


def dumps(name: str, value: object, name_of: NameOf | None = None) -> bytes:
    """`encode_exactly` without the padding."""
    return _dumps(name, value, _ExactPickler, name_of)


def decode(value: Opaque | bytes, objects: Mapping[str, object] | None = None) -> Any:
    """Unpickles, and so runs what the job's own workers saved. Pickle ignores the padding.

    `objects` has what the value refers to, by name.
    """
    data = value if isinstance(value, bytes) else value.array.tobytes()
    return _Unpickler(data, {} if objects is None else objects).load()


def device_for(device_type: str) -> torch.device:
    """Where a tensor goes that was saved from such a device: to the current one, or to the CPU."""
    accelerator = torch.accelerator.current_accelerator() if device_type != "cpu" else None
    present = accelerator and accelerator.type == device_type and torch.accelerator.is_available()
    return torch.device(device_type if present else "cpu")


def detached(value: object) -> object:
    """For what had the memory of a parameter but was none, as in a module's `state_dict`."""
    return value.detach() if isinstance(value, torch.nn.Parameter) else value


def _padded(data: bytes) -> Opaque:
    """To a power of two, so that the size rarely changes from one step to the next."""
    size_bytes = max(_SMALLEST_SIZE_BYTES, 1 << (len(data) - 1).bit_length())
    return Opaque(np.frombuffer(data.ljust(size_bytes, b"\0"), np.uint8))


def _dumps(name: str, value: object, kind: "type[_Pickler]", name_of: NameOf | None) -> bytes:
    try:
        return kind(name_of).bytes_of(value)
    except _FAILURES as error:
        if isinstance(error, RecursionError) or "cyclic" in str(error):
            problem = "it contains itself, or is nested too deeply"
            raise TooDeepError(f"cannot save {name!r}: {problem}") from None
        raise Error(
            f"cannot save {name!r}: {error}. Leave that out of the state, or give its owner "
            "state_dict and load_state_dict"
        ) from error


class _Pickler(pickle.Pickler):
    """`persistent_id` is the only hook that sees built-in containers. It gives their stand-ins."""

    def __init__(self, name_of: NameOf | None) -> None:
        self._stream = io.BytesIO()
        self._name_of = name_of
        super().__init__(self._stream, _PROTOCOL)

    def bytes_of(self, value: object) -> bytes:
        self.dump(value)
        return self._stream.getvalue()

    def record(self, value: object) -> tuple[Any, ...] | None:
        if self._name_of is not None and (name := self._name_of(value)) is not None:
            plain = isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter)
            return "detached" if plain else "reference", name
        return _tensor_record(value) if isinstance(value, torch.Tensor) else None


class _CanonicalPickler(_Pickler):
    def __init__(self, name_of: NameOf | None) -> None:
        super().__init__(name_of)
        self.fast = True  # No memo, so identity leaves no trace.

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if (kind := type(value)) in _SCALARS:
            return None
        if kind is dict:
            return "container", kind, self._sorted_items(value)
        if kind is set or kind is frozenset:
            return "container", kind, sorted(value, key=self._sort_key)
        if kind is collections.defaultdict:
            return "container", kind, value.default_factory, self._sorted_items(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            return "array", value.dtype, value.shape, value.tobytes()
        return self.record(value)

    def _sort_key(self, value: object) -> bytes:
        return _CanonicalPickler(self._name_of).bytes_of(value)

    def _sorted_items(self, mapping: dict[Any, Any]) -> list[tuple[Any, Any]]:
        return sorted(mapping.items(), key=lambda item: self._sort_key(item[0]))


class _ExactPickler(_Pickler):
    def __init__(self, name_of: NameOf | None) -> None:
        super().__init__(name_of)
        self._records: dict[int, tuple[object, tuple[Any, ...]]] = {}

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if type(value) in _SCALARS:
            return None
        # The same record again, which pickle's memo then writes once.
        if id(value) not in self._records and (record := self.record(value)) is not None:
            self._records[id(value)] = value, record
        return self._records.get(id(value), (None, None))[1]


def _tensor_record(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """None for a sparse tensor or a subclass, which pickle takes apart into plain tensors."""
    if isinstance(tensor, DTensor):
        raise TypeError("it has a DTensor inside, which only dicts, lists and dataclasses may have")
    if (kind := type(tensor)) not in (torch.Tensor, torch.nn.Parameter):
        if _internals.has_no_storage(kind) or torch.nn.parameter.is_lazy(tensor):
            return None
        return "subclass", kind, _internals.without_subclass(tensor), vars(tensor)
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return None
    if tensor.is_quantized:
        return _quantized_record(tensor)
    flat = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    record = "tensor", tensor.dtype, tuple(tensor.shape), flat.view(-1).view(torch.uint8).numpy()
    trained = tensor.requires_grad and tensor.is_leaf
    if tensor.is_cpu and not trained and kind is torch.Tensor:
        return record
    return *record, tensor.device.type, trained, kind is torch.nn.Parameter


def _quantized_record(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        raise TypeError(f"it has a tensor of {tensor.dtype}")
    if tensor.qscheme() == torch.per_tensor_affine:
        return "quantized", tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point(), None
    scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return "quantized", tensor.int_repr(), scales, zeros, tensor.q_per_channel_axis()


def _tensor(
    dtype: torch.dtype,
    shape: tuple[int, ...],
    data: Any,
    device_type: str = "cpu",
    trained: bool = False,
    parameter: bool = False,
) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(data))
    tensor = tensor.to(device_for(device_type))
    return torch.nn.Parameter(tensor, trained) if parameter else tensor.requires_grad_(trained)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, objects: Mapping[str, object]) -> None:
        super().__init__(io.BytesIO(data))
        self._objects = objects
        self._made: dict[int, tuple[object, object]] = {}

    def persistent_load(self, record: Any) -> Any:
        if id(record) not in self._made:
            self._made[id(record)] = record, self._make(record)
        return self._made[id(record)][1]

    def _make(self, record: Any) -> Any:
        match record:
            case ("container", kind, *arguments):
                return kind(*arguments)
            case ("array", dtype, shape, data):
                return np.ndarray(shape, dtype, bytearray(data))
            case ("tensor", *arguments):
                return _tensor(*arguments)
            case ("quantized", *arguments):
                return _internals.quantized(*arguments)
            case ("subclass", kind, plain, attributes):
                tensor = plain.as_subclass(kind)
                vars(tensor).update(attributes)
                return tensor
            case ("detached", name):
                return detached(self._make(("reference", name)))
            case ("reference", name):
                if name not in self._objects:
                    raise Error(f"a saved value refers to {name!r}, which this rank's state lacks")
                return self._objects[name]
        raise Error(f"a saved value has a record of kind {record[0]!r}, which needs a newer ptc")
