"""flowjax's `fit_to_data`, which shuffles the data and never returns the optimizer's state."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flowjax.distributions import Normal
from flowjax.train import fit_to_data

import gradjax
from tests.helpers import close, f64
from tests.monitoring import Log, stopped
from tests.trainers import scenario

CLEAN = np.float32(np.random.default_rng(0).normal([1, -1], [0.5, 2], (2000, 2)))
# A tenth of the rows is held out, and the rest make 18 batches.
BATCHES, EPOCHS = 18, 10


def fit(tx, flow, data):
    names = {"fit_to_data": functools.partial(fit_to_data, max_epochs=EPOCHS, max_patience=EPOCHS)}
    key = jax.random.key(0)
    return scenario.from_the_page("fit_to_data", key=key, flow=flow, data=data, tx=tx, **names)


def start():
    return Normal(jnp.zeros(2), jnp.ones(2))


def test_a_nan_a_spike_and_a_saved_flow(tmp_path):
    log = Log()
    spikes = gradjax.skip_spikes(optax.sgd(0.05), window=8, threshold=50.0)
    tx = gradjax.monitor(gradjax.skip_nonfinite(spikes), log, every=BATCHES * EPOCHS)
    data = CLEAN.copy()
    # With this key, neither row is held out, and the outlier comes after the first few batches.
    data[[1, 2]] = [[np.nan], [1000]]
    flow = fit(tx, start(), data)["flow"]
    last = log[-1][1]
    assert last["skipped_steps"] == EPOCHS
    # A batch that holds both rows counts as an overflow.
    assert EPOCHS / 2 < last["spikes"] <= EPOCHS
    # One step on either row would ruin the fit. The tolerance is the error of one batch's mean.
    close([flow.loc, flow.scale], [f64(CLEAN).mean(0), f64(CLEAN).std(0)], rtol=0.2)

    eqx.tree_serialise_leaves(tmp_path / "flow", flow)
    log.clear()
    flow = fit(tx, eqx.tree_deserialise_leaves(tmp_path / "flow", start()), CLEAN)["flow"]
    assert log.steps() == [BATCHES * EPOCHS]
    assert log[0][1]["skipped_steps"] == 0


def test_a_divergence_ends_the_fit():
    with stopped("3 steps in a row were dropped.*\nThe last overflow was at step 3"):
        fit(scenario.monitored(Log()), start(), np.nan * CLEAN)
