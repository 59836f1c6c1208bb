"""optax's own optimizers under each wrapper, against the same without it."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import gradjax
from tests.helpers import close, random_tree

PARAMS = random_tree(0, {"w": (4, 3), "b": (3,)})
X, Y = random_tree(1, [(8, 4), (8, 3)])
STEPS = 5


def loss_fn(params):
    return jnp.mean((jnp.tanh(X @ params["w"]) + params["b"] - Y) ** 2)


def sam(**options):
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.01))
    return optax.contrib.sam(optax.sgd(0.1, momentum=0.9), ascent, **options)


OPTIMIZERS = {
    "lbfgs": optax.lbfgs,
    "backtracking": lambda: optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
    "sam": sam,
    "opaque_sam": lambda: sam(opaque_mode=True),
    "lookahead": lambda: optax.lookahead(optax.adam(0.1), 2, 0.5),
    "muon": lambda: optax.contrib.muon(0.1),
    "schedule_free": lambda: optax.contrib.schedule_free_adamw(0.1),
}
SEE_THE_DATA = ("lbfgs", "backtracking", "opaque_sam")
# Each is set so that it changes nothing. The last two need the same gradient twice for one step.
WRAPPERS = {
    "TrainState": None,
    "skip_nonfinite": gradjax.skip_nonfinite,
    "monitor": lambda tx: gradjax.monitor(gradjax.skip_nonfinite(tx), every=2),
    "skip_spikes": gradjax.skip_spikes,
    "track_layers": functools.partial(gradjax.track_layers, norms_every=2),
    "adascale": functools.partial(
        gradjax.adascale, base_batch_size=8, batch_size=8, consecutive=True
    ),
    "master_weights": gradjax.master_weights,
    "accumulate": functools.partial(gradjax.accumulate, every=2),
    "adaptive_batch": functools.partial(gradjax.adaptive_batch, max_every=2, power=0),
}


def arguments(name, params):
    value, grads = jax.value_and_grad(loss_fn)(getattr(params, "fast", params))
    if name in ("lbfgs", "backtracking"):
        return grads, {"value": value, "grad": grads, "value_fn": loss_fn}
    if name == "opaque_sam":
        return grads, {"grad_fn": lambda params, _: jax.grad(loss_fn)(params)}
    return grads, {}


def first_params(name):
    params = jax.tree.map(jnp.asarray, PARAMS)
    return optax.LookaheadParams.init_synced(params) if name == "lookahead" else params


def train(name, tx, calls=STEPS):
    def step(carry, _):
        params, state = carry
        grads, extra_args = arguments(name, params)
        updates, state = tx.update(grads, state, params, **extra_args)
        return (optax.apply_updates(params, updates), state), None

    params = first_params(name)
    return jax.lax.scan(step, (params, tx.init(params)), length=calls)[0][0]


def train_in_a_state(name, tx):
    def step(state, _):
        grads, extra_args = arguments(name, state.params)
        return state.apply_gradients(grads=grads, extra_args=extra_args), None

    state = gradjax.TrainState.create(apply_fn=None, params=first_params(name), tx=tx)
    return jax.lax.scan(step, state, length=STEPS)[0].params


@functools.cache
def unwrapped(name):
    return train(name, OPTIMIZERS[name]())


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_wrapper_changes_nothing(name, wrapper):
    tx = OPTIMIZERS[name]()
    gathers = wrapper in ("accumulate", "adaptive_batch")
    if gathers and name in SEE_THE_DATA:
        with pytest.raises(ValueError, match="sees only one call's data"):
            train(name, WRAPPERS[wrapper](tx))
    elif (wrapper, name) == ("adascale", "lookahead"):
        with pytest.raises(ValueError, match="around the fast optimizer"):
            train(name, WRAPPERS[wrapper](tx))
        advised = optax.lookahead(WRAPPERS[wrapper](optax.adam(0.1)), 2, 0.5)
        close(train(name, advised), unwrapped(name), 1e-4, 1e-6)
    elif wrapper == "TrainState":
        close(train_in_a_state(name, tx), unwrapped(name), 1e-4, 1e-6)
    else:
        calls = 2 * STEPS if gathers else STEPS
        close(train(name, WRAPPERS[wrapper](tx), calls), unwrapped(name), 1e-4, 1e-6)


def test_a_wrapper_forwards_its_arguments_and_adds_none():
    seen = []

    def update(updates, state, params=None, **extra_args):
        seen.append(set(extra_args))
        return updates, state

    inner = optax.GradientTransformationExtraArgs(optax.identity().init, update)
    for wrap in filter(None, WRAPPERS.values()):
        tx = wrap(inner)
        if wrap not in (WRAPPERS["monitor"], gradjax.skip_nonfinite):
            tx = gradjax.skip_nonfinite(tx, sharded_over=jax.P())
        jax.eval_shape(lambda tx=tx: tx.update(PARAMS, tx.init(PARAMS), PARAMS, value=1.0, own=2))
    assert len(seen) >= 7
    assert all(names == {"value", "own"} for names in seen)
