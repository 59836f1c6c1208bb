import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradjax
from tests.helpers import MAPS, close, identical, on_devices


def drive(tx, norms, losses=None):
    def step(state, item):
        update, state = tx.update(item[0], state, value=item[1])
        return state, {"update": update, **gradjax.metrics(state)}

    return jax.lax.scan(step, tx.init(0.0), (jnp.float32(norms), losses))


def spikes64(values, window, threshold):
    past = [np.float64(values[max(0, step - window) : step]) for step in range(len(values))]
    bars = [p.mean() + threshold * p.std(ddof=1) if len(p) >= window // 2 else np.inf for p in past]
    return values > bars, bars


def test_skips_spikes_of_the_norm_and_of_the_loss():
    norms, losses = np.random.default_rng(0).lognormal(sigma=0.2, size=(2, 120)).astype(np.float32)
    norms[[3, 40, 90]], losses[65] = 50, 30
    (by_norm, bars), (by_loss, _) = spikes64(norms, 16, 4), spikes64(losses, 16, 4)
    state, seen = drive(
        gradjax.skip_spikes(optax.adam(1.0), window=16, threshold=4, robust=False), norms, losses
    )
    assert {40, 65, 90} <= set(np.flatnonzero(by_norm | by_loss))
    identical(seen["dropped"], by_norm | by_loss)
    identical(seen["update"] == 0, by_norm | by_loss)
    close(seen["skip_threshold"], bars)
    assert optax.tree.get(state, "count") == 120 - seen["spikes"][-1] == (~seen["dropped"]).sum()


def test_neither_a_constant_norm_nor_a_lasting_shift_stalls_training():
    _, seen = drive(gradjax.skip_spikes(optax.sgd(1.0), window=100), [0.1] * 150 + [7.0] * 50)
    assert list(np.flatnonzero(seen["dropped"])) == list(range(150, 150 + 100 // 5))


def test_a_nan_loss_is_skipped_and_enters_no_window():
    state, seen = drive(gradjax.skip_spikes(optax.sgd(1.0)), [1, 2], jnp.array([1, jnp.nan]))
    close(seen["update"], [-1, 0])
    assert state.norm_window.window_length == state.loss_window.window_length == 1


@pytest.mark.parametrize("mode", MAPS[:3])
def test_a_loss_spike_on_one_device_stops_all(mode):
    tx, losses = gradjax.skip_spikes(optax.sgd(1.0), window=4), np.ones((4, 3), np.float32)
    losses[2, 2] = 99

    def run(losses):
        state = tx.init(0.0)
        for loss in losses:
            update, state = tx.update(jnp.ones(()), state, value=loss)
        return update

    assert not on_devices(mode, run)(losses).any()


def test_the_train_state_still_counts_a_skipped_spike():
    state = gradjax.TrainState.create(
        apply_fn=None, params=jnp.zeros(()), tx=gradjax.skip_spikes(optax.sgd(1.0), window=4)
    )
    for grad in [1.0, 2.0, 99.0]:
        state = state.apply_gradients(grads=jnp.array(grad))
    metrics = gradjax.metrics(state)
    assert (state.step, state.params, metrics["skipped"], metrics["dropped"]) == (
        3,
        -3,
        False,
        True,
    )


def test_reported_thresholds():
    close(
        drive(gradjax.clip_by_quantile(0.5, 3), [1, 3, 8, 20, 5])[1]["clip_threshold"],
        [np.inf, 1, 2, 3, 8],
    )
    close(
        drive(gradjax.clip_by_zscore(warmup_steps=2, max_norm=9), [1, 3, 2])[1]["clip_threshold"],
        [9, 9, 4.5],
    )


def test_a_norm_too_large_to_square_stays_out_of_the_variance():
    state, seen = drive(gradjax.clip_by_zscore(warmup_steps=2, max_norm=1.0), [1, 1e30, 3])
    close(seen["update"], 1)
    close(tuple(state.norm_history), (2, 1, 2))
