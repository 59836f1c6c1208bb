"""The layout, the extra arguments and the one measurement reach every transform inside."""

import collections
import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradjax
from gradjax.core.registry import declare
from tests.helpers import close, noise64, on_devices, once, random_tree, reads_of_a_clean_step

PARAMS = random_tree(0, {"a": {"w": (4, 3)}, "b": {"w": (3,)}})
CLIP = gradjax.clip_by_global_norm(1.0)


def jitted(tx):
    return optax.GradientTransformationExtraArgs(tx.init, jax.jit(tx.update))


BETWEEN = {
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 1),
    "plain MultiSteps": lambda tx: optax.MultiSteps(tx, 1).gradient_transformation(),
    "chain of MultiSteps": lambda tx: optax.chain(optax.MultiSteps(tx, 1)),
    "plain": lambda tx: optax.GradientTransformation(tx.init, tx.update),
    "jit": jitted,
    "accumulate": lambda tx: gradjax.accumulate(tx, 1),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_the_layout_cannot_be_lost(between):
    tx = gradjax.skip_nonfinite(BETWEEN[between](CLIP), sharded_over="data")
    close(on_devices("pmap", lambda g: once(tx, g)[0])(np.float32([[3], [4]])), [[0.6], [0.8]])


def test_an_inner_jit_is_traced_again_for_another_layout():
    inner, shards = jitted(CLIP), np.float32([[3], [4]])
    for layout, expected in [("data", [[0.6], [0.8]]), (jax.P(), [[1], [1]])]:
        tx = gradjax.skip_nonfinite(inner, sharded_over=layout)
        close(on_devices("pmap", lambda g, tx=tx: once(tx, g)[0])(shards), expected)


def test_extra_arguments_arrive_through_multi_steps():
    def update(updates, state, params=None, *, factor):
        return factor * updates, state

    inner = optax.GradientTransformationExtraArgs(optax.identity().init, update)
    close(once(gradjax.skip_nonfinite(optax.MultiSteps(inner, 1)), jnp.ones(()), factor=3)[0], 3)


def gathered_loss(shard, x):
    return jnp.mean(x @ jax.lax.all_gather(shard, "data", tiled=True))


SHARDS, ROWS = np.ones((4, 1), np.float32), np.tile(np.float32([1, 2, 3, 4]), (4, 1, 1))


def split_state(params):
    return gradjax.TrainState.create(
        apply_fn=None, params=params, tx=optax.sgd(1.0), sharded_over="data"
    )


def test_cast_parameters_keep_their_layout_and_gathered_ones_do_not():
    def grads(shard, x):
        state = split_state(shard)
        of_cast = gradjax.value_and_grad(gathered_loss, axis_name="data")
        of_whole = gradjax.value_and_grad(lambda w, x: jnp.mean(x @ w), axis_name="data")
        whole = jax.lax.all_gather(shard, "data", tiled=True)
        cast = state.params.astype(jnp.bfloat16)
        return of_cast(cast, x, state=state)[1], of_whole(whole, x, state=state)[1]

    cast, whole = on_devices("pmap", grads)(SHARDS, ROWS)
    close((cast, whole), ([[1], [2], [3], [4]], [[1, 2, 3, 4]] * 4))


def test_a_tree_that_the_states_layout_does_not_describe_is_refused():
    def grads(shard, x):
        state = split_state({"head": {"w": shard}})
        grad_fn = gradjax.value_and_grad(lambda p, x: gathered_loss(p["w"], x), axis_name="data")
        return grad_fn(state.params["head"], x, state=state)[1]

    with pytest.raises(ValueError, match=r"no leaf 'w'.*sharded_over="):
        jax.eval_shape(on_devices("pmap", grads), SHARDS, ROWS)


def test_a_layout_for_pmap_does_not_reach_gradients_outside_it():
    state = split_state(jnp.ones(2))
    norms = gradjax.example_norms(lambda w, x: jnp.sum(x * w))
    close(norms(state.params, jnp.array([[3.0, 4.0]]), state=state), ([7], [5]))


def test_accumulate_learns_the_layout_from_stats():
    def noise_scale(shard, calls):
        tx = gradjax.accumulate(gradjax.track_noise_scale(), 2)
        grad_fn = gradjax.value_and_grad(gathered_loss, axis_name="data", sharded_over="data")
        state = tx.init(shard)
        for x in calls:
            _, grads, stats = grad_fn(shard, x, state=None)
            _, state = tx.update(grads, state, stats=stats)
        return gradjax.metrics(state)["noise_scale"]

    calls = np.float32([[1, 4], [3, 5]])
    sqr_norm, variance = noise64(calls, np.array([2, 2]))
    found = on_devices("pmap", noise_scale)(SHARDS[:2], np.tile(calls[:, None], (2, 1, 1, 1)))
    close(found, variance / sqr_norm)


