"""Every wrapper inside every other, with real `stats` and `value`, against NumPy in float64."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradjax
from tests.helpers import close, f64, finite
from tests.monitoring import Log

CALLS, NAN_CALL, SPIKE_CALL = 40, 5, 33
# Each row of a batch is its own gradient.
BATCHES = np.float32(1 + 0.1 * np.random.default_rng(0).normal(size=(CALLS, 4, 6)))
BATCHES[NAN_CALL] = np.nan
BATCHES[SPIKE_CALL] *= 1000

WRAPPERS = {
    "guard": gradjax.skip_nonfinite,
    "spikes": lambda tx: gradjax.skip_spikes(tx, window=8, threshold=50.0),
    "layers": gradjax.track_layers,
    "accumulate": lambda tx: gradjax.accumulate(tx, 2),
    "adaptive": lambda tx: gradjax.adaptive_batch(tx, min_every=2, max_every=2),
    "master": gradjax.master_weights,
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
    "chain": lambda tx: optax.chain(optax.identity(), tx),
}
PAIRS = list(itertools.permutations(WRAPPERS, 2))
OPTIMIZER = optax.chain(gradjax.clip_by_global_norm(5.0), optax.sgd(1.0, momentum=0.5))


def expected_params(names):
    """Passes the stream of finite gradients through each wrapper, and then through momentum."""
    stream = [batch.mean(0) for batch in f64(BATCHES) if np.isfinite(batch).all()]
    for name in names:
        if name == "spikes":
            stream = [grad for grad in stream if grad.mean() < 100]
        elif name in ("accumulate", "adaptive", "MultiSteps"):
            stream = [(a + b) / 2 for a, b in zip(stream[::2], stream[1::2], strict=False)]
    momentum = params = 0
    for grad in stream:
        momentum = 0.5 * momentum + grad * min(1, 5 / np.linalg.norm(grad))
        params = params - momentum
    return params


def expected_drops(outer, inner):
    # Call 33 is the 33rd finite one, so it begins a pair. A pair is judged when it is complete.
    spike = SPIKE_CALL + (outer in ("accumulate", "adaptive", "MultiSteps"))
    return [NAN_CALL, spike] if "spikes" in (outer, inner) else [NAN_CALL]


@pytest.mark.filterwarnings("ignore:The noise scale is tracked inside optax.MultiSteps")
@pytest.mark.filterwarnings("ignore:The wrappers are in a harmful order")
@pytest.mark.parametrize(("outer", "inner"), PAIRS)
def test_a_pair_of_wrappers(outer, inner):
    def call(state, batch):
        grad_fn = gradjax.value_and_grad(lambda w, x: jnp.mean(x @ w), microbatches=2)
        _, grads, stats = grad_fn(state.params, batch, state=state)
        state = state.apply_gradients(grads=grads, stats=stats, extra_args={"value": batch.mean()})
        return state, gradjax.metrics(state)["dropped"]

    state = gradjax.TrainState.create(
        apply_fn=None,
        params=jnp.zeros(6),
        tx=WRAPPERS[outer](WRAPPERS[inner](OPTIMIZER)),
        loss_scale=gradjax.dynamic_loss_scale(),
    )
    state, dropped = jax.lax.scan(call, state, BATCHES)
    close(state.params, expected_params([outer, inner]))
    assert finite(state)
    assert state.step == CALLS - 1
    assert list(np.flatnonzero(dropped)) == expected_drops(outer, inner)


@pytest.mark.filterwarnings("ignore:The wrappers are in a harmful order")
@pytest.mark.parametrize("outer", WRAPPERS)
def test_monitor_around_each_wrapper(outer):
    def call(carry, batch):
        params, state = carry
        updates, state = tx.update(batch.mean(0), state, params, value=batch.mean())
        return (params + updates, state), None

    log = Log()
    tx = WRAPPERS[outer](WRAPPERS["spikes"](OPTIMIZER))
    tx = gradjax.monitor(gradjax.skip_nonfinite(tx), log)
    (params, _), _ = jax.lax.scan(call, (jnp.zeros(6), tx.init(jnp.zeros(6))), BATCHES)
    close(params, expected_params([outer, "spikes"]))
    assert [step - 1 for step in log.steps()] == expected_drops(outer, "spikes")
