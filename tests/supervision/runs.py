"""A least-squares run for each of the interfaces, and the same run in float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradjax

RATE = 0.25
# More values than `supervise` copies at every call.
SIZE = 2048


def loss_fn(params, target):
    return jnp.mean(jnp.sum((params["w"].astype(jnp.float32) - target[:, None]) ** 2, -1)) / 2


def batch(target):
    return np.full(4, target, np.float32)


def weight_after(targets, rate=RATE, weight=0.0):
    for target in targets:
        weight -= rate * (weight - target)
    return weight


def chain(has_factor=True, rate=RATE):
    return optax.chain(optax.sgd(rate), *[gradjax.rate_factor()] * has_factor)


def new_state(tx=None, dtype=jnp.float32, max_consecutive_skips=3, **options):
    return gradjax.TrainState.create(
        apply_fn=None,
        params={"w": jnp.zeros(SIZE, dtype)},
        tx=tx or chain(),
        max_consecutive_skips=max_consecutive_skips,
        **options,
    )


def plain_step(state, target):
    loss, grads, stats = gradjax.value_and_grad(loss_fn)(state.params, target, state=state)
    return state.apply_gradients(grads=grads, stats=stats), loss


train_step = jax.jit(plain_step, donate_argnums=0)
supervised = functools.partial(gradjax.supervise, train_step, every=4)


def train(step, state, targets):
    for target in targets:
        state, _ = step(state, batch(target))
    return state


def kinds(step):
    return [(incident.step, incident.kind) for incident in step.incidents]


def rollbacks(step):
    return [incident.step for incident in step.incidents if incident.kind == "rollback"]
