"""What a call moves: one table for `TrainState` and for NNX, under several stages."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradjax
from gradjax.core.states import find
from tests.helpers import close, identical, on_devices


def spikes(tx):
    return gradjax.skip_spikes(tx, window=4, threshold=50.0)


SGD = optax.sgd(1.0, momentum=0.5)
# name: (the optimizer, the calls in a batch)
PLACES = {
    "direct": (spikes(SGD), 1),
    "rounding": (spikes(gradjax.stochastic_rounding(SGD)), 1),
    "accumulate": (gradjax.accumulate(gradjax.track_layers(spikes(SGD)), 2), 2),
}


class State(gradjax.TrainState):
    seen: Any


class Model(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.zeros(()))
        self.seen = nnx.BatchStat(jnp.zeros(()))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        self.seen[...] += 1
        return self.weight[...] * x + 0 * self.dropout(jnp.ones(()))


def with_train_state(tx, **options):
    """A state, and a function from it and a gradient to the next state and what it shows."""

    @jax.jit
    def call(state, x):
        grad_fn = gradjax.value_and_grad(lambda w, x, carry: (w * x, carry + 1))
        _, grads, stats = grad_fn(state.params, x, state=state, carry=state.seen)
        state = state.apply_gradients(grads=grads, stats=stats, seen=stats.carry)
        return state, shown(state, state.params, state.seen, state.step)

    params = jnp.zeros(())
    return State.create(apply_fn=None, params=params, tx=tx, seen=params, **options), call


def with_nnx(tx, around=lambda guard: guard, **options):
    @nnx.jit
    def call(pair, x):
        model, optimizer = pair
        _, grads, stats = gradjax.nnx.value_and_grad(Model.__call__)(model, x, state=optimizer)
        gradjax.nnx.apply_gradients(model, optimizer, grads, stats=stats)
        return pair, shown(optimizer, model.weight[...], model.seen[...], optimizer.step[...])

    model = Model()
    tx = around(gradjax.skip_nonfinite(tx, **options))
    return (model, nnx.Optimizer(model, tx, wrt=nnx.Param)), call


def with_monitor(tx, **options):
    return with_nnx(tx, gradjax.monitor, **options)


def shown(state, params, seen, step):
    momentum = find(state, optax.TraceState)[0]
    moved = {"params": params, "momentum": jax.tree.leaves(momentum)[0], "seen": seen, "step": step}
    return moved, gradjax.metrics(state)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("start", [with_train_state, with_nnx, with_monitor])
def test_the_table(start, place):
    tx, calls = PLACES[place]
    state, call = start(tx, loss_scale=gradjax.dynamic_loss_scale(1024.0))
    for x in np.repeat([1.0, 1.1, 0.9], calls):
        state, (before, _) = call(state, x)

    def moves(x, expected, flags):
        nonlocal state, before
        state, (after, metrics) = call(state, x)
        assert {name for name in after if after[name] != before[name]} == expected
        assert {name for name in ("dropped", "skipped") if metrics[name]} == flags
        if place == "accumulate":
            assert metrics["updated"] == ("params" in expected)
        before = after
        return metrics["loss_scale"]

    def fill_the_batch():
        for _ in range(calls - 1):
            moves(1.0, {"seen", "step"}, set())

    fill_the_batch()
    assert moves(1e4, {"step"}, {"dropped"}) == 1024
    fill_the_batch()
    assert moves(np.nan, {"step"}, {"dropped", "skipped"}) == 1024
    assert moves(1.0, {"params", "momentum", "seen", "step"}, set()) == 1024
    # This loss is finite, and the gradient is too large to square.
    assert moves(1e25, {"step"}, {"dropped", "skipped"}) == 512


def marks(tx, grads, limit):
    def call(state, grad):
        state = state.apply_gradients(grads=grad)
        return state, gradjax.metrics(state)["diverged"]

    state = gradjax.TrainState.create(
        apply_fn=None, params=jnp.zeros(()), tx=tx, max_consecutive_skips=limit
    )
    return list(jax.lax.scan(call, state, jnp.array(grads))[1])


def test_drops_of_either_kind_make_one_streak():
    tx = gradjax.skip_spikes(SGD, window=40)
    healthy = [1.0, 1.1] * 10
    assert not any(marks(tx, [*healthy, 99, np.nan, 1, 99, np.nan, 1], 3))
    assert marks(tx, [*healthy, 99, np.nan, 99], 3)[-2:] == [False, True]


def test_a_kept_call_ends_a_streak_of_overflows_but_not_one_of_spikes():
    tx = gradjax.accumulate(gradjax.skip_spikes(SGD, window=40), 4)
    healthy = np.repeat([1.0, 1.1] * 10, 4)
    assert not any(marks(tx, [*healthy, *[np.nan, 1.0] * 8], 2))
    assert marks(tx, [*healthy, *[99.0] * 8], 2)[-2:] == [False, True]


@pytest.mark.parametrize("tx", [gradjax.skip_spikes(SGD), gradjax.accumulate(SGD, 2)])
def test_an_infinite_loss_with_finite_gradients_marks_the_run(tx):
    def call(state, _):
        grad_fn = gradjax.value_and_grad(lambda w, mask: -jax.nn.log_softmax(w + mask)[0])
        loss, grads, stats = grad_fn(state.params, jnp.array([-jnp.inf, 0]), state=state)
        return state.apply_gradients(grads=grads, stats=stats, extra_args={"value": loss}), None

    state = gradjax.TrainState.create(apply_fn=None, params=jnp.ones(2), tx=tx)
    state, _ = jax.lax.scan(call, state, length=1000)
    with pytest.raises(FloatingPointError, match=r"(?s)1000 steps in a row.*loss"):
        gradjax.raise_if_diverged(state)


@pytest.mark.parametrize("mode", ["shard_map", "unchecked", "pmap"])
def test_a_spike_on_one_shard_holds_back_the_fields_of_all(mode):
    def run(grads):
        state = State.create(apply_fn=None, params=0 * grads[0], tx=spikes(SGD), seen=0.0)
        for grad in grads:
            state = state.apply_gradients(grads=grad, seen=state.seen + 1)
        return state.seen, gradjax.metrics(state)["dropped"]

    close(on_devices(mode, run)(np.float32([[1, 1.1, 1], [1, 1.1, 1e4]])), (2, True))


def test_nnx_batch_norm_survives_a_spike_and_its_random_stream_goes_on():
    model = nnx.Sequential(nnx.BatchNorm(2, rngs=nnx.Rngs(0)), nnx.Dropout(1e-9, rngs=nnx.Rngs(0)))
    tx = gradjax.skip_nonfinite(gradjax.skip_spikes(optax.sgd(0.0), window=4))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    grad_fn = gradjax.nnx.value_and_grad(lambda m, x: jnp.mean((m(x) - 2 * x) ** 2))
    x = jnp.array([[1.0, 0], [-1, 2]])
    # Outside jit, the statistics that `stats` remembers must not be the model's own variables.
    for batch in (x, x, 1e4 * x):
        before = jax.tree.map(jnp.array, nnx.state(model, nnx.BatchStat))
        loss, grads, stats = grad_fn(model, batch, state=optimizer)
        gradjax.nnx.apply_gradients(
            model, optimizer, grads, stats=stats, extra_args={"value": loss}
        )
    identical(nnx.state(model, nnx.BatchStat), before)
    assert model.layers[1].rngs.count[...] == 3

    with pytest.raises(ValueError, match="stats="):
        gradjax.nnx.apply_gradients(model, optimizer, grads)


def test_nnx_apply_gradients_takes_any_optimizer():
    ours, theirs = nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    optimizers = [nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param) for model in (ours, theirs)]
    grads = jax.tree.map(jnp.ones_like, nnx.state(ours))
    gradjax.nnx.apply_gradients(ours, optimizers[0], grads)
    optimizers[1].update(theirs, grads)
    identical(nnx.state((ours, optimizers[0])), nnx.state((theirs, optimizers[1])))


CHAIN = optax.chain(gradjax.clip_by_global_norm(1.0), optax.adamw(0.1))


@pytest.mark.parametrize(
    "tx",
    [
        gradjax.skip_spikes(CHAIN),
        gradjax.accumulate(gradjax.skip_spikes(CHAIN), 4),
        gradjax.adaptive_batch(gradjax.track_layers(CHAIN), max_every=4),
    ],
)
def test_neither_updates_nor_copies_are_stored(tx):
    params = {str(i): jnp.ones((512, 256)) for i in range(6)}
    model = nnx.Dict(jax.tree.map(nnx.Param, params))

    def in_nnx(guarded):
        graph, variables = nnx.split((model, nnx.Optimizer(model, guarded, wrt=nnx.Param)))

        def nnx_call(variables, grads):
            pair = nnx.merge(graph, variables, copy=True)
            gradjax.nnx.apply_gradients(*pair, grads)
            return nnx.state(pair)

        return nnx_call, variables, nnx.state(model)

    state = gradjax.TrainState.create(apply_fn=None, params=params, tx=tx)
    calls = [
        (lambda state, grads: state.apply_gradients(grads=grads), state, params),
        in_nnx(gradjax.skip_nonfinite(tx)),
        in_nnx(gradjax.monitor(gradjax.skip_nonfinite(tx))),
    ]
    for call, *arguments in calls:
        compiled = jax.jit(call, donate_argnums=0).lower(*arguments).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 0.1 * 6 * params["0"].nbytes
