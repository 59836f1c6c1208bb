"""A fault has the same origin, whatever the step does with the gradients afterwards."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradjax

FIRST_ROW = np.array([[True], [False]])


def zero_norm(y):
    return jnp.linalg.norm(y * FIRST_ROW, axis=1)


def where_trap(y):
    return jnp.where(FIRST_ROW, jnp.sqrt(y - 9 * ~FIRST_ROW), 0)


def log_of_zero(y):
    return jnp.log(y * FIRST_ROW)


def masked_row(y):
    return jax.nn.softmax(jnp.where(FIRST_ROW, y, -jnp.inf))


def forward_overflow(y):
    return (y * 1e5).astype(jnp.float16)


def backward_overflow(y):
    return 1e6 * jnp.sin(y.astype(jnp.float16)).astype(jnp.float32)


ORIGINS = {
    zero_norm: ("invalid", True),
    where_trap: ("invalid", False),
    log_of_zero: ("invalid", False),
    masked_row: ("invalid", False),
    forward_overflow: ("overflow", False),
    backward_overflow: ("overflow", True),
}
CHAIN = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))
PARAMS = {"w": jnp.eye(2)}


def with_optax(loss_fn):
    def step(params, state, x):
        loss, grads = jax.value_and_grad(loss_fn)(params, x)
        updates, state = CHAIN.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step, PARAMS, CHAIN.init(PARAMS)


def with_wrappers(loss_fn):
    def step(state, x):
        _, grads, stats = gradjax.value_and_grad(loss_fn)(state.params, x, state=state)
        return state.apply_gradients(grads=grads, stats=stats)

    tx = gradjax.track_layers(gradjax.skip_spikes(gradjax.master_weights(CHAIN)))
    tx = gradjax.accumulate(tx, 2)
    scale = gradjax.static_loss_scale(1)
    return step, gradjax.TrainState.create(apply_fn=None, params=PARAMS, tx=tx, loss_scale=scale)


@pytest.mark.parametrize("build", [with_optax, with_wrappers])
@pytest.mark.parametrize("fault", ORIGINS, ids=lambda fault: fault.__name__)
def test_the_origin_in_a_whole_step(fault, build):
    step, *state = build(lambda params, x: fault(x @ params["w"]).astype(jnp.float32).sum())
    origin = gradjax.check_numerics(jax.jit(step))(*state, jnp.ones((2, 2))).origin
    assert (origin.cause, origin.backward) == ORIGINS[fault]
    assert origin.line == inspect.getsourcelines(fault)[1] + 1
