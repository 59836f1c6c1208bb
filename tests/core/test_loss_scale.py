import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradjax
from tests.helpers import close, identical, recorded

update = jax.jit(gradjax.LossScale.update)


def scales(loss_scale, finites):
    seen = []
    for finite in finites:
        loss_scale = update(loss_scale, finite)
        seen.append(float(loss_scale.scale))
    return seen


@pytest.mark.parametrize("case", recorded("loss_scale"))
def test_matches_fairseq(case):
    loss_scale = gradjax.dynamic_loss_scale(**case["settings"], max_loss_scale=math.inf)
    for step, overflow in enumerate(case["overflow"]):
        loss_scale = update(loss_scale, not overflow)
        assert loss_scale.scale == case["scale_after_step"][step]
        assert loss_scale.hit_minimum == (step == case["fatal_step"])


def test_grows_every_window_up_to_the_maximum():
    loss_scale = gradjax.dynamic_loss_scale(2.0**22, scale_window=2)
    assert scales(loss_scale, [True] * 7) == [2.0**n for n in (22, 23, 23, 24, 24, 24, 24)]


def test_never_grows_to_infinity():
    loss_scale = gradjax.dynamic_loss_scale(2.0**126, scale_window=1, max_loss_scale=math.inf)
    assert scales(loss_scale, [True] * 3) == [2.0**127] * 3


def test_a_static_scale_stays():
    assert scales(gradjax.static_loss_scale(1e-6), [True, False] * 3) == [pytest.approx(1e-6)] * 6


@pytest.mark.parametrize(
    "options",
    [
        {"init_scale": 0},
        {"init_scale": math.nan},
        {"init_scale": 1e-5},
        {"init_scale": 1e40},
        {"scale_factor": 1},
        {"scale_window": 0},
        {"scale_window": 2.5},
        {"tolerance": 2},
        {"threshold": -1},
        {"min_loss_scale": -1},
        {"max_loss_scale": 0},
        {"backoff_factor": 1},
    ],
)
def test_bad_settings(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        gradjax.dynamic_loss_scale(**options)


@pytest.mark.parametrize("hysteresis", [1, 2, 3])
def test_hysteresis_is_that_of_megatron(hysteresis):
    finite = np.random.default_rng(0).random(200) > 0.2
    scale, credit, clean, expected = 2.0**15, hysteresis, 0, []
    for is_finite in finite:
        clean = clean + 1 if is_finite else 0
        credit -= not is_finite
        if not is_finite and credit <= 0:
            scale /= 2
        if clean == 4:
            scale, credit, clean = 2 * scale, hysteresis, 0
        expected.append(scale)

    def step(loss_scale, is_finite):
        loss_scale = loss_scale.update(is_finite)
        return loss_scale, loss_scale.scale

    start = gradjax.dynamic_loss_scale(
        scale_window=4, hysteresis=hysteresis, min_loss_scale=0, max_loss_scale=np.inf
    )
    close(jax.lax.scan(step, start, finite)[1], expected)


def test_hysteresis_excludes_tolerance():
    with pytest.raises(ValueError, match="only one of them"):
        gradjax.dynamic_loss_scale(hysteresis=2, tolerance=0.1)


def guarded(loss_scale, **options):
    return gradjax.TrainState.create(
        apply_fn=None, params=jnp.ones(1), tx=optax.sgd(1e-3), loss_scale=loss_scale, **options
    )


def test_bad_batches_leave_the_scale_alone():
    def step(state, x):
        grad_fn = gradjax.value_and_grad(lambda w, x: jnp.float32(w.astype(x.dtype) * x).mean())
        _, grads, stats = grad_fn(state.params, jnp.full(1024, x, jnp.float16), state=state)
        state = state.apply_gradients(grads=grads, stats=stats)
        return state, gradjax.metrics(state)

    batches = np.where(np.arange(2501) % 100 == 99, np.nan, 1)
    state = guarded(gradjax.dynamic_loss_scale(2.0**14))
    _, metrics = jax.lax.scan(step, state, batches)
    last = {key: metrics[key][-1] for key in ("grad_norm", "skipped_steps", "loss_scale")}
    close(last, {"grad_norm": 1, "skipped_steps": 25, "loss_scale": 2**15})


def test_a_bad_batch_counts_toward_divergence_and_an_overflow_still_shrinks():
    before = guarded(gradjax.dynamic_loss_scale(8.0), max_consecutive_skips=2)
    state = before.apply_gradients(grads=jnp.full(1, np.nan), extra_args={"value": np.inf})
    identical((state.params, state.loss_scale), (before.params, before.loss_scale))
    assert gradjax.metrics(state)["skipped"]
    state = state.apply_gradients(grads=jnp.full(1, np.inf), extra_args={"value": 1.0})
    assert (state.loss_scale.scale, gradjax.metrics(state)["diverged"]) == (4, True)


@pytest.mark.parametrize("state", [None, guarded(gradjax.static_loss_scale(2.0**20))])
def test_scaling_by_hand(state):
    def loss_fn(w):
        return gradjax.scale_loss(jnp.float32(w["half"] * w["half"]) * 1e-9, state)

    grads = jax.grad(loss_fn, allow_int=True)({"half": jnp.float16(0.5), "count": 3})
    unscaled = gradjax.unscale(grads, state)
    assert (unscaled["half"].dtype, unscaled["count"].dtype) == (jnp.float32, jax.dtypes.float0)
    close(unscaled["half"], 0 if state is None else 1e-9, 1e-3)
