"""States at their edges: full counters, no leaves, odd names and arguments that only look right."""

from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import gradjax
from tests.helpers import close, identical, once
from tests.transforms.catalog import TRANSFORMS

SGD = optax.sgd(1.0)
LARGEST = 2**31 - 1


def state_of(params, tx, **options):
    return gradjax.TrainState.create(apply_fn=None, params=params, tx=tx, **options)


def run(state, grads, values=None):
    def call(state, pair):
        grad, value = pair
        state = state.apply_gradients(grads=grad, extra_args={"value": value})
        return state, gradjax.metrics(state)

    return jax.lax.scan(call, state, (jnp.array(grads), jnp.array(values or [1.0] * len(grads))))


def test_counters_stop_at_their_limit_and_decisions_stay_right():
    tx = gradjax.track_layers(gradjax.skip_spikes(SGD, window=4))
    tx = gradjax.adaptive_batch(tx, max_every=2, lr_multiplier=lambda calls: 0.5)
    counters = {"step", "attempted_steps", "skipped_steps", "spike_skipped_steps", "dropped_calls"}
    counters |= {"batch_updates", "accepted_calls", "layer_batches", "overflows_since_shrink"}

    def name(path):
        return getattr(path[-1], "name", None)

    state = state_of(jnp.zeros(()), tx, loss_scale=gradjax.dynamic_loss_scale(hysteresis=2))
    state = jax.tree.map_with_path(lambda p, x: x + LARGEST if name(p) in counters else x, state)
    grads = [1.0, 1, np.nan, 2, 2, 1, 99, 99, 1, 1]
    state, seen = run(state, grads, [1.0] * 5 + [np.inf] + [1.0] * 4)
    assert list(np.flatnonzero(seen["dropped"])) == [2, 5, 7]
    assert list(np.flatnonzero(seen["skipped"])) == [2]
    close((state.params, seen["update_norm/<root>"][np.array([1, 4, 9])]), (-2, [0.5, 1, 0.5]))
    full = {name(path) for path, x in jax.tree.leaves_with_path(state) if np.all(x == LARGEST)}
    assert full >= counters
    assert "the gradient norm was 99" in gradjax.explain(state)


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_a_partition_label_without_leaves_can_be_saved(tmp_path):
    params = {"a": jnp.ones(2)}
    tx = optax.partition({"x": SGD, **{n: build() for n, build in TRANSFORMS.items()}}, {"a": "x"})
    updates, state = jax.jit(lambda params: once(tx, params, params))(params)
    close(updates, {"a": -1})
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        identical(checkpointer.restore(tmp_path / "state", tx.init(params)), state)


@pytest.mark.parametrize("optimizer", [SGD, optax.adamw(1.0, weight_decay=0.0)])
def test_bf16_parameters_step_under_strict_promotion(optimizer):
    with jax.numpy_dtype_promotion("strict"):
        state = state_of(jnp.array(4, jnp.bfloat16), gradjax.accumulate(optimizer, 2))
        state, _ = run(state, jnp.ones(2, jnp.bfloat16))
    identical(state.params, jnp.array(3, jnp.bfloat16))


class Attention(NamedTuple):
    query: Any
    key: Any
    value: Any


class AttentionModule(eqx.Module):
    query: Any
    key: Any
    value: Any


@pytest.mark.parametrize("cls", [Attention, AttentionModule])
def test_an_attribute_named_value_keeps_its_name(cls):
    grads = {"block": {"attention": cls(3.0, 4.0, 12.0)}}
    state = state_of(grads, gradjax.track_layers(SGD)).apply_gradients(grads=grads)
    assert {k: x for k, x in gradjax.metrics(state).items() if "grad_norm/" in k} == {
        "grad_norm/block/attention": 13
    }
    weights = {"block": {"attention": {"query": 1, "key": 1, "value": 0}}}
    close(gradjax.global_norm(grads, weights=weights), 5)
    state = state.apply_gradients(grads={"block": {"attention": cls(3.0, 4.0, np.nan)}})
    assert "leaves:\n  block/attention/value\n" in gradjax.explain(state)
    check = gradjax.check_numerics(lambda heads: 2 * heads.value)
    assert check(cls(*jnp.array([3, 4, np.nan]))).origin.path == "heads/value"


def test_the_names_in_a_state_keep_their_saved_form():
    state = state_of({"a": Attention(1.0, 1.0, 1.0)}, gradjax.clip_by_leaf_history())
    for text in (state.guard.leaf_names, state.opt_state.history_names):
        assert np.asarray(text).tobytes() == b"a/query\na/key\na"


def test_a_saved_group_that_value_had_to_itself_starts_again():
    params = {"block": {"attention": Attention(3.0, 4.0, 12.0)}}
    groups = {"block": {"attention": Attention("block/attention", "block/attention", "block")}}
    saved = state_of(params, gradjax.track_layers(optax.adam(0.1), groups=groups))
    saved = saved.apply_gradients(grads=params)
    state, _ = gradjax.adopt(state_of(params, gradjax.track_layers(optax.adam(0.1))), saved)
    identical(state.opt_state.inner_state, saved.opt_state.inner_state)
    close(gradjax.metrics(state.apply_gradients(grads=params))["grad_norm/block/attention"], 13)


