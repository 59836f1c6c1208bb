"""A loss that would give a wrong gradient is refused, the named fix works, and the rest passes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradjax
from tests.helpers import close, f64, on_devices, random_tree

X = np.float32([[1, 1, 1, 1], [9, 9, 9, 9]])
MASK = np.float32([[1, 1, 1, 1], [1, 0, 0, 0]])
BATCH = {"x": X, "mask": MASK}

TOKEN_MEANS = {
    "where": lambda x, mask: jnp.mean(x, where=mask > 0),
    "sums": lambda x, mask: (x * mask).sum() / mask.sum(),
    "at least one": lambda x, mask: (x * mask).sum() / jnp.maximum(mask.sum(), 1),
    "epsilon": lambda x, mask: (x * mask).sum() / (mask.sum(-1).sum() + 1e-8),
    "means": lambda x, mask: (x * mask).mean() / mask.mean(),
    "weights": lambda x, mask: (x * (mask / mask.sum())).sum(),
    "reciprocal": lambda x, mask: (x * mask).sum() * jnp.reciprocal(mask.sum()),
    "average": lambda x, mask: jnp.average(x, weights=mask),
    "jit and remat": jax.jit(jax.checkpoint(lambda x, mask: (x * mask).sum() / mask.sum())),
}
HARMLESS = {
    "plain mean": lambda x, mask: (x * mask).mean(),
    "mean within each row": lambda x, mask: ((x * mask).sum(-1) / mask.sum(-1)).mean(),
    "vmap over rows": lambda x, mask: jax.vmap(TOKEN_MEANS["sums"])(x, mask).mean(),
    "scan over rows": lambda x, mask: jax.lax.map(
        lambda row: TOKEN_MEANS["sums"](*row), (x, mask)
    ).mean(),
    "scaled inputs": lambda x, mask: (x * (mask / mask.max() + mask / (mask.std() + 1))).mean(),
    "softmax": lambda x, mask: jax.nn.logsumexp(x * mask, -1).mean(),
}


def loss_of(reduce):
    return lambda w, batch: reduce(w * batch["x"], batch["mask"])


def tokens(batch):
    return batch["mask"].sum()


@pytest.mark.parametrize("name", TOKEN_MEANS)
@pytest.mark.parametrize("cut", [{"microbatches": 2}, {"replicas": 2}])
def test_a_mean_over_tokens_needs_their_count(name, cut):
    loss_fn = loss_of(TOKEN_MEANS[name])
    with pytest.raises(ValueError, match="weight_fn=lambda batch"):
        gradjax.value_and_grad(loss_fn, **cut)(1.0, BATCH, state=None)
    close(gradjax.value_and_grad(loss_fn, weight_fn=tokens, **cut)(1.0, BATCH, state=None)[1], 2.6)


@pytest.mark.parametrize("name", HARMLESS)
def test_other_divisions_pass(name):
    loss_fn = loss_of(HARMLESS[name])
    rows = [
        jax.grad(loss_fn)(1.0, jax.tree.map(lambda x, i=i: x[i : i + 1], BATCH)) for i in (0, 1)
    ]
    close(gradjax.value_and_grad(loss_fn, microbatches=2)(1.0, BATCH, state=None)[1], np.mean(rows))


def test_a_masked_mean_in_the_aux_passes():
    def loss_fn(w, batch):
        return (w * batch["x"]).mean(), loss_of(TOKEN_MEANS["sums"])(w, batch)

    close(
        gradjax.value_and_grad(loss_fn, has_aux=True, microbatches=2)(1.0, BATCH, state=None)[1], 5
    )


@pytest.mark.parametrize("mode", ["shard_map", "pmap"])
def test_over_devices_a_mean_needs_its_weight_or_a_global_count(mode):
    def gradient(reduce, batch):
        return gradjax.value_and_grad(loss_of(reduce), axis_name="data")(1.0, batch, state=None)[1]

    def with_a_global_count(x, mask):
        return 2 * (x * mask).sum() / jax.lax.psum(mask.sum(), "data")

    with pytest.raises(ValueError, match="weight_fn"):
        on_devices(mode, functools.partial(gradient, TOKEN_MEANS["sums"]))(BATCH)
    close(on_devices(mode, functools.partial(gradient, with_a_global_count))(BATCH), 2.6)


def test_accumulate_refuses_a_mean_over_tokens_only_with_stats():
    def accumulated(passes_stats, **options):
        tx = gradjax.accumulate(optax.sgd(1.0), 2)
        state = gradjax.TrainState.create(apply_fn=None, params=0.0, tx=tx)
        grad_fn = gradjax.value_and_grad(loss_of(TOKEN_MEANS["sums"]), **options)
        for x, mask in zip(X, MASK, strict=True):
            _, grads, stats = grad_fn(state.params, {"x": x, "mask": mask}, state=state)
            state = state.apply_gradients(grads=grads, stats=stats if passes_stats else None)
        return -state.params

    with pytest.raises(ValueError, match="the calls of accumulate"):
        accumulated(True)
    close((accumulated(True, weight_fn=tokens), accumulated(False)), (2.6, 5))


def test_outside_jit_a_loss_may_branch_on_its_batch():
    state = gradjax.accumulate(optax.sgd(1.0), 2).init(0.0)
    grad_fn = gradjax.value_and_grad(lambda w, x: w * (2.0 if x.sum() > 0 else 3.0))
    assert grad_fn(1.0, np.ones(2), state=state)[1] == 2


def in_fp16(w, x):
    return jnp.mean(jnp.float32(x.astype(jnp.float16) @ w.astype(jnp.float16)) ** 2)


def test_an_fp16_backward_pass_needs_a_loss_scale():
    x, w = random_tree(0, (4096, 16)), np.full((16, 256), 0.0025, np.float32)
    unscaled = gradjax.TrainState.create(apply_fn=None, params=w, tx=optax.sgd(1.0))
    for state, loss_fn in [(None, in_fp16), (unscaled, in_fp16), (None, jax.jit(in_fp16))]:
        with pytest.raises(ValueError, match=r"static_loss_scale\(1\)"):
            gradjax.value_and_grad(loss_fn)(w, x, state=state)
    exact = 2 * f64(x).T @ (f64(x) @ f64(w)) / (4096 * 256)

    def error(scale):
        grads = gradjax.value_and_grad(in_fp16)(w, x, state=gradjax.static_loss_scale(scale))[1]
        return np.linalg.norm(grads - exact) / np.linalg.norm(exact)

    assert error(2.0**15) < 0.01 < error(1)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_fp16_data_and_a_frozen_fp16_encoder_need_no_scale(wrap):
    def loss_fn(w, x):
        return jnp.sum(w * jnp.float32(jnp.abs(x) * 2))

    assert gradjax.value_and_grad(wrap(loss_fn))(1.0, jnp.ones(2, jnp.float16), state=None)[1] == 4


def noise_of(loss_fn, *args, rng=None, **cut):
    grad_fn = gradjax.value_and_grad(loss_fn, has_aux=True, aux_reduce="concat", **cut)
    return grad_fn(1.0, jnp.arange(4.0), *args, state=None, rng=rng)[0][1]


def noisy(w, x, rng):
    return w * x.mean(), jax.random.normal(rng, x.shape)


@pytest.mark.parametrize("key", [jax.random.key(0), jax.random.PRNGKey(0)], ids=["typed", "raw"])
@pytest.mark.parametrize("cut", [{"microbatches": 2}, {"replicas": 2}])
def test_one_key_for_all_pieces_is_refused(cut, key):
    for call in (
        lambda key: noise_of(noisy, key, **cut),
        lambda key: noise_of(functools.partial(noisy, rng=key), **cut),
    ):
        with pytest.raises(ValueError, match="Pass the key as rng="):
            jax.jit(call)(key)
    with pytest.raises(ValueError, match="Pass the key as rng="):
        noise_of(noisy, key, **cut)
    assert len(np.unique(noise_of(noisy, rng=key, **cut))) == 4


def test_a_key_that_gives_each_row_its_own_noise_or_none_passes():
    def by_row(w, x, key):
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, x.astype(int))
        return w * x.mean() * jax.random.normal(key, ()), jax.vmap(jax.random.normal)(keys)

    close(noise_of(by_row, jax.random.key(0), microbatches=2), noise_of(by_row, jax.random.key(0)))


def test_under_shard_map_a_key_must_differ_between_the_devices():
    def noise(differs, x):
        key = jax.random.fold_in(jax.random.key(0), jax.lax.axis_index("data") if differs else 0)
        return noise_of(noisy, key, axis_name="data")

    with pytest.raises(ValueError, match="Pass the key as rng="):
        on_devices("shard_map", functools.partial(noise, False))(np.ones(2))
    assert len(np.unique(on_devices("shard_map", functools.partial(noise, True))(np.ones(2)))) == 8


@pytest.mark.parametrize("mode", ["pmap", "unchecked"])
def test_a_gathered_parameter_needs_sharded_over(mode):
    def loss_fn(params, x):
        whole = jax.lax.all_gather(params["v"].astype(jnp.bfloat16), "data", tiled=True)
        return jnp.sum(whole * x)

    def gradient(w, x, **options):
        grad_fn = gradjax.value_and_grad(loss_fn, axis_name="data", **options)
        return grad_fn({"v": w}, x, state=None)[1]["v"]

    arguments = np.ones((2, 1), np.float32), np.float32([[1, 10], [1, 10]])
    with pytest.raises(ValueError, match=r"gathers the parameter 'v'.*sharded_over="):
        on_devices(mode, gradient)(*arguments)
    close(
        on_devices(mode, functools.partial(gradient, sharded_over="data"))(*arguments), [[1], [10]]
    )


def test_gathered_activations_pass():
    def gradient(x):
        grad_fn = gradjax.value_and_grad(
            lambda w, x: jax.lax.all_gather(w * x, "data").mean(), axis_name="data"
        )
        return grad_fn(1.0, x, state=None)[1]

    close(on_devices("pmap", gradient)(np.float32([[1], [3]])), 2)


def test_the_advice_for_a_tensor_axis_gives_the_right_gradient():
    def gradient(w, **options):
        grad_fn = gradjax.value_and_grad(lambda w, x: jax.lax.psum(w * x, "data") ** 2, **options)
        return grad_fn(w, 1.0, state=None)[1]

    weights = np.float32([1, 2])
    with pytest.raises(ValueError, match=r"to axis_name.*sharded_over"):
        on_devices("pmap", gradient)(weights)
    advised = functools.partial(gradient, axis_name="data", sharded_over="data")
    close(on_devices("pmap", advised)(weights), [6, 6])


def scanned(function):
    return lambda model, x: nnx.scan(
        lambda model, x: function(model, x), in_axes=(None, 0), out_axes=0
    )(model, x[None])[0]


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit, nnx.remat])
def test_a_write_to_a_param_is_refused(transform):
    def write(model, x):
        model.bias[...] = x.mean(0)
        return model(x).mean()

    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"Param 'bias'.*nnx\.Variable"):
        gradjax.nnx.value_and_grad(transform(write))(model, jnp.ones((2, 1)), state=None)


@pytest.mark.parametrize("transform", [nnx.jit, nnx.remat, scanned])
def test_a_transform_of_nnx_is_no_write(transform):
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    grad_fn = gradjax.nnx.value_and_grad(transform(lambda model, x: model(x).mean()))
    close(grad_fn(model, jnp.ones((2, 1)), state=None)[1]["bias"][...], [1])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_scan_over_stacked_layers_is_no_write(axis):
    layers = nnx.vmap(lambda key: nnx.Linear(1, 1, rngs=nnx.Rngs(key)), out_axes=axis)(
        jax.random.split(jax.random.key(0), 3)
    )

    def loss_fn(layers, x):
        block = nnx.remat(lambda x, layer: x + layer.bias[...])
        return nnx.scan(block, in_axes=(nnx.Carry, axis), out_axes=nnx.Carry)(x, layers).mean()

    grads = gradjax.nnx.value_and_grad(loss_fn)(layers, jnp.ones((2, 1)), state=None)[1]
    close(grads["bias"][...], 1)