def test_nnx_does_not_take_the_layout_for_a_gathered_model():
    def grads(shard, x):
        tx = gradjax.skip_nonfinite(optax.adam(1.0), sharded_over="data")
        optimizer = nnx.Optimizer(nnx.Dict(w=nnx.Param(shard)), tx, wrt=nnx.Param)
        whole = nnx.Dict(w=nnx.Param(jax.lax.all_gather(shard, "data", tiled=True)))
        grad_fn = gradjax.nnx.value_and_grad(
            lambda m, x: jnp.mean(x @ m["w"][...]), axis_name="data"
        )
        return grad_fn(whole, x, state=optimizer)[1]["w"][...]

    close(on_devices("pmap", grads)(SHARDS, ROWS), [[1, 2, 3, 4]] * 4)


def test_nnx_takes_the_layout_from_the_optimizer():
    def grads(shard, x):
        model = nnx.Dict(w=nnx.Param(shard))
        tx = gradjax.skip_nonfinite(optax.sgd(1.0), sharded_over="data")
        grad_fn = gradjax.nnx.value_and_grad(
            lambda m, x: gathered_loss(m["w"][...], x), axis_name="data"
        )
        return grad_fn(model, x, state=nnx.Optimizer(model, tx, wrt=nnx.Param))[1]["w"][...]

    close(on_devices("pmap", grads)(SHARDS, ROWS), [[1], [2], [3], [4]])


@pytest.mark.parametrize(
    ("wrap", "other"),
    [
        (gradjax.skip_nonfinite, 0.0),
        (gradjax.skip_spikes, 0.0),
        (lambda tx: gradjax.skip_nonfinite(gradjax.accumulate(gradjax.track_layers(tx), 1)), 0.0),
        (lambda tx: gradjax.skip_nonfinite(optax.masked(tx, [True, False])), 1.0),
    ],
)
def test_tiny_gradients_are_clipped_as_without_a_wrapper(wrap, other):
    tx = wrap(gradjax.clip_by_global_norm(1e-26))
    updates = jax.jit(lambda g: once(tx, g, g)[0])([jnp.array([3e-25, 4e-25]), other])
    close(updates, [[6e-27, 8e-27], other])


SCHEDULED = optax.inject_hyperparams(gradjax.clip_by_global_norm)(optax.linear_schedule(2, 1, 9))


@pytest.mark.parametrize(
    "tx",
    [
        SCHEDULED,
        optax.masked(CLIP, {"a": True, "b": True}),
        optax.masked(CLIP, {"a": True, "b": False}),
        optax.partition({"x": CLIP, "y": gradjax.clip_by_zscore()}, {"a": "x", "b": "y"}),
        gradjax.clip_by_global_norm(1.0, weights={"a": 1, "b": 1}),
        gradjax.skip_spikes(optax.chain(gradjax.clip_by_quantile(), optax.adam(1.0))),
        gradjax.skip_spikes(gradjax.clip_by_leaf_history()),
        gradjax.scale_by_ema_norm(per_leaf=True),
    ],
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_gradients_are_read_once(tx, dtype):
    state = gradjax.TrainState.create(apply_fn=None, params=PARAMS, tx=tx)
    grads = jax.tree.map(lambda x: jnp.asarray(x, dtype), PARAMS)
    assert reads_of_a_clean_step(lambda s, g: s.apply_gradients(grads=g), state, grads) == 1


def test_monitor_shares_its_measurement():
    tx = gradjax.monitor(gradjax.skip_nonfinite(gradjax.clip_by_leaf_history()))
    assert reads_of_a_clean_step(tx.update, PARAMS, tx.init(PARAMS)) == 1


def test_a_clip_under_masked_takes_the_norm_of_its_own_leaves():
    tx = gradjax.skip_nonfinite(optax.masked(CLIP, {"a": True, "b": False, "c": True}))
    grads = {"a": jnp.float32(3), "b": jnp.float32(100), "c": jnp.array([4.0, 0.0])}
    close(jax.jit(lambda g: once(tx, g)[0])(grads), {"a": 0.6, "b": 100, "c": [0.8, 0]})


def test_a_state_registers_for_metrics_without_annotations():
    Own = collections.namedtuple("Own", "figure")
    declare(Own, "a figure", metrics=Own._asdict)
    assert gradjax.metrics((optax.EmptyState(), Own(2.0))) == {"figure": 2}


def test_a_subclass_may_have_its_own_describe():
    class State(gradjax.TrainState):
        def describe(self):
            return "a run"

    assert "grad_norm" in gradjax.metrics(State.create(apply_fn=None, params=PARAMS, tx=CLIP))


def test_a_deep_copy_of_a_state_has_the_same_structure():
    state = gradjax.TrainState.create(apply_fn=None, params=PARAMS, tx=gradjax.skip_spikes(CLIP))
    assert jax.tree.structure(copy.deepcopy(state)) == jax.tree.structure(state)
