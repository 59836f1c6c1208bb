import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import gradjax
from tests.helpers import MAPS, close, identical, mesh_of, on_devices, once


def test_a_gradient_that_adam_could_not_square_is_skipped():
    tx = gradjax.skip_nonfinite(optax.adam(0.1))
    updates, state = jax.jit(lambda g: once(tx, g))(jnp.array([1e21, 1.0]))
    assert not updates.any()
    identical(state.inner_state, optax.adam(0.1).init(jnp.ones(2)))
    assert not np.isfinite(gradjax.metrics(state)["grad_norm"])


def test_bf16_gradients_with_float32_params():
    grads, params, adam = jnp.array([1, -2], jnp.bfloat16), jnp.ones(2), optax.adamw(0.1)
    step = jax.jit(lambda tx, g: once(tx, g, params)[0], static_argnums=0)
    close(step(gradjax.skip_nonfinite(adam), grads), step(adam, jnp.float32(grads)))
    identical(step(gradjax.skip_nonfinite(optax.identity()), grads), grads)
    identical(step(gradjax.skip_nonfinite(adam), grads * jnp.nan), jnp.zeros(2))


def test_adam_does_not_square_fp16_gradients_in_fp16():
    grads = jnp.array([300, 1e-4], jnp.float16)
    _, state = jax.jit(lambda g: once(gradjax.skip_nonfinite(optax.adam(0.1)), g, jnp.ones(2)))(
        grads
    )
    close(optax.tree.get(state, "nu"), 0.001 * np.float64(grads) ** 2)


def test_around_multisteps():
    tx = gradjax.skip_nonfinite(optax.MultiSteps(optax.sgd(1.0), 2))
    state, seen = tx.init(jnp.zeros(())), []
    for grad in [1.0, np.nan, 3.0, 5.0, 7.0]:
        update, state = jax.jit(tx.update)(jnp.float32(grad), state)
        seen.append(float(update))
    assert seen == [0, 0, -2, 0, -6]


def test_the_clip_measures_again_when_the_gradients_have_changed():
    tx = gradjax.skip_nonfinite(optax.chain(optax.scale(10.0), gradjax.clip_by_global_norm(1.0)))
    updates, state = jax.jit(lambda g: once(tx, g))(jnp.array([3.0, 4.0]))
    close(updates, [0.6, 0.8])
    metrics = gradjax.metrics(state)
    assert (metrics["grad_norm"], metrics["1/grad_norm"]) == (5, 50)


def test_each_init_has_its_own_loss_scale_to_donate():
    tx = gradjax.skip_nonfinite(optax.sgd(1.0), loss_scale=gradjax.dynamic_loss_scale(8.0))
    for _ in range(2):
        _, state = jax.jit(tx.update, donate_argnums=1)(jnp.nan, tx.init(0.0))
        assert state.loss_scale.scale == 4


@pytest.mark.parametrize("mode", MAPS)
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_every_shard_skips(mode, bad):
    tx = gradjax.skip_nonfinite(optax.sgd(1.0), sharded_over="data" if mode == "vmap" else None)
    updates, state = on_devices(mode, lambda g: once(tx, g))(np.float32([[1], [2], [bad], [4]]))
    assert not updates.any()
    assert gradjax.metrics(state)["skipped"].all()


@pytest.mark.parametrize("mode", MAPS)
def test_independent_models_decide_and_clip_alone(mode):
    tx = gradjax.skip_nonfinite(
        gradjax.clip_by_global_norm(2.0),
        sharded_over=P(),
        loss_scale=gradjax.dynamic_loss_scale(8.0),
    )
    updates, state = on_devices(mode, lambda g: once(tx, g))(
        np.float32([[1], [20], [np.inf], [-4]])
    )
    close(updates, [[1], [2], [0], [-2]])
    close(state.loss_scale.scale, [8, 8, 4, 8])


@pytest.mark.parametrize("mode", MAPS[:3])
@pytest.mark.parametrize("told", ["guard", "clip"])
def test_either_may_be_told_the_layout(mode, told):
    layout = {told: "data"}
    clip = gradjax.clip_by_global_norm(1.0, sharded_over=layout.get("clip"))
    tx = gradjax.skip_nonfinite(clip, sharded_over=layout.get("guard"))
    updates, state = on_devices(mode, lambda g: once(tx, g))(np.float32([[3], [4]]))
    close(updates, [[0.6], [0.8]])
    close(gradjax.metrics(state)["grad_norm"], 5)


def test_a_tree_of_empty_specs_still_decides_together():
    tx = gradjax.skip_nonfinite(optax.sgd(1.0), sharded_over={"w": P()})
    step = jax.shard_map(
        lambda g: once(tx, g)[0], mesh=mesh_of(a=2), in_specs=P("a"), out_specs=P("a")
    )
    assert not step({"w": jnp.array([1.0, jnp.nan])})["w"].any()


def test_bad_input():
    with pytest.raises(ValueError, match="static_loss_scale"):
        gradjax.skip_nonfinite(optax.sgd(1.0), loss_scale=1024.0)
    with pytest.raises(ValueError, match="tx must be an optax transform"):
        gradjax.skip_nonfinite(optax.adam)
    inner = gradjax.skip_nonfinite(optax.sgd(1.0), loss_scale=gradjax.dynamic_loss_scale())
    with pytest.raises(ValueError, match="2 leaves, but the parameters had 1"):
        once(inner, [1.0, 2.0], [1.0])


def test_an_optimizer_that_takes_a_gradient_for_each_example():
    params = np.ones(3, np.float32)
    grads = np.arange(12, dtype=np.float32).reshape(4, 3)
    mean = optax.contrib.differentially_private_aggregate(1e3, 0.0, key=jax.random.key(0))
    tx = gradjax.skip_nonfinite(optax.chain(mean, optax.sgd(1.0)))
    update = jax.jit(lambda grads: tx.update(grads, tx.init(params), params)[0])
    close(update(grads), -grads.mean(0))
    close(update(np.nan * grads), np.zeros(3))
