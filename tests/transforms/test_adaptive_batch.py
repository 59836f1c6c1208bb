"""The controller, on gradients whose noise scale is known."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradjax
from gradjax.pipeline.spikes import with_batch_size
from tests.helpers import close, identical, once

CALL_SIZE = 4
# Each call reads its noise from a random place in here, which is far quicker than drawing it.
NOISE = np.random.default_rng(0).standard_normal(2**21, np.float32)


def drive(tx, noise_scales, factors=1.0, size=500):
    """Each call's examples have the mean 1 and the variance `noise_scale` in every value."""

    def call(state, item):
        start, noise_scale, factor = item
        noise = jax.lax.dynamic_slice_in_dim(NOISE, start, CALL_SIZE * size)
        x = factor * (1 + jnp.sqrt(noise_scale) * noise.reshape(CALL_SIZE, size))
        _, grads, stats = gradjax.value_and_grad(lambda w, x: jnp.mean(x @ w))(
            jnp.zeros(size), x, state=None
        )
        update, state = tx.update(grads, state, grads, stats=stats)
        return state, {"update": update.mean(), "grad": grads.mean(), **gradjax.metrics(state)}

    count = len(noise_scales)
    items = (
        np.random.default_rng(1).integers(len(NOISE) - CALL_SIZE * size, size=count),
        jnp.float32(noise_scales),
        jnp.broadcast_to(jnp.float32(factors), count),
    )
    return jax.device_get(jax.lax.scan(call, tx.init(jnp.zeros(size)), items))


@pytest.mark.parametrize(
    ("noise_scale", "fraction", "size"), [(64, 1, 500), (64, 0.5, 500), (20, 2, 10)]
)
@pytest.mark.parametrize("outliers", [1, 40])
def test_it_settles_near_the_noise_scale_and_stays_there(noise_scale, fraction, size, outliers):
    tx = gradjax.adaptive_batch(optax.sgd(1.0), max_every=64, fraction=fraction)
    factors = np.ones(4000)
    factors[2000 : 2000 + min(outliers, int(fraction * noise_scale / CALL_SIZE))] = 300
    state, seen = drive(tx, np.full(4000, noise_scale), factors, size)
    every = seen["calls_per_update"]
    assert every[0] == 2
    assert (every[1:] <= 2 * every[:-1]).all()
    ratios = seen["batch_size"][1000:] / (fraction * noise_scale)
    assert 0.5 < ratios.min() <= ratios.max() < 2
    assert 0.5 < gradjax.noise_estimate(state).noise_scale / noise_scale < 2


@pytest.mark.parametrize("robust", [False, True])
def test_a_ramp_up_and_down_drops_no_batch(robust):
    # A small fraction means noisy batches, whose norm depends most on their size.
    tx = gradjax.skip_spikes(optax.sgd(1.0), robust=robust)
    tx = gradjax.adaptive_batch(tx, max_every=16, fraction=0.1)
    scales = np.r_[np.full(400, 40), np.geomspace(40, 700, 9000), np.full(3000, 700)]
    scales = np.r_[scales, np.geomspace(700, 40, 2000), np.full(1000, 40)]
    # The variance stays the same, and the true gradient falls and rises.
    _, seen = drive(tx, scales, 1 / np.sqrt(scales), size=2000)
    every = seen["calls_per_update"]
    assert (every[0], every.max(), every[-1]) == (2, 16, 2)
    assert np.diff(every).min() == -1
    assert not seen["dropped"].any()


def test_the_update_is_multiplied_and_the_tracked_norm_with_it():
    tx = gradjax.track_layers(optax.sgd(1.0), norms_every=1)
    tx = gradjax.adaptive_batch(tx, max_every=8, power=1.0, lr_multiplier=lambda calls: 1 / calls)
    factors = np.ones(200)
    factors[5] = np.nan
    _, seen = drive(tx, np.full(200, 100), factors, size=1)
    accepted = seen["grad"][np.isfinite(factors)]
    ends = np.cumsum(np.isfinite(factors))[seen["updated"]]
    batches = np.split(np.float64(accepted), ends)[:-1]
    expected = [
        -batch.mean() * len(batch) / 2 / end for batch, end in zip(batches, ends, strict=True)
    ]
    assert len(batches[-1]) > 2
    close(seen["update"][seen["updated"]], expected, 1e-4, 1e-7)
    close(seen["update_norm/<root>"][seen["updated"]], np.abs(expected), 1e-4, 1e-7)


def test_a_dropped_batch_moves_neither_the_estimate_nor_the_size():
    tx = gradjax.adaptive_batch(gradjax.skip_spikes(optax.sgd(1.0), window=8), max_every=64)
    before, _ = drive(tx, np.full(100, 200))
    state = before
    while not gradjax.metrics(state)["dropped"]:
        _, state = jax.jit(tx.update)(jnp.full(500, 1e4), state)
    identical((state.steering, state.exact_every), (before.steering, before.exact_every))
    assert state.batch.batch_calls == 0


def test_it_holds_without_an_estimate_and_grows_after_zeros():
    tx = gradjax.adaptive_batch(optax.sgd(1.0), max_every=8)
    _, seen = drive(tx, np.full(500, 100), np.arange(500) >= 300)
    assert (seen["calls_per_update"][:300].max(), seen["calls_per_update"][-1]) == (2, 8)


