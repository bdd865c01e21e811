"""Short programs, chosen by name, that use the JAX adapter wrongly or in rarer ways."""

import os
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import ptc
from ptc.integrations.jax import Training, shard_batch
from tests.frameworks import probe


def refusals(training):
    def refused(message, call, *arguments, **options):
        with pytest.raises(ptc.Error, match=message):
            call(*arguments, **options)

    state = {"w": jnp.zeros(4), "note": ""}
    refused("restore first", training.end_step, state)
    refused("'w' has no data.*init=", training.restore, {"w": jax.ShapeDtypeStruct((4,), "f4")})
    refused("'a.b' is taken twice", training.restore, {"a.b": 1, "a": {"b": 2}})
    training.restore(state)
    refused("called once", training.restore, state)
    refused("differ in 'more'", training.end_step, state | {"more": 1})
    refused(r"'w' has shape \(5,\)", training.end_step, state | {"w": jnp.zeros(5)})
    refused("cannot save 'note'", training.end_step, state | {"note": lambda: 0})
    (donated := jnp.ones(4)).delete()
    refused("'w' has been donated", training.end_step, state | {"w": donated})
    training.end_step(state)

    rows = NamedSharding(training.make_mesh(), P("dp"))
    refused("local_axis", training.make_mesh, "model")
    refused("NamedSharding", shard_batch, np.array, P("dp"), [1])
    refused("that many rows", shard_batch, lambda _: np.zeros(3), rows, [1, 2])
    training.batches(np.array, rows, 100, global_batch=4)
    refused("cannot also be 8", training.batches, np.array, rows, 100, global_batch=8)
    batches = training.batches(np.array, rows, 100, global_batch=4)
    refused(f"takes the batch of step {training.step + 1}", list, batches)
    for _ in (batches := training.batches(np.array, rows, 28, global_batch=4)):
        training.end_step(state)
    refused("pass epochs=", list, batches)
    refused("pass epochs=", list, training.batches(np.array, rows, 28, global_batch=4, seed=1))
    refused("a second Training", Training)
    probe.record(0, refused=True)


def other_state(training):
    for message, state in [
        ("has no 'v'", {"v": jnp.zeros(4), "note": ""}),
        (r"saved one has shape \(4,\)", {"w": jnp.zeros(8), "note": ""}),
    ]:
        with pytest.raises(ptc.Error, match=message):
            training.restore(state)
    with pytest.warns(RuntimeWarning, match="lacks 'note'"):
        training.restore({"w": jnp.zeros(4)})
    probe.record(0, other_state=True)


def busy_device(training):
    """The second step computes for about a second, and ending it takes far less."""
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 1000, lambda _, y: y @ y, x))
    state = training.restore(jnp.zeros((256, 256)))
    training.end_step(state)
    state = slow(state)
    training.end_step(state)
    probe.record(0, ready=state.is_ready())


def by_the_clock(training):
    state = training.restore({"step": 0})
    probe.record(0, start=state["step"])
    for step in range(training.step + 1, 7):
        if step == 6 and os.environ["PTC_GENERATION"] == "1":
            training.job.wait(5)
            if jax.process_index() == 1:
                raise RuntimeError("a fault of the script")
            time.sleep(600)
        training.end_step({"step": step})


def imported(training):
    rows = NamedSharding(training.make_mesh(), P("dp"))
    fresh = {"params": {"w": jnp.zeros(4, jnp.bfloat16, device=rows)}, "moment": jnp.ones(2)}
    state = training.restore(fresh)
    w = state["params"]["w"]
    assert (w.dtype, w.sharding) == (jnp.bfloat16, rows)
    probe.record(0, w=w.tolist(), moment=state["moment"].tolist())


if sys.argv[1] == "too_late":
    jnp.zeros(1)
with Training() as training:
    globals()[sys.argv[1]](training)
