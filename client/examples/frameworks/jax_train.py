"""Trains a small next-token model with JAX and optax, on any number of devices.

ptcctl job create demo --mesh dp=2 --devices n0:0-1
ptcctl run demo -- python jax_train.py
ptcctl rescale demo --devices n0:0-2
"""

import sys
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from ptc.integrations.jax import Training

VOCABULARY, WIDTH, LENGTH = 48, 24, 16
SAMPLES = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
optimizer = optax.adamw(1e-2)


def load(samples: list[int]) -> Any:
    """Each sample counts upwards from its number."""
    return (np.array(samples, np.int32)[:, None] + np.arange(LENGTH, dtype=np.int32)) % VOCABULARY


def init() -> dict[str, Any]:
    first, second = jax.random.split(jax.random.key(0))
    params = {
        "embed": jax.random.normal(first, (VOCABULARY, WIDTH)),
        "head": jax.random.normal(second, (WIDTH, VOCABULARY)) / WIDTH,
    }
    return {"params": params, "optimizer": optimizer.init(params)}


def update(state: dict[str, Any], tokens: Any, weights: Any) -> tuple[dict[str, Any], Any]:
    def mean_loss(params: Any) -> Any:
        logits = params["embed"][tokens[:, :-1]] @ params["head"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        # Padding, which lets any number of devices share the batch, has weight 0.
        return (losses.mean(axis=1) * weights).sum()

    loss, gradients = jax.value_and_grad(mean_loss)(state["params"])
    changes, moments = optimizer.update(gradients, state["optimizer"], state["params"])
    return {"params": optax.apply_updates(state["params"], changes), "optimizer": moments}, loss


with Training() as training:
    mesh = training.make_mesh()
    rows, whole = NamedSharding(mesh, P("dp")), NamedSharding(mesh, P())
    shardings = jax.tree.map(lambda leaf: rows if leaf.ndim else whole, jax.eval_shape(init))
    sharded_init = jax.jit(init, out_shardings=shardings)
    step = jax.jit(update, out_shardings=(shardings, whole), donate_argnums=0)

    state = training.restore(sharded_init.eval_shape(), init=sharded_init)
    for tokens, weights in training.batches(load, rows, SAMPLES, global_batch=10):
        state, loss = step(state, tokens, weights)
        if training.step % 10 == 0 and jax.process_index() == 0:
            print(f"step {training.step}: loss {float(loss):.4f}", flush=True)
        training.end_step(state)
