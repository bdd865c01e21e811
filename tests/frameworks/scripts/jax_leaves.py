"""Saves leaves of every kind that follow from the step, and checks all that a restore gives."""

import collections
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import ptc
from ptc.integrations.jax import Training
from tests.frameworks import probe

jax.config.update("jax_num_cpu_devices", 2)
Pair = collections.namedtuple("Pair", ["first", "second"])


def state_at(step, mesh):
    def cut(dtype, *axes, shape=(12, 12)):
        whole = ((np.arange(np.prod(shape)).reshape(shape) + step) % 7).astype(dtype)
        sharding = NamedSharding(mesh, P(*axes))
        return jax.make_array_from_callback(shape, sharding, lambda index: whole[index])

    return {
        "grid": cut(np.float32, "dp", "tp"),
        "columns": cut(jnp.bfloat16, None, ("tp", "dp")),
        "replicas": Pair(cut(np.int32), [cut(jnp.float8_e4m3fn, "dp"), cut(bool, None, "tp")]),
        "int4": cut(jnp.int4, "dp"),
        "scalar": cut(np.float32, shape=()),
        "empty": cut(np.float32, "dp", shape=(12, 0)),
        "keys": jax.random.wrap_key_data(cut(np.uint32, "dp", shape=(12, 4)), impl="rbg"),
        "weak": jnp.where(cut(bool, "dp"), 1.0, 2.0),
        "key": jax.random.key(step),
        "uncommitted": jnp.full(3, step, jnp.int16),
        # Training changes these leaves' types and shapes.
        "counter": jnp.asarray(step) if step else 0,
        "promoted": cut(np.float32 if step else jnp.bfloat16, "dp"),
        "history": np.arange(step, dtype=np.float64),
        "numpy": [np.full(2, step, jnp.bfloat16), np.float32(step), np.array([f"{step}"])],
        "python": (2**70 + step, step / 3, step % 2 == 0, "x" * 40 * step, None),
        "own": ptc.PerRank((step, jax.process_index())),
    }


def described(leaf):
    if isinstance(leaf, np.ndarray):
        return leaf.dtype, leaf.shape, leaf.tobytes()
    if not isinstance(leaf, jax.Array):
        return type(leaf), leaf
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    data = jax.random.key_data(leaf) if is_key else leaf
    shards = [(s.device, s.index, np.asarray(s.data).tolist()) for s in data.addressable_shards]
    return leaf.dtype, leaf.shape, jax.typeof(leaf).weak_type, leaf.committed, shards


with Training() as training:
    if sys.argv[1] == "explicit":
        mesh = jax.make_mesh((jax.process_count(), 2), ("dp", "tp"))
        jax.set_mesh(mesh)
    else:
        mesh = training.make_mesh(sys.argv[1])
    state, start = training.restore(state_at(0, mesh)), training.step
    expected = state_at(start, mesh)
    assert jax.tree.structure(state) == jax.tree.structure(expected)
    probe.record(start, own=state.pop("own").value)
    del expected["own"]
    pairs = zip(jax.tree.leaves_with_path(state), jax.tree.leaves(expected), strict=True)
    wrong = [jax.tree_util.keystr(path) for (path, a), b in pairs if described(a) != described(b)]
    probe.record(start, wrong=wrong)
    for step in range(start + 1, 6):
        probe.gate(step)
        training.end_step(state_at(step, mesh))
    jax.distributed.shutdown()
