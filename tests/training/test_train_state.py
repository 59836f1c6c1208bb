from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training import train_state

import gradjax
from tests.helpers import close, identical, random_tree, reads_of_a_clean_step

PARAMS = random_tree(0, {"a": (3,), "b": (2, 2)})
NAN = jax.tree.map(lambda x: x * np.nan, PARAMS)


class State(gradjax.TrainState):
    batch_stats: Any = None


def start(tx=None, params=PARAMS, **options):
    tx = tx or optax.chain(gradjax.clip_by_global_norm(1.0), optax.adamw(0.1))
    return State.create(apply_fn=None, params=jax.tree.map(jnp.array, params), tx=tx, **options)


apply = jax.jit(State.apply_gradients)


def test_clean_steps_are_those_of_flax():
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
    ours, theirs = start(), train_state.TrainState.create(apply_fn=None, params=PARAMS, tx=tx)
    assert isinstance(ours, train_state.TrainState)
    for step in range(3):
        grads = random_tree(step, {"a": (3,), "b": (2, 2)})
        ours, theirs = apply(ours, grads=grads), theirs.apply_gradients(grads=grads)
    close((ours.params, ours.step), (theirs.params, 3))


@pytest.mark.parametrize("step", [apply, State.apply_gradients])
def test_an_overflow_keeps_everything_bit_for_bit(step):
    before = step(
        start(batch_stats=jnp.zeros(2), loss_scale=gradjax.dynamic_loss_scale(1024.0)),
        grads=PARAMS,
        batch_stats=jnp.ones(2),
    )
    after = step(before, grads=NAN, batch_stats=jnp.full(2, jnp.nan))
    identical(
        after.replace(step=after.step - 1, guard=before.guard, loss_scale=before.loss_scale), before
    )
    metrics = gradjax.metrics(after)
    assert (metrics["skipped"], metrics["skipped_steps"], metrics["loss_scale"]) == (True, 1, 512)
    close(after.batch_stats, 1)


def test_one_nan_microbatch_skips_one_step():
    state, grad_fn = (
        start(optax.sgd(1.0), 0.0),
        gradjax.value_and_grad(lambda w, x: w * x.sum(), microbatches=4),
    )
    for batch, expected in [([1, np.nan, 1, 1], 0), ([1, 2, 3, 4], -2.5)]:
        state = apply(state, grads=grad_fn(state.params, np.float32(batch), state=state)[1])
        assert state.params == expected


@pytest.mark.parametrize(
    "loss_scale", [None, gradjax.static_loss_scale(8), gradjax.dynamic_loss_scale()]
)
def test_endless_nan_marks_the_run_for_good(loss_scale):
    state = start(loss_scale=loss_scale)
    for _ in range(200):
        state = apply(state, grads=NAN)
    identical(state.params, PARAMS)
    state = apply(state, grads=PARAMS)
    assert state.step == 201
    assert loss_scale is None or state.loss_scale.scale > 1e-4
    with pytest.raises(FloatingPointError):
        gradjax.raise_if_diverged(state)


def test_only_skips_in_a_row_count():
    state, marks = start(max_consecutive_skips=3), []
    for grads in [NAN, NAN, PARAMS, NAN, NAN, NAN]:
        state = apply(state, grads=grads)
        marks.append(bool(gradjax.metrics(state)["diverged"]))
    assert marks == [False] * 5 + [True]


@pytest.mark.parametrize(
    ("params_dtype", "grads_dtype"), [("float32", "bfloat16"), ("bfloat16", "float32")]
)
def test_the_state_keeps_its_types(params_dtype, grads_dtype):
    state = start(optax.adam(0.5), jnp.ones(2, params_dtype))
    after = apply(state, grads=jnp.ones(2, grads_dtype))
    assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, state)
    close(after.params, 0.5, 1e-2)


def test_extra_arguments_reach_tx():
    tx = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda g, state, params, *, value, **_: (g * value, state)
    )
    assert apply(start(tx, 0.0), grads=2.0, extra_args={"value": 3.0}).params == 6


def test_resuming_is_like_never_stopping():
    def fresh():
        tx = optax.chain(
            gradjax.clip_by_zscore(warmup_steps=2), gradjax.scale_by_ema_norm(), optax.adam(0.1)
        )
        return start(tx, loss_scale=gradjax.dynamic_loss_scale(scale_window=3, tolerance=0.4))

    steps, state = [PARAMS, PARAMS, NAN, PARAMS, PARAMS] * 2, fresh()
    for index, grads in enumerate(steps):
        state = apply(state, grads=grads)
        if index == 3:
            resumed = serialization.from_bytes(fresh(), serialization.to_bytes(state))
    for grads in steps[4:]:
        resumed = apply(resumed, grads=grads)
    identical(jax.tree.leaves(resumed), jax.tree.leaves(state))


def test_the_step_copies_nothing_and_reads_the_gradients_once():
    params = {str(i): jnp.ones((512, 256)) for i in range(6)}
    state = start(params=params, loss_scale=gradjax.dynamic_loss_scale())
    lowered = jax.jit(lambda s, g: s.apply_gradients(grads=g), donate_argnums=0).lower(
        state, params
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 0.1 * 6 * params["0"].nbytes
    assert reads_of_a_clean_step(lambda s, g: s.apply_gradients(grads=g), state, params) == 1


def test_gradients_that_missed_the_loss_scale_are_refused():
    state = start(params=1.0, loss_scale=gradjax.dynamic_loss_scale())
    _, grads, stats = gradjax.value_and_grad(jnp.multiply)(1.0, 2.0, state=state.opt_state)
    with pytest.raises(ValueError, match="without the loss scale"):
        state.apply_gradients(grads=grads, stats=stats)


@pytest.mark.parametrize("new_key", [jax.random.key, jax.random.PRNGKey])
def test_a_random_key_moves_on_a_dropped_step(new_key):
    state = start(batch_stats={"key": new_key(0), "counts": jnp.zeros(2, int)})
    fields = {"key": new_key(1), "counts": jnp.ones(2, int)}
    after = apply(state, grads=NAN, batch_stats=fields).batch_stats
    assert jnp.all(after["key"] == new_key(1))
    assert after["counts"].tolist() == [0, 0]


def test_bad_fields():
    with pytest.raises(TypeError, match=r"(?s)no field 'rng'.*subclass"):
        start(rng=0)
    with pytest.raises(ValueError, match=r"state\.replace"):
        start().apply_gradients(grads=PARAMS, step=3)
    with pytest.raises(ValueError, match="batch_stats changes its structure"):
        start().apply_gradients(grads=PARAMS, batch_stats={"mean": 1.0})
    with pytest.raises(ValueError, match="batch_stats changes from"):
        start(batch_stats=0).apply_gradients(grads=PARAMS, batch_stats=0.5)
