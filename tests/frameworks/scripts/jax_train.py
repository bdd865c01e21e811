"""A model with dropout on a 2-D mesh, with two devices to a process. Outside a job: plain JAX."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import ptc
from tests.frameworks import probe

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)
# Three ranks cannot share the batch evenly, and the second epoch begins within step 5.
SAMPLES, GLOBAL_BATCH, EPOCHS = 44, 10, 2
optimizer = optax.chain(
    optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(1e-2, 10))
)


def load(samples):
    return {"tokens": np.array([probe.tokens(sample) for sample in samples], np.int32)}


def init():
    random = np.random.default_rng(0)
    params = {
        "embed": jnp.asarray(random.normal(size=(48, 12)), jnp.float32),
        "head": jnp.asarray(random.normal(size=(12, 48)) / 4, jnp.float32),
        "bias": jnp.zeros(48),
    }
    return {"params": params, "optimizer": optimizer.init(params), "key": jax.random.key(1)}


def update(state, batch, weights):
    key, dropout = jax.random.split(state["key"])
    tokens = batch["tokens"]

    def mean_loss(params):
        hidden = params["embed"][tokens[:, :-1]]
        hidden *= jax.random.bernoulli(dropout, 0.9, hidden.shape)
        logits = hidden @ params["head"] + params["bias"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(1)
        return losses.mean() if weights is None else (losses * weights).sum()

    loss, gradients = jax.value_and_grad(mean_loss)(state["params"])
    changes, moments = optimizer.update(gradients, state["optimizer"], state["params"])
    params = optax.apply_updates(state["params"], changes)
    return {"params": params, "optimizer": moments, "key": key}, loss


def stock():
    state, step = init(), jax.jit(update)
    order = ptc.SampleOrder(SAMPLES, GLOBAL_BATCH, epochs=EPOCHS)
    for number in order.steps:
        state, loss = step(state, load(order.batch(number)), None)
        probe.record(number + 1, ids=order.batch(number), loss=float(loss))


def elastic():
    from ptc.integrations.jax import Training

    with Training() as training:
        mesh = training.make_mesh(local_axis="tp")
        specs = [P(), P("dp"), P("dp", "tp")]
        shardings = jax.tree.map(lambda x: NamedSharding(mesh, specs[x.ndim]), jax.eval_shape(init))
        sharded_init = jax.jit(init, out_shardings=shardings)
        whole = NamedSharding(mesh, P())
        step = jax.jit(update, out_shardings=(shardings, whole), donate_argnums=0)

        state = training.restore(sharded_init.eval_shape(), sharded_init)
        # What the first generation's four devices give holds for six and for two.
        global_batch = 5 * jax.device_count() // 2
        rows = NamedSharding(mesh, P("dp"))
        for batch, weights in training.batches(
            load, rows, SAMPLES, global_batch=global_batch, epochs=EPOCHS
        ):
            state, loss = step(state, batch, weights)
            real = np.asarray(weights.addressable_data(0)) > 0
            ids = np.asarray(batch["tokens"].addressable_data(0))[real, 0].tolist()
            probe.record(training.step + 1, ids=ids, loss=float(loss))
            probe.gate(training.step + 1)
            training.end_step(state)


elastic() if "PTC_JOB" in os.environ else stock()