def test_the_averages_keep_decay_at_each_update_and_groups_are_read_inside():
    tx = gradjax.adaptive_batch(gradjax.track_noise_scale(groups="own"), max_every=2, decay=0.5)
    state = tx.init(0.0)
    for grad in (1.0, 3.0, 2.0, 3.0):
        _, state = tx.update(grad, state)
    close(gradjax.noise_estimate(state).variance, (0.25 * 2 + 0.5 * 0.5) / 0.75)
    close(gradjax.noise_estimate(state, "own").variance, 1.25, 1e-2)


@pytest.mark.parametrize(
    ("tx", "options", "message"),
    [
        (gradjax.adascale(optax.sgd(1.0), base_batch_size=1), {}, "power=0"),
        (optax.contrib.schedule_free_sgd(), {}, "own iterates"),
        (optax.contrib.prodigy(), {"power": 0, "lr_multiplier": abs}, "own iterates"),
        (optax.lookahead(optax.sgd(1.0), 2, 0.5), {}, "own iterates"),
        (optax.sgd(1.0), {"min_every": 9}, "max_every must be a whole number, 9 or more"),
        (optax.sgd(1.0), {"min_every": 1}, "one sample"),
        (optax.sgd(1.0), {"lr_multiplier": 0.5}, "lr_multiplier must be a function"),
    ],
)
def test_bad_input(tx, options, message):
    with pytest.raises(ValueError, match=message):
        once(gradjax.adaptive_batch(tx, max_every=8, **options), jnp.ones(2))


def average_of_the_weights():
    def update(updates, average, params):
        return updates, optax.incremental_update(optax.apply_updates(params, updates), average, 0.1)

    return optax.chain(optax.sgd(1.0), optax.GradientTransformation(jnp.array, update))


def trace_an_update(tx, **options):
    tx = gradjax.adaptive_batch(tx, max_every=8, **options)
    w = jnp.ones((2, 2))
    jax.eval_shape(tx.update, w, tx.init(w), w)


@pytest.mark.parametrize(
    "tx",
    [
        optax.contrib.cocob(),
        optax.contrib.mechanize(optax.sgd(1.0)),
        average_of_the_weights(),
        optax.apply_if_finite(optax.contrib.cocob(), 5),
        gradjax.master_weights(optax.contrib.cocob()),
        gradjax.skip_spikes(optax.contrib.cocob()),
    ],
)
def test_an_optimizer_that_tracks_its_iterates_is_refused_if_updates_are_multiplied(tx):
    with pytest.raises(ValueError, match=r"own iterates.*power=0"):
        trace_an_update(tx)
    trace_an_update(tx, power=0)


def test_such_an_optimizer_is_refused_outside_jit_too():
    tx = gradjax.adaptive_batch(optax.contrib.cocob(), max_every=4)
    with pytest.raises(ValueError, match="own iterates"):
        once(tx, jnp.ones(2), jnp.ones(2))


def test_a_pull_toward_the_first_weights_tracks_no_iterate():
    def pull(updates, first, params):
        return jax.tree.map(lambda g, w, w0: g + 0.1 * (w - w0), updates, params, first), first

    trace_an_update(optax.chain(optax.GradientTransformation(lambda w: w, pull), optax.sgd(0.1)))


@pytest.mark.parametrize(
    "name", ["adamw", "lamb", "lars", "lion", "adafactor", "fromage", "novograd"]
)
def test_weight_decay_and_trust_ratios_are_not_taken_for_iterates(name):
    tx = optax.chain(gradjax.adaptive_grad_clip(0.1), getattr(optax, name)(0.1))
    with warnings.catch_warnings(action="error"):
        trace_an_update(tx)


def test_a_schedule_of_rates_in_place_of_a_multiplier_is_refused():
    rates = optax.warmup_cosine_decay_schedule(0, 3e-4, 100, 10_000)
    tx = gradjax.adaptive_batch(optax.adam(3e-4), max_every=8, lr_multiplier=rates)
    with pytest.raises(ValueError, match="peak of 1"):
        jax.jit(tx.init)(0.0)


@pytest.mark.parametrize("adam", [optax.adam, optax.inject_hyperparams(optax.adam)])
def test_a_schedule_that_would_count_updates_is_refused(adam, recwarn):
    scheduled = adam(optax.cosine_decay_schedule(1e-3, 100))
    gradjax.adaptive_batch(adam(1e-3), max_every=8).init(0.0)
    gradjax.adaptive_batch(scheduled, max_every=2).init(0.0)
    assert not recwarn
    with pytest.raises(ValueError, match="as lr_multiplier"):
        gradjax.adaptive_batch(scheduled, max_every=8).init(0.0)


@pytest.mark.parametrize(("size", "next_size", "rise"), [(8, 2, 2), (2, 8, 1)])
def test_the_bar_for_spikes_rises_with_the_root_of_a_shrinking_batch(size, next_size, rise):
    tx = gradjax.skip_spikes(optax.sgd(1.0), window=4, threshold=1.0)
    state = tx.init(0.0)
    for norm in (1.0, 3.0):
        _, state = tx.update(norm, state)
    _, state = tx.update(1.0, with_batch_size(state, size, next_size))
    close(gradjax.metrics(state)["skip_threshold"], rise * (2 + np.sqrt(2)))


@pytest.mark.parametrize("outliers", [[0], [1], [0, 2], [1, 3, 5]])
def test_outliers_among_the_first_batches_are_forgotten(outliers):
    factors = np.ones(60)
    factors[outliers] = 1000
    tx = gradjax.adaptive_batch(optax.sgd(1.0), max_every=64)
    state, seen = drive(tx, np.full(60, 4), factors)
    close(gradjax.noise_estimate(state).noise_scale, 4, 0.1)
    assert seen["calls_per_update"][-1] <= 3
