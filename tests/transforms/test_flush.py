"""`flush=` steps on a short batch, as at the end of an epoch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradjax
from tests.helpers import MAPS, close, identical, on_devices, once, random_tree


def drive(tx, values, weights, flushes, params=0.0, jit=True):
    """Each call's loss is `value + w * value`, so at `w = 0` its loss and gradient are `value`."""

    def call(state, item):
        value, weight, flush = item
        grad_fn = gradjax.value_and_grad(lambda w, x: x[0] * (1 + w), weight_fn=lambda x: x[1])
        loss, grad, stats = grad_fn(0.0, jnp.stack([value, weight]), state=None)
        update, state = tx.update(grad, state, params, stats=stats, value=loss, flush=flush)
        return state, {"update": update, **gradjax.metrics(state)}

    items = np.float32(values), np.float32(weights) + np.zeros(len(values), np.float32), flushes
    with jax.disable_jit(not jit):
        return jax.lax.scan(call, tx.init(params), (*items[:2], np.array(flushes, bool)))


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("around", [lambda tx: tx, gradjax.skip_nonfinite, optax.chain])
def test_what_each_kind_of_call_flushes(around, jit):
    calls = [
        # The gradient, its weight, flush, and the update that is expected.
        (1, 3, False, 0),
        (5, 1, True, -2),
        (7, 0, True, 0),  # The batch is empty.
        (4, 2, False, 0),
        (np.nan, 2, True, -4),
        (9, 0, True, 0),
        (1, 1, False, 0),
        (2, 1, False, 0),
        (6, 1, True, -3),  # The batch is full anyway.
        (8, 1, True, -8),
    ]
    values, weights, flushes, expected = zip(*calls, strict=True)
    tx = around(gradjax.accumulate(optax.sgd(1.0), 3))
    _, seen = drive(tx, values, weights, flushes, jit=jit)
    close(seen["update"], expected)
    assert seen["updated"].tolist() == [update != 0 for update in expected]
    assert seen["batch_size"][seen["updated"]].tolist() == [4, 2, 3, 1]
    close(seen["batch_loss"][seen["updated"]], [2, 4, 3, 8])


@pytest.mark.parametrize("inner", [lambda tx: tx, gradjax.master_weights])
def test_a_short_batch_has_the_multiplier_of_its_calls_and_does_not_steer(inner):
    tx = gradjax.adaptive_batch(
        inner(optax.sgd(1.0)), min_every=4, max_every=8, power=1.0, lr_multiplier=lambda n: 1 / n
    )
    params = jnp.zeros((), jnp.bfloat16 if inner is gradjax.master_weights else jnp.float32)
    values = [-30, 34, -30, 34, 1, 11, 99]
    weights = [1, 1, 1, 1, 1, 1, 0]
    before, _ = drive(tx, values[:4], 1, [False] * 4, params)
    after, seen = drive(tx, values, weights, [False] * 6 + [True], params)
    close(seen["update"], [0, 0, 0, -2 / 4, 0, 0, -6 * (2 / 4) / 6])
    assert before.exact_every > 4
    identical((after.steering, after.exact_every), (before.steering, before.exact_every))


@pytest.mark.parametrize("robust", [False, True])
def test_a_short_batch_is_no_spike_for_being_short_and_enters_no_window(robust):
    spikes = gradjax.skip_spikes(optax.sgd(1.0), window=16, robust=robust)
    tx = gradjax.accumulate(spikes, 8)

    @jax.jit
    def call(state, grad, flush=False):
        return tx.update(grad, state, value=grad[0], flush=flush)[1], None

    def windows(state):
        return state.inner_state.norm_window, state.inner_state.loss_window

    # The gradients are pure noise, so one call has almost three times the norm of a full batch.
    noise = random_tree(0, (129, 1000))
    state, _ = jax.lax.scan(call, tx.init(noise[0]), noise[:-1])
    short, _ = call(state, noise[-1], True)
    assert gradjax.metrics(short)["updated"]
    identical(windows(short), windows(state))
    spike, _ = call(state, 2 * noise[-1], True)
    assert gradjax.metrics(spike)["dropped"]
    assert spike.batch.batch_calls == 0


def test_a_last_call_with_few_examples_is_no_spike_either():
    tx = gradjax.accumulate(gradjax.skip_spikes(optax.sgd(1.0), window=4, threshold=1.0), 2)
    # The bar is 2 + √2. A batch of weight 1 in place of 64 may have 8 times that.
    for last, updated in [(26, True), (28, False)]:
        values = [-1, -1, -3, -3, -last]
        _, seen = drive(tx, values, [32, 32, 32, 32, 1], [False] * 4 + [True])
        assert seen["updated"][-1] == updated


@pytest.mark.parametrize(
    ("last", "flush", "updated"), [(6, True, True), (7, True, False), (6, False, False)]
)
def test_a_flushed_batch_with_all_its_calls_may_be_short_too(last, flush, updated):
    tx = gradjax.accumulate(gradjax.skip_spikes(optax.sgd(1.0), window=4, threshold=1.0), 2)
    # The bar is 2 + √2. A batch of weight 16 in place of 64 may have twice that.
    values = [-1, -1, -3, -3, -last, -last]
    _, seen = drive(tx, values, [32, 32, 32, 32, 15, 1], [False] * 5 + [flush])
    assert seen["updated"][-1] == updated


