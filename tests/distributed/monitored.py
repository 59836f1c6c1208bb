"""A monitored run that diverges, on four devices.

As one of two processes: `python -m tests.distributed.monitored PORT INDEX`.
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import gradjax
from tests.distributed.joining import join_the_other_process
from tests.helpers import mesh_of
from tests.monitoring import stopped

MODES = [
    "auto",
    "explicit",
    "scan",
    "in_shardings",
    "shard_map",
    "unchecked",
    "partly-manual",
    "pmap",
]

# Each device has one row of each batch. Only the last device's row is ever bad.
BATCHES = np.float32(np.arange(1, 10)[:, None] * np.array([1, 2, 2, 4]))
BATCHES[[2, 6, 7, 8], -1] = np.nan
# With every=4 and max_consecutive_skips=2, the run ends at step 8.
LOGGED = [[3, None], [4, 20.0], [7, None], [8, None]]


def run(mode):
    """The steps and norms that this process has logged, and the error that ended its run."""
    logged = []

    def log(step, metrics):
        logged.append([step, None if metrics["dropped"] else round(metrics["grad_norm"], 3)])

    layout = "data" if mode in ("pmap", "unchecked") else None
    guard = gradjax.skip_nonfinite(optax.sgd(0.1), max_consecutive_skips=2, sharded_over=layout)
    tx = gradjax.monitor(guard, log, every=4)

    def step(carry, grads):
        params, state = carry
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    train = _with_pmap if mode == "pmap" else _on_a_mesh
    with stopped() as error:
        jax.block_until_ready(train(mode, step, jax.device_get(tx.init(jnp.zeros(4)))))
    return logged, error.text


def _with_pmap(mode, step, state):
    count = jax.local_device_count()
    carry = jax.tree.map(lambda x: np.stack([x] * count), (np.float32(0), state))
    step = jax.pmap(step, "data")
    for grads in BATCHES:
        own = np.split(grads, jax.process_count())[jax.process_index()]
        carry = jax.block_until_ready(step(carry, own))
    return carry


def _on_a_mesh(mode, step, state):
    sizes = {"data": 2, "model": 2} if mode == "partly-manual" else {"data": 4}
    mesh = mesh_of(mode == "explicit", **sizes)
    specs = (P("data"), P())

    def put(array, spec):
        sharding = jax.NamedSharding(mesh, spec)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    carry = np.zeros(4, np.float32), state
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    if mode in ("shard_map", "unchecked", "partly-manual"):
        step = jax.shard_map(
            step,
            mesh=mesh,
            in_specs=(specs, P("data")),
            out_specs=specs,
            axis_names={"data"},
            check_vma=mode != "unchecked",
        )

    def scan(carry, batches):
        return jax.lax.scan(lambda carry, grads: (step(carry, grads), None), carry, batches)

    if mode == "in_shardings":
        # Only `jit` knows the mesh here. The arrays that the step sees do not tell of it.
        shapes = jax.eval_shape(lambda: (carry, BATCHES))
        in_shardings = shardings, jax.NamedSharding(mesh, P(None, "data"))
        program = jax.jit(scan, in_shardings=in_shardings).lower(*shapes).compile()
    else:
        program = jax.jit(scan)
    carry = put(carry[0], P("data")), jax.tree.map(lambda x: put(x, P()), state)
    if mode in ("scan", "in_shardings"):
        return program(carry, put(BATCHES, P(None, "data")))
    step = jax.jit(step, out_shardings=shardings, donate_argnums=0)
    for grads in BATCHES:
        carry = jax.block_until_ready(step(carry, put(grads, P("data"))))
    return carry


if __name__ == "__main__":
    port, index = sys.argv[1:]
    join_the_other_process(port, index)
    for mode in MODES:
        print("RESULT", json.dumps(run(mode)), flush=True)
