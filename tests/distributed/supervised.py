"""A supervised run on four devices that goes back twice, and then stops.

As one of two processes: `python -m tests.distributed.supervised PORT INDEX`.
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import gradjax
from tests.distributed.joining import join_the_other_process
from tests.helpers import mesh_of
from tests.supervision.runs import SIZE, batch, new_state, plain_step, rollbacks, weight_after

MODES = ["auto", "explicit", "pmap"]
# The moments of the last device become infinite in the sixth call, which only its process can see.
TARGETS = [1, 2, 3, 4, 5, -1, 5, 5, 6, *[np.nan] * 9]
EXPECTED = {"rollbacks": [8, 12], "stopped_after": 15, "factor": round(1 / 3, 4)}
WEIGHT = weight_after([1, 2, 3, 4])


def breaking_step(state, target):
    state, loss = plain_step(state, target)
    moments = optax.tree.get(state.opt_state, "sum_of_squares")["w"]
    is_broken = (target.min() < 0) & (jnp.arange(SIZE) == SIZE - 1)
    moments = {"w": jnp.where(is_broken, jnp.inf, moments)}
    return state.replace(opt_state=optax.tree.set(state.opt_state, sum_of_squares=moments)), loss


def with_idle_moments(tx):
    return optax.GradientTransformation(
        lambda params: (optax.scale_by_rss().init(params), tx.init(params)),
        lambda grads, state, params: (tx.update(grads, state[1])[0], state),
    )


def run(mode):
    tx = optax.chain(with_idle_moments(optax.sgd(0.25)), gradjax.rate_factor())
    state = jax.device_get(new_state(tx))
    if mode == "pmap":
        inner = jax.pmap(breaking_step, donate_argnums=0)
        state = jax.tree.map(lambda x: np.stack([x] * jax.local_device_count()), state)
    else:
        mesh = mesh_of(mode == "explicit", data=4)
        shardings = jax.tree.map(
            lambda x: NamedSharding(mesh, P(*["data"] * (x.size == SIZE))), state
        )
        inner = jax.jit(breaking_step, donate_argnums=0, out_shardings=(shardings, None))
        state = jax.device_put(state, shardings)
    step = gradjax.supervise(inner, every=4, max_rollbacks=2)
    for calls, target in enumerate(TARGETS):  # noqa: B007
        rows = np.stack([batch(target)] * jax.local_device_count())
        try:
            state, _ = step(state, rows if mode == "pmap" else rows[0])
        except FloatingPointError:
            break
    for shard in state.params["w"].addressable_shards:
        np.testing.assert_allclose(shard.data, WEIGHT, rtol=1e-6)
    evidence = step.incidents[-1].arguments
    if isinstance(weights := evidence[0].params["w"], jax.Array):
        assert weights.sharding.memory_kind == "pinned_host"
    else:
        assert gradjax.check_numerics(inner)(*evidence).origin.path == "target"
    factor = round(state.opt_state[-1].rate_factor.addressable_data(0).max().item(), 4)
    return {"rollbacks": rollbacks(step), "stopped_after": calls, "factor": factor}


if __name__ == "__main__":
    join_the_other_process(*sys.argv[1:])
    print(json.dumps([run(mode) for mode in MODES]))