def test_a_flushed_batch_of_nearly_the_usual_weight_enters_the_window():
    tx = gradjax.accumulate(gradjax.skip_spikes(optax.sgd(1.0), window=8), 1)
    state, _ = drive(tx, [1, 2, 3], [100, 99, 98], [True] * 3)
    assert state.inner_state.norm_window.window_length == 3


def test_explain_says_when_every_batch_has_been_short():
    tx = gradjax.accumulate(gradjax.skip_spikes(optax.sgd(1.0), window=4), 3)
    blind, _ = drive(tx, [1] * 6, 1, [False, True] * 3)
    assert gradjax.explain(blind).startswith("skip_spikes cannot see a spike yet")
    watching, _ = drive(tx, [1] * 6, 1, [False] * 4 + [True] * 2)
    assert gradjax.explain(watching) == gradjax.explain(tx.init(0.0)) == "No step has been dropped."


def test_a_ramp_that_the_loop_sets_keeps_skip_spikes_watching():
    judged = gradjax.skip_spikes(optax.sgd(1.0), window=4, threshold=1.0)
    step = jax.jit(lambda state, grads: state.apply_gradients(grads=grads))
    tx = gradjax.accumulate(judged, 1)
    state = step(gradjax.TrainState.create(apply_fn=None, params=jnp.zeros(()), tx=tx), 1.0)
    state = state.replace(tx=gradjax.accumulate(judged, 2))
    for grad in [3.0, 3.0, 4.0, 4.0]:
        state = step(state, grad)
    assert (state.params, gradjax.metrics(state)["spikes"]) == (-4, 1)


def test_a_flush_that_finds_nothing_to_apply_does_not_end_a_streak_of_overflows():
    tx = gradjax.skip_nonfinite(gradjax.accumulate(optax.sgd(1.0), 3), max_consecutive_skips=3)
    values = [np.nan, np.nan, 0, np.nan]
    assert drive(tx, values, [1, 1, 0, 1], [False, True, True, False])[1]["diverged"][-1]
    assert not drive(tx, values, 1, [False] * 4)[1]["diverged"][-1]


def test_zeros_that_flush_a_spike_leave_the_statistics_of_an_nnx_model_alone():
    model = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
    tx = gradjax.accumulate(gradjax.skip_spikes(optax.sgd(0.0), window=4), 2)
    optimizer = nnx.Optimizer(model, gradjax.skip_nonfinite(tx), wrt=nnx.Param)
    grad_fn = gradjax.nnx.value_and_grad(lambda model, x, size: size * model(x).mean())

    @nnx.jit
    def call(model, optimizer, size, flush):
        _, grads, stats = grad_fn(model, jnp.full((2, 1), 4.0), size, state=optimizer)
        gradjax.nnx.apply_gradients(model, optimizer, grads, stats=stats)
        zeros, empty = optax.tree.zeros_like((grads, stats))
        extra_args = {"flush": flush}
        gradjax.nnx.apply_gradients(model, optimizer, zeros, stats=empty, extra_args=extra_args)

    for size in [1.0, 1.0, 2.0, 2.0, 99.0]:
        call(model, optimizer, size, size > 2)
    assert gradjax.metrics(optimizer)["spikes"] == 1
    close((model.mean[0], model.var[0]), (4 - 4 / 2**5, 1 / 2**5))


@pytest.mark.parametrize("mode", MAPS)
def test_devices_flush_together_and_members_of_a_vmap_alone(mode):
    tx = gradjax.accumulate(optax.sgd(1.0), 3)
    updates = on_devices(mode, lambda flush: once(tx, jnp.ones(()), flush=flush)[0])
    expected = [0, -1] if mode == "vmap" else [-1, -1]
    close(updates(np.array([False, True])), expected)


def test_train_state_and_nnx_take_it_among_their_extra_arguments():
    tx = gradjax.accumulate(optax.sgd(1.0), 3)
    state = gradjax.TrainState.create(apply_fn=None, params=jnp.zeros(()), tx=tx)
    assert state.apply_gradients(grads=2.0, extra_args={"flush": True}).params == -2

    model = nnx.Linear(1, 1, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, gradjax.skip_nonfinite(tx), wrt=nnx.Param)
    grads = nnx.grad(lambda model: model(jnp.full(1, 2.0)).sum())(model)
    gradjax.nnx.apply_gradients(model, optimizer, grads, extra_args={"flush": True})
    assert model.kernel[0, 0] == -2


@pytest.mark.parametrize("flush", ["no", np.ones(2, bool)])
def test_it_must_be_one_flag(flush):
    with pytest.raises(ValueError, match="flush must be"):
        once(gradjax.accumulate(optax.sgd(1.0), 3), 1.0, flush=flush)


def test_multi_steps_cannot_flush():
    tx = gradjax.skip_nonfinite(optax.MultiSteps(optax.sgd(1.0), 3))
    with pytest.raises(ValueError, match="MultiSteps ignores flush"):
        once(tx, 1.0, flush=True)
