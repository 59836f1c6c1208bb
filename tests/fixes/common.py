"""Each test in this folder provokes an error, applies the fix that it names, and checks numbers."""

import jax.numpy as jnp
import optax
import pytest

import gradjax

SGD = optax.sgd(1.0)
# The mean of X is 3, and the norm of G is 5.
X = jnp.array([1.0, 2.0, 3.0, 6.0])
G = jnp.array([3.0, 4.0])


def refused(message, function, *args, **keywords):
    with pytest.raises(ValueError, match=message):
        function(*args, **keywords)


def mean_product(w, x):
    return jnp.mean(w * x)


def gradient(loss_fn=mean_product, batch=X, *args, state=None, **options):
    """The gradient at a weight of 1."""
    return gradjax.value_and_grad(loss_fn, **options)(1.0, batch, *args, state=state)[1]


def stats_of(batch=X, preconditioner=None, **options):
    grad_fn = gradjax.value_and_grad(mean_product, **options)
    return grad_fn(1.0, batch, state=None, preconditioner=preconditioner)[2]


def state_of(tx=SGD, params=0.0, **options):
    return gradjax.TrainState.create(apply_fn=None, params=params, tx=tx, **options)


def update_of(tx, grads=G, params=None, **extra_args):
    """The first update."""
    return tx.update(grads, tx.init(grads if params is None else params), params, **extra_args)[0]


def run(tx, grads=(1.0, 3.0), **extra_args):
    """The weight, which starts at 0, and the state after one call for each gradient."""
    weight = jnp.zeros(())
    state = tx.init(weight)
    for grad in grads:
        update, state = tx.update(jnp.float32(grad), state, weight, **extra_args)
        weight = optax.apply_updates(weight, update)
    return weight, state
