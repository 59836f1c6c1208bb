"""The incidents of a supervised run, and their replay."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import gradjax
from tests.helpers import close, identical, mesh_of
from tests.supervision.runs import (
    batch,
    chain,
    kinds,
    loss_fn,
    new_state,
    plain_step,
    supervised,
    train,
    train_step,
    weight_after,
)


@pytest.mark.parametrize("donated", [(), (0,), (0, 1)])
def test_an_incident_holds_the_arguments_of_its_call(donated):
    def with_batch(state, target):
        return *plain_step(state, target), target + 1

    step = gradjax.supervise(jax.jit(with_batch, donate_argnums=donated), every=4)
    state = new_state()
    given = {}
    for number, target in enumerate([np.nan, 1, 2, np.inf, 3, 4, 5, 6, 7], 1):
        given[number] = jax.tree.map(np.array, (state, batch(target)))
        state, *_ = step(state, jnp.asarray(batch(target)))
    assert kinds(step) == [(1, "overflow"), (4, "overflow")]
    for incident in step.incidents:
        identical(incident.arguments, given[incident.step])
        assert not any(isinstance(x, jax.Array) for x in jax.tree.leaves(incident.arguments))
        assert gradjax.check_numerics(with_batch)(*incident.arguments).origin.path == "target"


def test_a_loader_may_reuse_its_buffer():
    step = supervised()
    state = new_state()
    buffer = batch(0)
    for target in [1, np.nan, 2]:
        buffer[:] = target
        state = jax.block_until_ready(step(state, buffer)[0])
    assert np.isnan(step.incidents[0].arguments[1]).all()


@pytest.mark.parametrize("keep", [0, 1, 2])
def test_only_the_latest_incidents_hold_the_state(keep):
    seen = []
    step = supervised(keep=keep, on_incident=seen.append)
    train(step, new_state(), [1, np.nan] * 3)
    has_state = [incident.arguments[0] is not None for incident in step.incidents]
    assert has_state == [False] * (3 - keep) + [True] * keep
    assert [(own.step, own.arguments[0] is None) for own in seen] == [
        (number, not keep) for number in (2, 4, 6)
    ]


def test_frozen_weights_are_copied_once_for_all_incidents():
    step = gradjax.supervise(lambda state, target, frozen: train_step(state, target))
    frozen = jnp.ones(8)
    state = new_state()
    for target in [1, np.nan, 1, np.nan]:
        state, _ = step(state, batch(target), frozen)
    assert step.incidents[0].arguments[2] is step.incidents[1].arguments[2]


@pytest.mark.parametrize("every", [1, 2])
def test_a_spike_is_dropped_again_in_a_replay(every):
    step = supervised()
    tx = gradjax.accumulate(gradjax.skip_spikes(chain(), max_norm=1000.0), every)
    train(step, new_state(tx), [1, 1, 1, 500, 1, 1])
    assert kinds(step) == [(4, "spike")]
    assert "gradient norm was above" in step.incidents[0].text
    replayed, _ = train_step(*step.incidents[0].arguments)
    assert gradjax.metrics(replayed)["spikes"] == 1
    close(replayed.params["w"], weight_after([1] * (3 // every)))


def test_a_dynamic_loss_scale_finds_its_limit_without_incidents():
    @jax.jit
    def half_step(state, x):
        def loss_fn(params, x):
            return jnp.sum(jnp.sqrt(params["w"][:4].astype(jnp.float16) + x), dtype=jnp.float32)

        loss, grads, stats = gradjax.value_and_grad(loss_fn)(state.params, x, state=state)
        return state.apply_gradients(grads=grads, stats=stats), loss

    step = gradjax.supervise(half_step, every=2)
    scale = gradjax.dynamic_loss_scale(2.0**18)
    state = new_state(chain(rate=1e-3), loss_scale=scale, max_consecutive_skips=9)
    # The gradient of 2**16 overflows for the third time, just before a bad batch.
    for x in [1, 1, 1, -1, 1, 1]:
        state, _ = step(state, jnp.full(4, x, jnp.float16))
    assert gradjax.metrics(state)["skipped_steps"] == 4
    assert kinds(step) == [(4, "overflow")]
    report = gradjax.check_numerics(half_step)(*step.incidents[0].arguments)
    assert report.origin.operation == "sqrt"
    assert "the call that overflowed, 32768" in str(report)


def test_a_nan_from_dropout_is_found_hundreds_of_calls_later():
    def unit(x):
        return x / jnp.linalg.norm(x, axis=-1, keepdims=True)

    @nnx.jit(donate_argnums=(0, 1))
    def nnx_step(model, optimizer, x):
        grad_fn = gradjax.nnx.value_and_grad(lambda model, x: model(x).mean())
        loss, grads, stats = grad_fn(model, x, state=optimizer)
        gradjax.nnx.apply_gradients(model, optimizer, grads, stats=stats)
        return loss

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 4, rngs=rngs), nnx.Dropout(0.3, rngs=rngs), unit)
    model.layers.append(nnx.Linear(4, 1, rngs=rngs))
    optimizer = nnx.Optimizer(model, gradjax.skip_nonfinite(optax.adam(1e-3)), wrt=nnx.Param)
    seen = []
    step = gradjax.supervise(nnx_step, on_incident=seen.append)
    losses = [step(model, optimizer, jnp.ones((2, 2))) for _ in range(400)]
    assert [own.step for own in step.incidents] == list(1 + np.flatnonzero(np.isnan(losses)))
    assert seen[0].step < 200
    origin = gradjax.check_numerics(nnx_step)(*seen[0].arguments).origin
    assert (origin.operation, origin.line) == ("div", unit.__code__.co_firstlineno + 1)


def test_the_replay_of_an_incident_without_its_state_names_the_fix():
    step = supervised(keep=1)
    train(step, new_state(), [1, np.nan, 1, np.nan, 1])
    with pytest.raises(AttributeError, match="raise keep="):
        gradjax.check_numerics(train_step)(*step.incidents[0].arguments)


def test_an_incident_of_a_shard_map_on_an_explicit_mesh_replays():
    mesh = mesh_of(True, data=2)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    def mapped_step(state, target):
        grad_fn = gradjax.value_and_grad(loss_fn, axis_name="data")
        return state.apply_gradients(grads=grad_fn(state.params, target, state=state)[1])

    step = gradjax.supervise(mapped_step)
    target = jax.device_put(np.float32([1, 1, np.nan, 1]), NamedSharding(mesh, P("data")))
    step(jax.device_put(new_state(), NamedSharding(mesh, P())), target)
    arguments = step.incidents[0].arguments
    assert isinstance(arguments[1], np.ndarray)
    origin = gradjax.check_numerics(mapped_step)(*arguments).origin
    assert (origin.path, origin.index) == ("target", (2,))


def test_a_scale_that_grows_often_makes_no_incidents():
    @jax.jit
    def half_step(state):
        grad_fn = gradjax.value_and_grad(lambda params, _: params["w"][0].astype(jnp.float16))
        _, grads, stats = grad_fn(state.params, None, state=state)
        return state.apply_gradients(grads=grads, stats=stats)

    step = gradjax.supervise(half_step)
    state = new_state(loss_scale=gradjax.dynamic_loss_scale(scale_window=3))
    for _ in range(200):
        state = step(state)
    assert (gradjax.metrics(state)["skipped_steps"], step.incidents) == (50, [])
