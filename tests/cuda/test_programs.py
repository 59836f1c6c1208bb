"""What the programs for an H100 contain. Each check also meets a fault that it must find."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training import train_state
from jax import lax

import gradjax
from tests.cuda.programs import LAYOUTS, compiled, spec_of
from tests.transforms.catalog import TRANSFORMS

DTYPES = ["float16", "bfloat16", "float32"]
CHAIN = optax.chain(gradjax.clip_by_global_norm(1.0), optax.adamw(1e-3))
WATCHED = gradjax.track_layers(gradjax.skip_spikes(CHAIN))
PIPELINES = {
    "the guard": CHAIN,
    "fine-tuning": gradjax.accumulate(gradjax.master_weights(WATCHED), 8),
    "pre-training": gradjax.adaptive_batch(WATCHED, max_every=32),
}


def model(dtypes=DTYPES):
    """A layer in each dtype, so that one program covers them all."""
    return {
        dtype: {"kernel": jnp.ones((1024, 512), dtype), "bias": jnp.ones(512, dtype)}
        for dtype in dtypes
    }


def state_of(tx, params):
    loss_scale = gradjax.dynamic_loss_scale()
    return gradjax.TrainState.create(apply_fn=None, params=params, tx=tx, loss_scale=loss_scale)


def apply(state, grads):
    return state.apply_gradients(grads=grads)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_neither_waits_nor_moves_a_parameter(name, layout):
    def step(carry, params):
        updates, state = tx.update(*carry, params)
        return optax.tree.cast_like(updates, params), state

    params = model()
    options = {}
    if (name, layout) == ("adaptive", "shard_map"):
        options["sharded_over"] = jax.tree.map(lambda leaf: spec_of(layout, leaf), params)
    tx = TRANSFORMS[name](**options)
    program = compiled(layout, step, (params, tx.init(params)), params)
    assert not program.waits_for_the_host
    assert program.moved_parameters == []


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_neither_waits_nor_moves_a_parameter(name, layout):
    program = compiled(layout, apply, state_of(PIPELINES[name], model()), model())
    assert not program.waits_for_the_host
    assert program.moved_parameters == []


def test_padding_under_fsdp_does_not_wait():
    def loss_fn(shard, mask):
        return jnp.mean(lax.all_gather(shard, "data", tiled=True).sum() * mask, where=mask > 0)

    def step(shard, mask):
        grad_fn = gradjax.value_and_grad(
            loss_fn, axis_name="data", weight_fn=jnp.sum, microbatches=2
        )
        return grad_fn(shard, mask, state=None)[1]

    assert not compiled("shard_map", step, jnp.ones(2**15), jnp.ones(2**15)).waits_for_the_host


@pytest.mark.parametrize("layout", ["fsdp", "shard_map"])
def test_a_branch_that_holds_a_collective_is_found(layout):
    def step(total, x):
        mean = lambda: lax.pmean(x.mean(), "data") if layout == "shard_map" else x.mean()  # noqa: E731
        return lax.cond(total > 0, mean, lambda: total)

    assert compiled(layout, step, 1.0, jnp.ones(2**20)).waits_for_the_host


def test_a_gather_and_a_copy_are_found():
    weight = jnp.ones((1024, 512))
    assert compiled("fsdp", lambda x: jnp.sort(x, axis=0), weight).moved_parameters
    assert compiled("one", lambda pair: pair[::-1], (weight, weight)).moved_parameters


def guard_norm(grads):
    tx = gradjax.skip_nonfinite(optax.sgd(0.1))
    return gradjax.metrics(tx.update(grads, tx.init(grads))[1])["grad_norm"]


def unit_norms(grads):
    tx = gradjax.adaptive_grad_clip(0.01)
    weights = [jnp.ones(grad.shape) for grad in grads]
    return sum(grad[0, 0] != 0 for grad in tx.update(grads, tx.init(weights), weights)[0])


NORMS = {
    "the guard": guard_norm,
    "global": gradjax.global_norm,
    "largest": lambda grads: gradjax.global_norm(grads, ord=jnp.inf),
    "leaves": lambda grads: sum(gradjax.leaf_norms(grads)),
    "stacked": lambda grads: sum(gradjax.leaf_norms(grads, stacked=True)).sum(),
    "units": unit_norms,
    "by hand": lambda grads: optax.tree.norm(optax.tree.cast(grads, jnp.float32)),
}


@pytest.mark.parametrize("layout", ["one", "fsdp"])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_sees_what_a_cast_to_fp16_has_made_infinite(name, layout):
    def step(_, wide):
        return jnp.float32(NORMS[name](optax.tree.cast(wide, jnp.float16)))

    program = compiled(layout, step, 0.0, [jnp.ones((1024, 512))] * 2)
    assert program.keeps_the_overflow_of_fp16 == (name != "by hand")


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_the_guard_adds_at_most_one_all_reduce(layout):
    def clip_by_hand(grads, _):
        squares = jax.tree.map(lambda x: jnp.sum(x**2), grads)["float32"]
        total = squares["bias"] + lax.psum(squares["kernel"], "data")
        return optax.tree.scale(jnp.minimum(1, lax.rsqrt(total)), grads)

    def optax_step(state, grads):
        # optax knows no shards, so by itself it would decide on each device alone.
        return state.apply_gradients(grads=clip_by_hand(grads, None) if is_mapped else grads)

    is_mapped = layout == "shard_map"
    params = model(["float32"])
    tx = (
        optax.adamw(1e-3)
        if is_mapped
        else optax.apply_if_finite(
            optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3)), 100
        )
    )
    theirs = compiled(
        layout,
        optax_step,
        train_state.TrainState.create(apply_fn=None, params=params, tx=tx),
        params,
    )
    ours = compiled(layout, apply, state_of(CHAIN, params), params)
    assert theirs.all_reduces >= (layout != "data-parallel")
    assert ours.all_reduces <= theirs.all_reduces + 1


@pytest.mark.parametrize("layout", ["one", "fsdp"])
def test_an_optimizer_that_keeps_its_state_on_the_host_compiles(layout):
    def update(grads, state, params):
        updates, state = CHAIN.update(grads, jax.device_put(state, jax.memory.Space.Device), params)
        return updates, jax.device_put(state, jax.memory.Space.Host)

    params = model(["float32"])
    state = state_of(optax.GradientTransformation(CHAIN.init, update), params)
    assert "S(5)" in compiled(layout, apply, state, params).text


@pytest.mark.parametrize("layout", ["one", "fsdp", "shard_map"])
def test_activation_stats_keeps_the_activations_where_they_are(layout):
    def loss_fn(params, x):
        hidden = jnp.float16(x @ params["w"])
        return jax.nn.softmax(jnp.float32(hidden @ hidden.mT)).var()

    def step(_, params, x):
        return sum(gradjax.activation_stats(loss_fn)(params, x, state=None).values())

    program = compiled(layout, step, 0.0, {"w": jnp.ones((64, 64))}, jnp.ones((64, 128, 64)))
    assert not program.waits_for_the_host
    assert program.moved_parameters == []
