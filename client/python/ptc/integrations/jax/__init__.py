"""Keeps a JAX loop's pytree of sharded arrays through rescales. It needs no PyTorch.

with Training() as training:
    state = training.restore(state)
    for batch, weights in training.batches(load, sharding, len(data), global_batch=32):
        state = update(state, batch, weights)
        training.end_step(state)
"""

from ptc.integrations.jax._data import shard_batch
from ptc.integrations.jax._processes import initialize
from ptc.integrations.jax._training import Training

__all__ = ["Training", "initialize", "shard_batch"]
