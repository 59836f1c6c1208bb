"""Runs that gradjax 0.1.0 saved, each with its wrappers in another arrangement.

The files in `arrangements/` were written by running this file with commit 711d008 on the path.
"""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization
from flax.training import train_state

import gradjax

FOLDER = Path(__file__).with_suffix("")
# The runs are saved in the middle of a batch, after an overflow and a spike.
SAVED_AT = 12
CALLS = 21
_RNG = np.random.default_rng(0)
ROWS = np.float32(1 + 0.3 * _RNG.normal(size=(CALLS, 4, 5)))
ROWS[[2, 14]] = np.nan
ROWS[[9, 18]] *= 1000

ADAM = optax.adam(0.125)
SCHEDULE = optax.scale_by_schedule(optax.linear_schedule(1.0, 0.5, 32))
CLIP = gradjax.clip_by_global_norm(2.0)
CHAIN = optax.chain(CLIP, ADAM)


def guard(tx):
    return gradjax.skip_nonfinite(
        tx, loss_scale=gradjax.dynamic_loss_scale(64.0, keep_on_bad_loss=False)
    )


def spikes(tx, **options):
    return gradjax.skip_spikes(tx, window=4, threshold=50.0, robust=False, **options)


def pairs(tx):
    return gradjax.accumulate(tx, 2)


def adaptive(tx):
    return gradjax.adaptive_batch(tx, max_every=3, lr_multiplier=lambda calls: 1 - calls / 64)


def split(first, second):
    return optax.partition({"a": first, "b": second}, {"w": "a", "b": "b"})


def adascale(tx):
    return gradjax.adascale(tx, base_batch_size=2, power=0.5)


def injected(build):
    return optax.inject_hyperparams(lambda rate: build(optax.adam(rate)))(0.125)


def ours(tx, dtype=jnp.float32, cls=gradjax.TrainState):
    params = {"w": jnp.ones((2, 2), dtype), "b": jnp.ones(1, dtype)}
    return cls.create(apply_fn=None, params=params, tx=tx)


def flax(tx):
    return ours(tx, cls=train_state.TrainState)


layers = gradjax.track_layers
master = gradjax.master_weights
stochastic = gradjax.stochastic_rounding
BF16 = jnp.bfloat16

