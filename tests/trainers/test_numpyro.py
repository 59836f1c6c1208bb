"""numpyro's `SVI.run`, which is one `scan` or a loop with a progress bar."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from flax import serialization
from numpyro.infer import SVI, Trace_ELBO

import gradjax
from tests.helpers import close
from tests.monitoring import Log, stopped
from tests.trainers import scenario
from tests.trainers.scenario import DIVERGING, FEATURES, INPUTS, SAVED_STEP, STEPS, TARGETS

KEY = jax.random.PRNGKey(0)


def least_squares(targets):
    """`run` passes the same arguments at each step, so the model counts the batches itself."""
    place = numpyro.primitives.mutable("place", {"batch": -1})
    x, y = jnp.asarray(INPUTS)[place["batch"]], jnp.asarray(targets)[place["batch"]]
    place["batch"] += 1
    weights = numpyro.param("weights", jnp.zeros((FEATURES, 1)))
    numpyro.factor("fit", -jnp.mean((x @ weights - y) ** 2))


def build(tx, model=least_squares, guide=lambda targets: None):
    names = {"SVI": SVI, "Trace_ELBO": Trace_ELBO}
    return scenario.from_the_page("SVI", model=model, guide=guide, tx=tx, **names)["svi"]


def test_a_nan_a_spike_and_a_checkpoint():
    log = Log()
    first = build(scenario.monitored(log)).run(KEY, SAVED_STEP, TARGETS, progress_bar=False)
    svi = build(scenario.monitored(log))
    state = serialization.from_bytes(svi.init(KEY, TARGETS), serialization.to_bytes(first.state))
    result = svi.run(KEY, STEPS - SAVED_STEP, TARGETS, init_state=state, progress_bar=False)
    scenario.check(result.params["weights"], log)


@pytest.mark.parametrize("progress_bar", [False, True])
def test_a_divergence_ends_the_run(progress_bar):
    svi = build(scenario.monitored(Log()))
    with stopped(scenario.END):
        jax.block_until_ready(svi.run(KEY, STEPS, DIVERGING, progress_bar=progress_bar))


def test_stable_update_hides_a_divergence_from_the_guard():
    log = Log()
    svi = build(scenario.monitored(log))
    result = svi.run(KEY, STEPS, DIVERGING, stable_update=True, progress_bar=False)
    close(result.params["weights"], scenario.expected(dropped=range(3, STEPS + 1))[0])
    assert not log


@pytest.mark.parametrize("loss_key", ["value", None])
def test_the_noise_of_the_elbo_is_taken_for_spikes(loss_key):
    def model():
        """The sample changes the loss, but the gradient is always the same."""
        noise = numpyro.sample("noise", numpyro.distributions.Normal())
        numpyro.factor("fit", 1e-3 * numpyro.param("weight", 0.0) - jnp.exp(2 * noise))

    def guide():
        numpyro.sample("noise", numpyro.distributions.Normal())

    log = Log()
    spikes = gradjax.skip_spikes(scenario.PLAIN, window=32, loss_key=loss_key)
    svi = build(gradjax.monitor(gradjax.skip_nonfinite(spikes), log), model, guide)
    assert np.isfinite(svi.run(KEY, 300, progress_bar=False).losses).all()
    assert bool(log.steps("dropped")) == bool(loss_key)
