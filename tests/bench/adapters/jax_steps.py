"""Trains an MLP with JAX and optax for the overhead benchmark: `jax_steps.py stock|ptc STEPS`."""

import contextlib
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tests.bench.adapters import clock

MODE, STEPS = sys.argv[1], int(sys.argv[2])
LAYERS, WIDTH, BATCH = 12, 384, 384 * clock.SCALE
DATA = np.random.default_rng(0).normal(size=(STEPS * BATCH, WIDTH)).astype(np.float32)
optimizer = optax.adamw(1e-3)


def init():
    params = [jnp.eye(WIDTH) for _ in range(LAYERS)]
    return params, optimizer.init(params)


def update(state, batch, weights):
    def mean_loss(params):
        hidden = batch
        for weight in params:
            hidden = jnp.tanh(hidden @ weight)
        return (((hidden - batch) ** 2).mean(1) * weights).sum()

    loss, gradients = jax.value_and_grad(mean_loss)(state[0])
    changes, moments = optimizer.update(gradients, state[1], state[0])
    return (optax.apply_updates(state[0], changes), moments), loss


def stock_batches(rows):
    for batch in np.split(DATA, STEPS):
        own = np.split(batch, jax.process_count())[jax.process_index()]
        yield jax.make_array_from_process_local_data(rows, own), 1 / BATCH


with contextlib.ExitStack() as stack:
    if MODE == "ptc":
        from ptc.integrations.jax import Training

        training = stack.enter_context(Training())
    else:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        place = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
        options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, *place, **options)
    mesh = jax.sharding.Mesh(jax.devices(), ("dp",))
    rows, whole = NamedSharding(mesh, P("dp")), NamedSharding(mesh, P())
    state = jax.jit(init, out_shardings=whole)()
    step = jax.jit(update, out_shardings=whole, donate_argnums=0)
    if MODE == "ptc":
        state = training.restore(state)
        batches = training.batches(DATA.__getitem__, rows, len(DATA), global_batch=BATCH)
    else:
        batches = stock_batches(rows)
    for number, (batch, weights) in enumerate(batches, 1):
        state, loss = step(state, batch, weights)
        jax.block_until_ready((state, loss))
        clock.tick(number)
        if MODE == "ptc":
            training.end_step(state)
