"""Whole steps, in which the guard keeps a fault out of the results."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradjax
from tests.helpers import identical, on_devices, random_tree
from tests.numerics.marks import found, healthy, text_of

X = random_tree(0, (4, 4))
ONES = np.ones((4, 4), np.float32)


def state_of(tx, params=None, **options):
    params = {"a": X, "b": ONES, "c": X} if params is None else params
    return gradjax.TrainState.create(apply_fn=None, params=params, tx=tx, **options)


def test_the_replay_uses_the_loss_scale_that_overflowed():
    def loss_fn(weights, x):
        y = x.astype(jnp.float16) @ weights.astype(jnp.float16)  # here
        return y.astype(jnp.float32).sum()

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(state, batch):
        _, grads, _ = gradjax.value_and_grad(loss_fn)(state.params, batch, state=state)
        return state.apply_gradients(grads=grads)

    # Each gradient is 4 times the scale.
    state = state_of(optax.sgd(0.1), ONES, loss_scale=gradjax.dynamic_loss_scale(2.0**14))
    state = train_step(state, ONES)
    assert state.loss_scale.scale == 2**13
    report = found(train_step, state, ONES, cause="overflow", backward=True, dtype="float16")
    assert "Lower the loss scale from 16384 to 8192" in text_of(report)
    assert "loss scale of the call that overflowed, 16384" in text_of(report)
    assert (report.peaks[0].backward, report.peaks[0].largest) == (True, 2**16)
    healthy(lambda state: state, state)
    healthy(train_step, train_step(state, ONES), ONES)


def test_a_loss_scale_that_does_not_fit_the_loss():
    def train_step(state, batch):
        grad_fn = gradjax.value_and_grad(lambda w, x: (w.astype(jnp.float16) * x).max())
        _, grads, _ = grad_fn(state.params, batch, state=state)  # here
        return state.apply_gradients(grads=grads)

    state = state_of(optax.sgd(0.1), ONES, loss_scale=gradjax.static_loss_scale(2.0**17))
    report = found(train_step, state, ONES.astype(np.float16), cause="overflow")
    assert "Lower the loss scale from 131072 to 32768" in text_of(report)


def test_what_the_optimizer_makes():
    tx = optax.adam(0.1, eps=0)

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)  # here
        return optax.apply_updates(params, updates), state

    params = {"w": X.astype(np.float16)}
    # In fp16 the square of 1e-4 is 0.
    for size, cause in [(300, "overflow"), (1e-4, "invalid")]:
        grads = {"w": np.full((4, 4), size, np.float16)}
        report = found(step, params, tx.init(params), grads, cause=cause, backward=False)
        assert "float32" in text_of(report)
        assert report.peaks == []


def test_gradients_that_are_too_large_to_square():
    def train_step(state, sizes):
        grads = jax.tree.map(lambda size: size * ONES, sizes)
        return state.apply_gradients(grads=grads).params  # here

    state = state_of(optax.sgd(0.1))
    healthy(train_step, state, {"a": 1e17, "b": 1e18, "c": 1.0})
    for largest in (1e25, 3e38):
        report = found(train_step, state, {"a": 1e22, "b": largest, "c": 1.0}, cause="overflow")
        assert "too large for the guard to square. The largest leaf is b." in text_of(report)


@pytest.mark.parametrize(
    "gathering",
    [lambda tx: gradjax.accumulate(tx, 1), lambda tx: gradjax.adaptive_batch(tx, max_every=4)],
    ids=["accumulate", "adaptive_batch"],
)
def test_a_donating_step_with_every_wrapper(gathering):
    def loss_fn(params, batch):
        scores = jnp.where(np.tri(4, dtype=bool)[:2], batch["x"] @ params["a"], -jnp.inf)
        logs = jnp.log(batch["x"] + 9)  # here
        return (jax.nn.softmax(scores) * logs * params["b"][0]).sum() / batch["weight"].sum()

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(state, batch):
        grad_fn = gradjax.value_and_grad(
            loss_fn, microbatches=2, weight_fn=lambda batch: batch["weight"].sum()
        )
        loss, grads, stats = grad_fn(state.params, batch, state=state)
        state = state.apply_gradients(grads=grads, stats=stats, extra_args={"value": loss})
        return state, gradjax.metrics(state)

    chain = optax.chain(gradjax.track_noise_scale(), gradjax.clip_by_zscore(), optax.adam(0.1))
    tx = gathering(gradjax.track_layers(gradjax.skip_spikes(chain)))
    state = jax.device_put(state_of(tx, loss_scale=gradjax.dynamic_loss_scale()))
    before = jax.tree.map(np.array, state)
    batch = {"x": X, "weight": np.ones(4, np.float32)}
    healthy(train_step, state, batch)
    # The loss of a microbatch of padding is a division by 0, which gradjax leaves out.
    healthy(train_step, state, {**batch, "weight": np.array([0, 0, 1, 1], np.float32)})
    x = np.array(X)
    x[3, 1] = -10
    found(train_step, state, {**batch, "x": x}, operation="log", iteration=(1,), index=(1, 1))
    x[3, 1] = np.nan
    found(train_step, state, {**batch, "x": x}, cause="input", path="batch/x", index=(3, 1))
    identical(state, before)


def test_a_negative_weight_is_a_fault_although_gradjax_writes_its_nan():
    def train_step(state, x):
        grad_fn = gradjax.value_and_grad(lambda w, x: (w * x).mean(), weight_fn=jnp.sum)
        _, grads, _ = grad_fn(state.params, x, state=state)  # here
        return state.apply_gradients(grads=grads)

    report = found(train_step, state_of(optax.sgd(0.1), ONES), -ONES, cause="invalid")
    assert "must not be negative" in text_of(report)


def test_the_state_after_a_nan_is_not_blamed_for_it():
    def train_step(state, x):
        norm = gradjax.metrics(state)["grad_norm"]
        grads = jnp.sqrt(x)  # here
        return state.apply_gradients(grads=grads), norm * 2

    state, _ = jax.jit(train_step)(state_of(optax.sgd(0.1), ONES), X)
    assert np.isnan(gradjax.metrics(state)["grad_norm"])
    found(train_step, state, X, operation="sqrt")
    healthy(train_step, state, ONES)


def test_a_guard_under_pmap():
    def train_step(state, x):
        def loss_fn(weights, x):
            return (weights * jnp.sqrt(x)).sum()  # here

        grad_fn = gradjax.value_and_grad(loss_fn, axis_name="data")
        return state.apply_gradients(grads=grad_fn(state.params, x, state=state)[1])

    state = jax.tree.map(lambda leaf: np.stack([leaf] * 2), state_of(optax.sgd(0.1), ONES))
    report = found(on_devices("pmap", train_step), state, np.stack([ONES, -ONES]))
    assert "on the device data=1" in text_of(report)


def test_nnx_with_a_loss_scale():
    def loss_fn(model, x):
        y = model(x)  # here
        return y.astype(jnp.float32).sum()

    @nnx.jit
    def train_step(model, optimizer, batch):
        _, grads, stats = gradjax.nnx.value_and_grad(loss_fn)(model, batch, state=optimizer)
        gradjax.nnx.apply_gradients(model, optimizer, grads, stats=stats)

    model = nnx.Linear(4, 4, dtype=jnp.float16, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    tx = gradjax.skip_nonfinite(optax.sgd(0.1), loss_scale=gradjax.dynamic_loss_scale(2.0**14))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    train_step(model, optimizer, ONES)
    found(train_step, model, optimizer, ONES, cause="overflow", backward=True)
    assert gradjax.metrics(optimizer)["loss_scale"] == 2**13
    assert gradjax.metrics(optimizer)["skipped_steps"] == 1
