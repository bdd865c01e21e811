"""Makes a global batch of sharded arrays, for which each process reads only its own samples."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ptc._errors import Error

T = TypeVar("T")


def shard_batch(
    load: Callable[[list[T]], Any], sharding: NamedSharding, samples: Sequence[T]
) -> tuple[Any, jax.Array]:
    """Returns the global batch of `samples` and its weights, with dimension 0 cut as in `sharding`.

    `load` gets the samples that this process's devices hold, and returns a pytree of arrays with a
    row for each. JAX cuts only evenly, so repeats of the last sample pad the batch at its end.
    They have weight 0, and all others `1 / len(samples)`: the mean loss is
    `(losses * weights).sum()`. Every process passes the same samples.
    """
    if not isinstance(sharding, NamedSharding):
        raise Error(f"a batch needs a NamedSharding, as of P('dp'), not {sharding!r}")
    if (count := len(samples)) == 0:
        raise Error("a batch needs at least one sample")
    mesh, spec = sharding.mesh, tuple(sharding.spec)
    axes = spec[0] if spec and spec[0] is not None else ()
    pieces = math.prod(mesh.shape[axis] for axis in (axes if isinstance(axes, tuple) else [axes]))
    each = -(-count // pieces)
    size = each * pieces

    def cut(dimensions: int) -> NamedSharding:
        return sharding.update(spec=PartitionSpec(*spec[:dimensions]))

    indices = cut(1).addressable_devices_indices_map((size,)).values()
    starts = sorted({index[0].start or 0 for index in indices})
    own = [samples[min(row, count - 1)] for start in starts for row in range(start, start + each)]

    def place(path: Any, leaf: Any) -> jax.Array:
        rows = np.asarray(leaf)
        if rows.shape[:1] != (len(own),):
            raise Error(
                f"load was given {len(own)} samples, so batch{jax.tree_util.keystr(path)} must be "
                f"an array with that many rows, and not of shape {rows.shape}"
            )

        def piece(index: tuple[slice, ...]) -> Any:
            first = starts.index(index[0].start or 0) * each
            return rows[first : first + each, *index[1:]]

        return jax.make_array_from_callback((size, *rows.shape[1:]), cut(rows.ndim), piece)

    weights = np.where(np.arange(size) < count, np.float32(1 / count), np.float32(0))
    return (
        jax.tree_util.tree_map_with_path(place, load(own)),
        jax.make_array_from_callback((size,), cut(1), weights.__getitem__),
    )