def test_the_boxes_of_flax_add_no_name():
    grads = {"dense": {"kernel": nn.Partitioned(3.0, ()), "bias": nnx.Param(4.0)}}
    close(gradjax.metrics(once(gradjax.track_layers(SGD), grads)[1])["grad_norm/dense"], 5)


@pytest.mark.parametrize("window", [lambda count: 4 + count, optax.linear_schedule(4, 8, 4)])
def test_a_window_cannot_follow_a_schedule(window):
    for tx in (
        optax.inject_hyperparams(gradjax.clip_by_quantile)(window=window),
        optax.inject_hyperparams(gradjax.skip_spikes)(SGD, window=window),
    ):
        with pytest.raises(ValueError, match="window shapes the state"):
            tx.init(0.0)
    assert gradjax.clip_by_quantile(window=jnp.int32(4)).init(0.0).norm_history.size == 4


@pytest.mark.parametrize(
    ("build", "argument"),
    [
        (gradjax.clip_by_global_norm, "max_norm"),
        (gradjax.clip_by_value, "max_value"),
        (gradjax.adaptive_grad_clip, "clipping"),
        (gradjax.clip_by_zscore, "max_norm"),
        (gradjax.scale_by_ema_norm, "target_scale"),
    ],
)
def test_a_schedule_may_pass_through_zero_outside_jit_too(build, argument):
    tx = optax.inject_hyperparams(build)(**{argument: optax.linear_schedule(0.0, 1.0, 4)})
    close(once(tx, jnp.ones(2), jnp.ones(2))[0], 0)
    with pytest.raises(ValueError, match=f"{argument} must be above 0"):
        build(**{argument: 0.0})


def nan_schedule(count):
    return jnp.nan


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gradjax.skip_spikes(SGD, robust="False"), "robust must be True or False"),
        (lambda: gradjax.scale_by_ema_norm(debias="no"), "debias must be"),
        (lambda: gradjax.track_noise_scale(consecutive="False"), "consecutive must be"),
        (lambda: gradjax.dynamic_loss_scale(keep_on_bad_loss="0"), "keep_on_bad_loss must be"),
        (lambda: gradjax.value_and_grad(print, has_aux="False"), "has_aux must be"),
        (lambda: gradjax.adaptive_grad_clip(1.0, exclude={"head": "False"}), "exclude must be"),
        (lambda: gradjax.track_layers(SGD, stacked="blocks"), "stacked must be"),
        (lambda: gradjax.track_layers(SGD, stack_axis="1"), "stack_axis must be"),
        (lambda: gradjax.accumulate(SGD, nan_schedule).init(0.0), r"every\(0\) must be"),
        (
            lambda: gradjax.adaptive_batch(SGD, max_every=2, lr_multiplier=nan_schedule).init(0.0),
            r"lr_multiplier\(1\) must be",
        ),
        (lambda: gradjax.adopt(state_of(0.0, SGD), None), "given None"),
    ],
)
def test_an_argument_that_only_looks_right_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "function",
    [
        gradjax.value_and_grad(print),
        gradjax.example_norms(print),
        gradjax.nnx.value_and_grad(print),
        gradjax.nnx.example_norms(print),
        gradjax.term_norms(print),
        gradjax.nnx.term_norms(print),
        gradjax.gradient_table,
    ],
)
def test_a_call_without_state_is_told_what_to_pass(function):
    with pytest.raises(TypeError, match=r"state= is missing.*state=None"):
        function(1.0, 1.0)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_tricks_for_cpus_stay_on_cpus(platform):
    tx = optax.chain(
        gradjax.adaptive_grad_clip(0.1), gradjax.clip_by_global_norm(1.0), optax.adam(1.0)
    )
    tx = gradjax.adaptive_batch(gradjax.track_layers(gradjax.master_weights(tx)), max_every=4)
    params = [jnp.ones((512, 256), jnp.bfloat16)] * 2
    traced = jax.jit(gradjax.TrainState.apply_gradients).trace(state_of(params, tx), grads=params)
    for target, has_tricks in [(platform, False), ("cpu", True)]:
        text = traced.lower(lowering_platforms=(target,)).as_text()
        assert ("8192x16xf32" in text) == has_tricks
        assert (text.count("optimization_barrier") > 1) == has_tricks


def test_an_optimizer_may_keep_its_state_in_the_memory_of_the_host():
    def update(grads, state, params):
        updates, state = sgd.update(grads, jax.device_put(state, jax.memory.Space.Device))
        return updates, jax.device_put(state, jax.memory.Space.Host)

    sgd = optax.sgd(1.0, momentum=0.5)
    state = state_of(jnp.zeros(()), optax.GradientTransformation(sgd.init, update))
    for grad in [1.0, jnp.nan, 1.0]:
        state = jax.jit(gradjax.TrainState.apply_gradients)(state, grads=grad)
    assert state.params == -2.5