# These followed the documented order, so the same program builds the same state today.
DOCUMENTED = {
    "all stages": lambda: ours(pairs(layers(spikes(master(CHAIN)))), BF16),
    "adaptive batch": lambda: ours(adaptive(layers(spikes(stochastic(CHAIN)))), BF16),
    "plain optax": lambda: flax(guard(adaptive(layers(spikes(CHAIN, loss_key=None))))),
    "adascale": lambda: ours(pairs(adascale(CHAIN))),
    "MultiSteps": lambda: ours(optax.MultiSteps(CHAIN, 2)),
}
# The same program now builds its stages in another order.
REORDERED = {
    "guard in accumulate": lambda: flax(pairs(guard(CHAIN))),
    "guard in track_layers": lambda: flax(layers(guard(CHAIN))),
    "accumulate in track_layers": lambda: ours(layers(pairs(spikes(CHAIN)))),
    "accumulate in skip_spikes": lambda: ours(spikes(pairs(CHAIN))),
    "track_layers in skip_spikes": lambda: ours(spikes(layers(CHAIN))),
    "all in master_weights": lambda: ours(master(pairs(layers(spikes(CHAIN)))), BF16),
    "all in stochastic_rounding": lambda: ours(stochastic(adaptive(spikes(CHAIN))), BF16),
}
# For each program that is now refused: that program, and the one that takes its place.
REFUSED = {
    "clip before skip_spikes": (
        lambda: ours(optax.chain(CLIP, spikes(ADAM))),
        lambda: ours(spikes(CHAIN)),
    ),
    "optimizer after accumulate": (
        lambda: ours(optax.chain(pairs(CLIP), ADAM)),
        lambda: ours(pairs(CHAIN)),
    ),
    "schedule after accumulate": (
        lambda: ours(optax.chain(pairs(CHAIN), SCHEDULE)),
        lambda: ours(pairs(optax.chain(CHAIN, SCHEDULE))),
    ),
    "schedule after rounding": (
        lambda: ours(optax.chain(stochastic(ADAM), SCHEDULE), BF16),
        lambda: ours(stochastic(optax.chain(ADAM, SCHEDULE)), BF16),
    ),
    "skip_spikes in a partition": (
        lambda: ours(split(spikes(ADAM), spikes(ADAM))),
        lambda: ours(spikes(split(ADAM, ADAM))),
    ),
    "master_weights in a partition": (
        lambda: ours(split(master(ADAM), master(ADAM)), BF16),
        lambda: ours(master(split(ADAM, ADAM)), BF16),
    ),
    "accumulate in a partition": (
        lambda: ours(split(pairs(ADAM), pairs(ADAM))),
        lambda: ours(pairs(split(ADAM, ADAM))),
    ),
    "skip_spikes in MultiSteps": (
        lambda: ours(optax.MultiSteps(spikes(CHAIN), 2)),
        lambda: ours(pairs(spikes(CHAIN))),
    ),
    "MultiSteps in track_layers": (
        lambda: ours(layers(optax.MultiSteps(CHAIN, 2))),
        lambda: ours(layers(pairs(CHAIN))),
    ),
    "adascale in MultiSteps": (
        lambda: ours(optax.MultiSteps(adascale(ADAM), 2)),
        lambda: ours(pairs(adascale(ADAM))),
    ),
    "skip_spikes in inject_hyperparams": (
        lambda: ours(injected(spikes)),
        lambda: ours(spikes(injected(lambda tx: tx))),
    ),
    "accumulate in adascale": (
        lambda: ours(adascale(pairs(ADAM))),
        lambda: ours(pairs(adascale(ADAM))),
    ),
    "two guards": (lambda: ours(gradjax.skip_nonfinite(CHAIN)), lambda: ours(CHAIN)),
    "two skip_spikes": (
        lambda: ours(spikes(pairs(spikes(CHAIN)))),
        lambda: ours(pairs(spikes(CHAIN))),
    ),
    "nested batches": (
        lambda: ours(pairs(pairs(CHAIN))),
        lambda: ours(gradjax.accumulate(CHAIN, 4)),
    ),
}


def loss_fn(params, rows):
    weights = jnp.append(params["w"], params["b"]).astype(jnp.float32)
    return jnp.mean(rows @ weights)


@jax.jit
def call(state, rows):
    grad_fn = gradjax.value_and_grad(loss_fn, microbatches=2)
    _, grads, stats = grad_fn(state.params, rows, state=state)
    if isinstance(state, gradjax.TrainState):
        return state.apply_gradients(grads=grads, stats=stats)
    updates, opt_state = state.tx.update(grads, state.opt_state, state.params, stats=stats)
    params = optax.apply_updates(state.params, updates)
    return state.replace(step=state.step + 1, params=params, opt_state=opt_state)


def trained(state, first, last):
    for rows in ROWS[first:last]:
        state = call(state, rows)
    return state


if __name__ == "__main__":
    assert gradjax.__version__ == "0.1.0"
    programs = DOCUMENTED | REORDERED | {name: old for name, (old, _) in REFUSED.items()}
    saved = {name: trained(build(), 0, SAVED_AT) for name, build in programs.items()}
    continued = {name: trained(saved[name], SAVED_AT, CALLS) for name in DOCUMENTED}
    FOLDER.mkdir()
    (FOLDER / "saved.msgpack").write_bytes(serialization.to_bytes(saved))
    (FOLDER / "continued.msgpack").write_bytes(serialization.to_bytes(continued))
    opt_states = {name: jax.device_get(state.opt_state) for name, state in saved.items()}
    (FOLDER / "opt_states.pickle").write_bytes(pickle.dumps(opt_states))
