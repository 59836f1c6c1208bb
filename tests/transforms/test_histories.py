"""No input freezes a history, no threshold reverses a gradient, and settings are the program's."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import gradjax
from tests.helpers import agc64, close, finite, once, random_tree

HEALTHY = np.float32(0.5 + 0.02 * np.random.default_rng(0).uniform(-1, 1, 400))
WITH_A_HISTORY = {
    "zscore": gradjax.clip_by_zscore(),
    "quantile": gradjax.clip_by_quantile(),
    "spikes": gradjax.skip_spikes(optax.identity()),
    "robust spikes": gradjax.skip_spikes(optax.identity()),
    "leaf_history": gradjax.clip_by_leaf_history(),
}


def updates_of(tx, grads):
    def step(state, grad):
        update, state = tx.update(grad, state, value=grad)
        return state, update

    return np.asarray(jax.lax.scan(step, tx.init(0.0), jnp.float32(grads))[1])


@pytest.mark.parametrize("name", WITH_A_HISTORY)
@pytest.mark.parametrize("healthy_first", [0, 100])
def test_healthy_gradients_pass_after_a_long_run_of_zeros(name, healthy_first):
    grads = np.r_[HEALTHY[:healthy_first], np.zeros(1500), HEALTHY]
    close(updates_of(WITH_A_HISTORY[name], grads)[-400:], HEALTHY, 0.08)


@pytest.mark.parametrize("name", WITH_A_HISTORY)
def test_rare_gradients_among_zeros_pass(name):
    grads = np.zeros((100, 60))
    grads[:, -1] = HEALTHY[:100]
    close(updates_of(WITH_A_HISTORY[name], grads.ravel()), grads.ravel(), 0.08)


def test_the_moving_norm_recovers_from_zeros():
    close(updates_of(gradjax.scale_by_ema_norm(), np.r_[np.zeros(1500), HEALTHY])[-300:], 1, 0.05)


@pytest.mark.parametrize("before", [np.full(50, 1e-3), 1e-20 * HEALTHY[:50], 0.01 * HEALTHY[:50]])
def test_zscore_follows_a_lasting_rise(before):
    updates = updates_of(gradjax.clip_by_zscore(), np.r_[before, HEALTHY])
    assert updates[50:150].max() < 0.1
    close(updates[150:], HEALTHY[100:], 0.01)


def test_a_spike_does_not_raise_the_robust_bar():
    grads = np.r_[[1.0, 1.1] * 100, 1e4, [1.0, 1.1] * 50, 1e3, 1.5]
    assert list(updates_of(gradjax.skip_spikes(optax.identity(), robust=False), grads)[-2:]) == [
        1e3,
        1.5,
    ]
    updates = updates_of(gradjax.skip_spikes(optax.identity()), grads)
    assert list(np.flatnonzero(updates == 0)) == [200, 301, 302]


@pytest.mark.parametrize("window", [8, 32, 128])
@pytest.mark.parametrize("rise", [2, 1000])
def test_the_robust_rule_follows_a_shift_within_a_quarter_of_the_window(window, rise):
    tx = gradjax.skip_spikes(optax.identity(), window=window)
    dropped = np.flatnonzero(updates_of(tx, np.r_[HEALTHY[:200], rise * HEALTHY[200:]])[200:] == 0)
    assert dropped[0] == 0
    assert dropped[-1] < window // 4


@pytest.mark.parametrize(
    "build",
    [
        gradjax.clip_by_global_norm,
        gradjax.clip_by_value,
        gradjax.adaptive_grad_clip,
        lambda limit: gradjax.clip_by_moe_norm(limit, "dense", num_experts=2),
        lambda limit: gradjax.clip_by_zscore(max_norm=limit),
        lambda limit: gradjax.clip_by_leaf_history(max_norm=limit),
        lambda limit: gradjax.scale_by_ema_norm(target_scale=limit),
    ],
)
def test_a_traced_threshold_below_zero_gives_zeros(build):
    grads = [jnp.array([3.0, -4.0]), jnp.array([1j])]
    clip = jax.jit(lambda limit: once(build(limit), grads, grads)[0])
    for limit in (-1.0, -np.inf):
        close(clip(limit), [0, 0])


@pytest.mark.parametrize(
    ("build", "last"),
    [
        (lambda x: gradjax.clip_by_quantile(x, eps=0), 0.25),
        (lambda x: gradjax.clip_by_zscore(x, warmup_steps=2, eps=0), 0.375),
        (lambda x: gradjax.clip_by_leaf_history(x, warmup_steps=2), 0),
        (lambda x: gradjax.clip_by_global_norm(0.1, eps=x), 0.1),
    ],
)
def test_other_traced_settings_below_zero_count_as_zero(build, last):
    def run(setting):
        tx = build(setting)
        state = tx.init(0.0)
        for grad in (0.25, 0.5, 0.75):
            update, state = tx.update(grad, state)
        return update

    close(jax.jit(run)(-3.0), last)


@pytest.mark.parametrize("per_leaf", [False, True])
@pytest.mark.parametrize("debias", [False, True])
def test_a_finite_gradient_whose_square_overflows_the_moving_norm(per_leaf, debias):
    tx = gradjax.scale_by_ema_norm(times_size=True, debias=debias, per_leaf=per_leaf)
    _, state = once(tx, jnp.ones(100_000))
    updates, after = tx.update(jnp.full(100_000, 1e15), state)
    close(updates, 1e15 / np.sqrt((0.09e10 + 0.1e40) / (0.19 if debias else 1)), 1e-4)
    close(after.square_avg, state.square_avg)


@pytest.mark.parametrize(
    ("shapes", "over"),
    [
        ({"kernel": (1, 1, 6, 3)}, (0, 1, 2)),
        ({"kernel": (3, 3, 6, 3), "bias": (3,)}, (0, 1, 2)),
        ({"kernel": (3, 6, 4), "bias": (4,)}, (0, 1)),
        ({"kernel": (1, 6, 4)}, (0, 1)),
        ({"kernel": (6, 2, 4), "bias": (2, 4)}, (0,)),
    ],
)
def test_a_convolution_named_value_is_no_attention(shapes, over):
    grads, params = ({"value": random_tree(seed, shapes)} for seed in range(2))
    updates, _ = once(gradjax.adaptive_grad_clip(0.5), grads, params)
    close(
        updates["value"]["kernel"], agc64(grads["value"]["kernel"], params["value"]["kernel"], over)
    )


def noise_scales(ids, b2):
    def step(state, ids):
        grad_fn = gradjax.value_and_grad(lambda w, ids: jnp.mean(w[ids]), microbatches=4)
        preconditioner = gradjax.adam_preconditioner(state, b2=b2)
        _, grads, stats = grad_fn(state.params, ids, state=state, preconditioner=preconditioner)
        state = state.apply_gradients(grads=grads, stats=stats)
        return state, gradjax.metrics(state)["noise_scale"]

    tx = optax.chain(gradjax.track_noise_scale(), optax.adam(1e-3, b2=b2))
    state = gradjax.TrainState.create(apply_fn=None, params=jnp.zeros(9), tx=tx)
    return np.asarray(jax.lax.scan(step, state, ids)[1])


@pytest.mark.parametrize(("uses", "b2"), [([200], 0.999), ([0, 600], 0.9)])
def test_an_embedding_row_that_is_used_late_or_after_a_long_rest(uses, b2):
    ids = np.random.default_rng(0).integers(0, 8, (1000, 16))
    ids[uses, 0] = 8
    # Eight rows of equal frequency have the noise scale 7.
    scales = noise_scales(ids, b2)[100:]
    assert 7 / 3 < scales.min() < scales.max() < 7 * 3


def test_the_preconditioner_of_muon_in_a_partition():
    group = {"w": jnp.full((2, 2), 3.0), "b": jnp.full(2, 2.0)}
    grads = {"body": group, "head": group}
    tx = optax.partition(
        {"m": optax.contrib.muon(0.1), "a": optax.adamw(0.1)}, {"body": "m", "head": "a"}
    )
    state, _ = jax.lax.scan(
        lambda s, _: (tx.update(grads, s, grads)[1], None), tx.init(grads), length=5
    )
    expected = {"body": {"w": 1, "b": 2}, "head": {"w": 3, "b": 2}}
    close(gradjax.adam_preconditioner(state, b2=0.999), expected, 1e-4)
    with pytest.raises(ValueError, match="several Adams for the leaf 'b'"):
        gradjax.adam_preconditioner(optax.chain(optax.adam(1), optax.adam(1)).init(group), b2=0.9)


def test_limits_beyond_int32():
    tx = optax.chain(
        gradjax.clip_by_zscore(warmup_steps=10**10),
        gradjax.clip_by_leaf_history(warmup_steps=10**10),
    )
    state = gradjax.TrainState.create(
        apply_fn=None,
        params=jnp.ones(1),
        tx=gradjax.track_layers(tx, norms_every=10**10),
        loss_scale=gradjax.dynamic_loss_scale(8.0, scale_window=10**10),
        max_consecutive_skips=sys.maxsize,
    )
    state = state.apply_gradients(grads=jnp.full(1, 0.5))
    close((state.params, state.loss_scale.scale), (1.5, 8))
    assert finite(state)


@pytest.mark.parametrize("start", [0, 2**20, 2**24])
def test_progress_does_not_drift(start):
    tx = gradjax.track_noise_scale()
    grad_fn = gradjax.value_and_grad(lambda w, x: jnp.mean(w * x), microbatches=2)
    _, grads, stats = grad_fn(0.0, jnp.array([1.0, 1.5]), state=None)
    state = tx.init(0.0)._replace(noise_progress=jnp.float32(start))
    state, _ = jax.lax.scan(
        lambda s, _: (tx.update(grads, s, stats=stats)[1], None), state, length=10_000
    )
    # The variance is 0.125 and the squared norm 1.5, so two samples gain 1.625 / 1.5625.
    close(float(gradjax.noise_estimate(state).progress) - start, 10_400, 1e-3)
    close(state.noise_min_variance, 1e-6, 2**-13)


def restored(old, new):
    return serialization.from_bytes(
        new.init(jnp.ones(2)), serialization.to_bytes(old.init(jnp.ones(2)))
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (gradjax.clip_by_quantile(window=1000), gradjax.clip_by_quantile(window=8)),
        (gradjax.skip_spikes(optax.identity()), gradjax.skip_spikes(optax.identity(), window=8)),
        (gradjax.scale_by_ema_norm(per_leaf=True), gradjax.scale_by_ema_norm()),
        (gradjax.scale_by_ema_norm(), gradjax.scale_by_ema_norm(per_leaf=True)),
        (gradjax.track_noise_scale(consecutive=True), gradjax.track_noise_scale()),
        (gradjax.clip_by_leaf_history(), gradjax.clip_by_leaf_history(stacked=True)),
        (
            gradjax.track_layers(optax.identity()),
            gradjax.track_layers(optax.identity(), stacked=True),
        ),
        (
            gradjax.skip_nonfinite(optax.identity(), loss_scale=gradjax.dynamic_loss_scale()),
            gradjax.skip_nonfinite(optax.identity()),
        ),
    ],
)
def test_a_restore_under_another_shape_names_adopt_which_mends_it(old, new):
    grad_fn = gradjax.value_and_grad(lambda w, x: jnp.mean(x @ w), microbatches=2)
    _, grads, stats = grad_fn(jnp.ones(2), jnp.eye(2), state=None)
    with pytest.raises(ValueError, match=r"gradjax\.adopt"):
        new.update(grads, restored(old, new), stats=stats)
    state, _ = gradjax.adopt(new.init(grads), old.init(grads))
    close(new.update(grads, state, stats=stats), once(new, grads, stats=stats))


def test_min_variance_is_the_programs():
    new = gradjax.track_noise_scale(min_variance=1e-12)
    grad_fn = gradjax.value_and_grad(lambda w, x: jnp.mean(x @ w), microbatches=2)
    _, grads, stats = grad_fn(jnp.ones(2), jnp.array([[1e-6, 0], [1e-6, 0]]), state=None)
    _, state = new.update(grads, restored(gradjax.track_noise_scale(), new), stats=stats)
    close(gradjax.noise_estimate(state).gain(2), 2 / 1.5)
