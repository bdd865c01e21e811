"""Shows a `jax.Array` as `ptc.Shard`s, and makes one from a snapshot."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ptc import _arrays
from ptc._arrays import Array, Dims, Shard
from ptc._errors import Error
from ptc._proto import worker_pb2 as pb
from ptc.integrations.jax import _internals

# What a snapshot's dtype and shape do not say of an array. It goes into JSON.
Traits = dict[str, Any]
# The offset and the shape of one shard.
Box = tuple[Dims, Dims]


def is_key(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def is_storable(dtype: Any) -> bool:
    """Whether snapshots have this dtype."""
    try:
        _arrays.describe({"": np.empty(0, dtype)}, to_fill=False)
    except Error:
        return False
    return True


def start_copy(array: jax.Array) -> list[tuple[Box, jax.Array]]:
    """Starts to copy this process's shards to the host, taking one replica of each."""
    plain = jax.random.key_data(array) if is_key(array) else array
    shards = {_box(shard.index, array.shape): shard.data for shard in plain.addressable_shards}
    for data in shards.values():
        data.copy_to_host_async()
    return sorted(shards.items(), key=lambda item: item[0])


def as_shards(array: jax.Array, copies: list[tuple[Box, jax.Array]]) -> tuple[list[Shard], Traits]:
    """Waits for what `start_copy` has started. On the CPU nothing is copied."""
    dtype = copies[0][1].dtype
    traits: Traits = {"dtype": dtype.name}
    if is_key(array):
        traits["key"] = str(jax.random.key_impl(array))
    elif array.weak_type:
        traits["weak"] = True
    pieces = [(box, np.asarray(data)) for box, data in copies]
    if not is_storable(dtype):
        traits["bytes"] = True
        pieces = [(box, np.ascontiguousarray(own[..., None]).view(np.uint8)) for box, own in pieces]
    return [_shard(own, array.shape, box) for box, own in pieces], traits


def request(
    name: str, saved: pb.Tensor, traits: Traits | None, like: Any
) -> tuple[list[Shard], Callable[[], jax.Array]]:
    """Returns the buffers to load, and what makes the array of them afterwards.

    `like` gives the sharding. A snapshot of weights alone has no `traits`, and takes its dtype too.
    """
    # A key's words, and the bytes of an element, are a last dimension of the saved tensor.
    dimensions = len(saved.shape) - bool(traits and ("key" in traits or "bytes" in traits))
    shape, trailing = tuple(saved.shape[:dimensions]), tuple(saved.shape[dimensions:])
    if isinstance(like, jax.Array | jax.ShapeDtypeStruct) and tuple(like.shape) != shape:
        raise Error(
            f"{name!r} has shape {tuple(like.shape)}, but the saved one has shape {shape}. A "
            "leaf's global shape must not depend on the number of devices"
        )
    dtype = jnp.result_type(like) if traits is None else jnp.dtype(traits["dtype"])
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise Error(f"{name!r} was saved as {dtype}; set jax_enable_x64 as before")
    sharding = _sharding(name, like)
    indices: Iterable[Sequence[slice]] = [(slice(None),) * dimensions]
    if sharding is not None:
        indices = sharding.addressable_devices_indices_map(shape).values()
    boxes = {_box(index, shape) for index in indices}
    buffers = {box: np.empty(box[1] + trailing, dtype_of(saved)) for box in sorted(boxes)}

    def make() -> jax.Array:
        if traits and "bytes" in traits:
            pieces = {box: own.view(dtype)[..., 0] for box, own in buffers.items()}
        else:
            pieces = {box: own.astype(dtype, copy=False) for box, own in buffers.items()}
        first = next(iter(pieces.values()))
        if sharding is None:
            array = jnp.asarray(first)
        else:
            array = jax.make_array_from_callback(
                shape + first.shape[dimensions:], sharding, lambda at: pieces[_box(at, shape)]
            )
        if traits and "key" in traits:
            return jax.random.wrap_key_data(array, impl=traits["key"])
        return _internals.weakly_typed(array) if traits and "weak" in traits else array

    return [_shard(own, shape, box) for box, own in buffers.items()], make


def dtype_of(saved: pb.Tensor) -> Any:
    names = {stored: name for name, stored in _arrays._ML_DTYPES.items()}
    return jnp.dtype(names[saved.dtype]) if saved.dtype in names else _arrays.DTYPES[saved.dtype]


def _sharding(name: str, like: Any) -> Any:
    """None where the array is to be whole and uncommitted, so that `jit` may still place it."""
    if isinstance(like, jax.Array):
        return like.sharding if like.committed else None
    sharding = like.sharding if isinstance(like, jax.ShapeDtypeStruct) else None
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        raise Error(f"the sharding of {name!r} has an abstract mesh; give it one with devices")
    return sharding


def _box(index: Sequence[slice], shape: Sequence[int]) -> Box:
    spans = [range(size)[cut] for cut, size in zip(index, shape, strict=False)]
    return tuple(span.start for span in spans), tuple(map(len, spans))


def _shard(local: Array, shape: Sequence[int], box: Box) -> Shard:
    """Dimensions of `local` beyond those of `shape` are whole."""
    trailing = local.shape[len(shape) :]
    return Shard(local, (*shape, *trailing), box[0] + (0,) * len(trailing))
