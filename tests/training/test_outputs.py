"""Aux and carry, merged over microbatches and replicas."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradjax
from tests.helpers import MAPS, close, finite, identical, mesh_of, on_devices, place

CUTS = [{"microbatches": 2}, {"replicas": 2}, {"replicas": 2, "microbatches": 3}]


def with_aux(aux_of, batch, **options):
    grad_fn = gradjax.value_and_grad(
        lambda w, x: (w * x.mean(), aux_of(x)), has_aux=True, **options
    )
    return grad_fn(1.0, batch, state=None)[0][1]


@pytest.mark.parametrize("options", CUTS)
@pytest.mark.parametrize("explicit", [None, True])
def test_concat_gives_the_rows_in_their_order(options, explicit):
    rows = np.arange(24, dtype=np.float32).reshape(12, 2)
    batch = rows if explicit is None else place(rows, mesh_of(True, data=2), jax.P("data"))
    aux = jax.jit(lambda x: with_aux(lambda x: [x, x[:, 0] > 9], x, aux_reduce="concat", **options))
    identical(aux(batch), [rows, rows[:, 0] > 9])


@pytest.mark.parametrize("mode", MAPS)
def test_concat_is_local_and_max_is_global(mode):
    def aux(x):
        return with_aux(
            lambda x: {
                "rows": x,
                "top": -x.min(),
                "count": jnp.sum(x > 6),
                "odd": jnp.log(6 - x.max()),
            },
            x,
            aux_reduce={"rows": "concat", "top": "max", "count": "max", "odd": "max"},
            axis_name="data",
            microbatches=2,
            weight_fn=lambda x: jnp.sum(x) * (x[0] != 1),
        )

    rows = np.arange(1, 9, dtype=np.float32).reshape(2, 4)
    found = on_devices(mode, aux)(rows)
    assert np.isnan(found.pop("odd")).all()
    # The microbatch [1, 3] has the weight 0.
    close(found, {"rows": rows, "top": -2, "count": 1})


@pytest.mark.parametrize("aux_of", [lambda x: x, lambda x: x.reshape(-1, 1)])
def test_averaging_rows_of_different_examples_is_refused(aux_of):
    with pytest.raises(ValueError, match="concat"):
        with_aux(aux_of, jnp.ones((8, 3)), microbatches=2)
    with pytest.raises(ValueError, match="concat"):
        on_devices("pmap", lambda x: with_aux(aux_of, x, axis_name="data"))(jnp.ones((2, 4, 3)))


def test_other_means_are_accepted():
    batch = jnp.ones((8, 3))
    close(with_aux(lambda x: x, batch), 1)
    close(with_aux(lambda x: x.mean(0), batch, microbatches=2), 1)
    close(with_aux(lambda x: [x], batch, microbatches=2, aux_reduce=["mean"]), [1])
    close(with_aux(lambda x: x, batch, microbatches=2, aux_reduce="mean"), 1)


def test_concat_needs_rows():
    with pytest.raises(ValueError, match="one row for each example"):
        with_aux(jnp.sum, jnp.ones(4), aux_reduce="concat")


@pytest.mark.parametrize("start", [1e9, np.inf])
def test_a_carry_that_starts_far_from_its_next_value(start):
    def loss_fn(w, x, carry):
        return w * x.mean(), {"low": jnp.minimum(carry["low"], x.min()), "top": jnp.int32(x.max())}

    grad_fn = gradjax.value_and_grad(loss_fn, replicas=3)
    carry = {"low": jnp.float32(start), "top": jnp.int32(0)}
    batch = jnp.array([3.0, 5, 3, 9, 3, 4])
    identical(
        grad_fn(1.0, batch, state=None, carry=carry)[2].carry,
        {"low": np.float32(3), "top": np.int32(9)},
    )


X = jnp.arange(16.0)[:, None]
BAD_X = X.at[0].set(1e20)


class State(gradjax.TrainState):
    batch_stats: Any


@pytest.mark.parametrize("way", ["carry", "jax.grad"])
def test_statistics_that_overflow_under_finite_gradients_stay(way):
    norm = nn.BatchNorm(use_running_average=False)

    def loss_fn(params, x, carry):
        y, new = norm.apply({"params": params, "batch_stats": carry}, x, mutable="batch_stats")
        return jnp.mean(y**2), new["batch_stats"]

    state = State.create(apply_fn=None, tx=optax.sgd(0.1), **norm.init(jax.random.key(0), X))
    if way == "carry":
        grad_fn = gradjax.value_and_grad(loss_fn)
        _, grads, stats = grad_fn(state.params, BAD_X, state=state, carry=state.batch_stats)
        new = stats.carry
        identical(new, state.batch_stats)
    else:
        grads, new = jax.grad(loss_fn, has_aux=True)(state.params, BAD_X, state.batch_stats)
        assert not finite(new)
    assert finite(grads)
    identical(state.apply_gradients(grads=grads, batch_stats=new).batch_stats, state.batch_stats)


def test_the_same_in_nnx():
    model = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    gradjax.nnx.value_and_grad(lambda m, x: jnp.mean(m(x) ** 2))(model, BAD_X, state=None)
    close((model.mean[...], model.var[...]), (0, 1))


def test_an_infinite_value_in_one_module_does_not_freeze_the_others():
    def loss_fn(w, x, carry):
        return w * x, {
            "attention": {"scores": -np.inf},
            "norm": {"mean": carry["norm"]["mean"] + 1},
        }

    carry = {"attention": {"scores": 0.0}, "norm": {"mean": 0.0}}
    new = gradjax.value_and_grad(loss_fn)(1.0, 1.0, state=None, carry=carry)[2].carry
    close(new, {"attention": {"scores": 0}, "norm": {"mean": 1}})
