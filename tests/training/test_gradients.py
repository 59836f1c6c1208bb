import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradjax
from tests.helpers import MAPS, close, f64, identical, on_devices, random_tree

W, X, Y = random_tree(0, [(3,), (24, 3), (24,)])
SPLITS = [{}, {"microbatches": 3}, {"replicas": 4}, {"replicas": 2, "microbatches": 3}]


def squared_error(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def masked_error(w, batch):
    x, y, mask = batch
    return jnp.sum(mask * (x @ w - y) ** 2) / mask.sum()


def exact(mask=None):
    errors = f64(X) @ f64(W) - f64(Y)
    return np.average(errors**2, weights=mask), np.average(2 * errors[:, None] * f64(X), 0, mask)


def mean_product(w, x):
    return jnp.mean(w * x)


@pytest.mark.parametrize("options", SPLITS)
@pytest.mark.parametrize("state", [None, gradjax.dynamic_loss_scale()])
def test_true_units_however_the_batch_is_cut(options, state):
    close(
        jax.jit(gradjax.value_and_grad(squared_error, **options))(W, (X, Y), state=state)[:2],
        exact(),
    )


@pytest.mark.parametrize("options", SPLITS)
def test_weights_and_empty_microbatches(options):
    mask = np.float32((np.arange(24) % 3 > 0) & (np.arange(24) >= 6) & (np.arange(24) != 22))
    grad_fn = jax.jit(
        gradjax.value_and_grad(masked_error, weight_fn=lambda b: b[2].sum(), **options)
    )
    loss, grads, stats = grad_fn(W, (X, Y, mask), state=None)
    close((loss, grads, stats.weight), (*exact(mask), 11))
    assert not any(x.any() for x in grad_fn(W, (X, Y, 0 * mask), state=None)[:2])
    assert np.isnan(grad_fn(W, (X, Y, -mask), state=None)[1]).all()


def test_the_scale_rescues_what_fp16_would_flush():
    grad_fn = gradjax.value_and_grad(lambda w, x: jnp.float32(w.astype(x.dtype) * x).mean() * 1e-9)
    x = jnp.ones(1, jnp.float16)
    assert grad_fn(jnp.ones(()), x, state=gradjax.static_loss_scale(1))[1] == 0
    close(grad_fn(jnp.ones(()), x, state=gradjax.static_loss_scale(2.0**20))[1], 1e-9, 1e-3)


def test_an_fp16_loss_is_reported_unscaled():
    loss, grad, _ = gradjax.value_and_grad(mean_product)(
        jnp.float16(2), jnp.float16([2]), state=gradjax.static_loss_scale(65536)
    )
    assert loss == 4
    assert grad.dtype == loss.dtype == jnp.float32


def test_bf16_microbatches_add_up_in_float32():
    grad_fn = gradjax.value_and_grad(mean_product, microbatches=600)
    close(grad_fn(jnp.bfloat16(1), jnp.ones(600, jnp.bfloat16), state=None)[1], 1)


def test_float64_keeps_its_precision():
    with jax.enable_x64():
        grad_fn = gradjax.value_and_grad(squared_error, replicas=2, microbatches=3)
        result = grad_fn(f64(W), (f64(X), f64(Y)), state=gradjax.static_loss_scale(3.0))
    close(result[:2], exact(), 1e-13)


def test_aux_and_args():
    def loss_fn(w, x, offset):
        return w * x.mean(), {
            "mean": x.mean() + offset.sum(),
            "count": len(x),
            "hits": (x > 2).any(),
            "rows": x,
        }

    ways = {"mean": "mean", "count": "sum", "hits": "sum", "rows": "stack"}
    grad_fn = gradjax.value_and_grad(
        loss_fn, has_aux=True, aux_reduce=ways, replicas=2, microbatches=2
    )
    (_, aux), _, _ = grad_fn(1.0, jnp.arange(8.0), jnp.ones(3), state=None)
    close(aux, {"mean": 6.5, "count": 8, "hits": 3, "rows": [[0, 2], [1, 3], [4, 6], [5, 7]]})
    with pytest.raises(ValueError, match=r"'count' is int32.*aux_reduce"):
        gradjax.value_and_grad(loss_fn, has_aux=True)(1.0, jnp.ones(8), jnp.ones(3), state=None)


@pytest.mark.parametrize("mode", MAPS)
def test_each_sample_has_its_own_key_on_any_layout(mode):
    def draws(batch, **options):
        grad_fn = gradjax.value_and_grad(
            lambda w, x, rng: (w * x.sum(), jax.random.uniform(rng)),
            has_aux=True,
            aux_reduce="stack",
            microbatches=2,
            **options,
        )
        return grad_fn(1.0, batch, state=None, rng=jax.random.key(0))[0][1]

    mapped = on_devices(mode, lambda batch: draws(batch, axis_name="data"))(
        np.ones((4, 2), np.float32)
    )
    assert len(np.unique(mapped)) == 8
    identical(mapped.ravel(), draws(jnp.ones(8), replicas=4))


def test_the_carry_runs_through_microbatches_and_is_averaged_over_replicas():
    def loss_fn(w, x, carry):
        return w * x.sum(), {
            **carry,
            "ema": 0.5 * carry["ema"] + x.sum(),
            "calls": carry["calls"] + 1,
            "key": jax.random.fold_in(carry["key"], 0),
        }

    carry = {"ema": 0.0, "calls": 0, "fixed": jnp.float32(0.1), "key": jax.random.key(0)}
    grad_fn = gradjax.value_and_grad(loss_fn, replicas=3, microbatches=2)
    new = grad_fn(1.0, jnp.arange(6.0), state=None, carry=carry)[2].carry
    close(new["ema"], (1 + 4 + 7) / 3)
    assert (new["calls"], new["fixed"]) == (2, carry["fixed"])
    assert new["key"] == jax.random.fold_in(jax.random.fold_in(carry["key"], 0), 0)


def test_an_empty_microbatch_does_not_touch_the_carry():
    grad_fn = gradjax.value_and_grad(
        lambda w, x, carry: (w / x.sum(), carry + 1 / x.sum()), microbatches=2, weight_fn=jnp.sum
    )
    assert grad_fn(1.0, jnp.array([0.0, 4.0]), state=None, carry=0.0)[2].carry == 0.25


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False, momentum=0.5, name="norm")(x)
        return nn.Dense(1)(nn.Dropout(0.5, deterministic=False)(nn.Dense(8)(x)))


def test_linen_with_batch_norm_and_dropout():
    variables, key = Net().init(jax.random.key(0), X), jax.random.key(1)

    def loss_fn(params, x, rng, carry):
        y, carry = Net().apply(
            {"params": params, **carry}, x, rngs={"dropout": rng}, mutable="batch_stats"
        )
        return jnp.mean(y**2), carry

    carry = {"batch_stats": variables["batch_stats"]}
    grad_fn = jax.jit(gradjax.value_and_grad(loss_fn, microbatches=2))
    _, grads, stats = grad_fn(
        variables["params"], X, state=gradjax.dynamic_loss_scale(), rng=key, carry=carry
    )
    parts = []
    for m in range(2):
        part, carry = jax.jit(jax.grad(loss_fn, has_aux=True))(
            variables["params"], X[m::2], jax.random.fold_in(key, m), carry
        )
        parts.append(part)
    close(grads, jax.tree.map(lambda a, b: (f64(a) + f64(b)) / 2, *parts), atol=1e-6)
    close(
        stats.carry["batch_stats"]["norm"]["mean"],
        f64(X[0::2]).mean(0) / 4 + f64(X[1::2]).mean(0) / 2,
    )


def test_other_leaves():
    params = {"w": jnp.array(1 + 1j), "n": jnp.array(3), "none": None, "act": jnp.abs}
    _, grads, _ = gradjax.value_and_grad(
        lambda p, x: p["act"](p["w"]) ** 2 * p["n"] * x.mean(), microbatches=2
    )(params, jnp.ones(2), state=None)
    close(grads["w"], 6 - 6j)
    assert (grads["n"].dtype, grads["none"], grads["act"]) == (jax.dtypes.float0, None, None)


def test_an_equinox_loop():
    model = eqx.nn.MLP(3, "scalar", 8, 1, key=jax.random.key(0))

    def loss_fn(model, batch):
        return jnp.mean((jax.vmap(model)(batch[0]) - batch[1]) ** 2)

    def train(tx, gradient):
        @eqx.filter_jit
        def step(model, state):
            grads, extra_args = gradient(model, state)
            updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array), **extra_args)
            return eqx.apply_updates(model, updates), state

        trained, state = model, tx.init(eqx.filter(model, eqx.is_array))
        for _ in range(10):
            trained, state = step(trained, state)
        return eqx.filter(trained, eqx.is_array), state

    def ours(model, state):
        _, grads, stats = gradjax.value_and_grad(loss_fn, microbatches=2)(
            model, (X, Y), state=state
        )
        return grads, {"stats": stats}

    chain = optax.chain(
        gradjax.track_noise_scale(), gradjax.clip_by_global_norm(0.1), optax.adamw(0.01)
    )
    trained, state = train(
        gradjax.skip_nonfinite(chain, loss_scale=gradjax.dynamic_loss_scale()), ours
    )
    plain = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.01))
    close(
        trained,
        train(plain, lambda model, _: (eqx.filter_grad(loss_fn)(model, (X, Y)), {}))[0],
        atol=1e-6,
    )
    assert gradjax.metrics(state)["noise_scale"] > 0


def test_memory_does_not_grow_with_microbatches_and_unused_stats_are_free():
    w = jnp.ones((256, 256))

    def compiled(count):
        grad_fn = gradjax.value_and_grad(lambda w, x: jnp.tanh(x @ w).sum(), microbatches=count)
        return jax.jit(lambda w, x: grad_fn(w, x, state=None)[1]).lower(w, jnp.ones((count, 256)))

    few, many = (compiled(n).compile().memory_analysis().temp_size_in_bytes for n in (2, 16))
    assert many < few + w.nbytes / 4
    assert "tensor<256x256xf32>, tensor<f32>) -> tensor<f32>" not in compiled(4).as_text()


@pytest.mark.parametrize(
    ("loss_fn", "options", "batch", "keywords", "message"),
    [
        (mean_product, {"microbatches": 0}, Y, {}, "microbatches must be a whole number"),
        (mean_product, {"microbatches": 5}, Y, {}, "24 examples here.*microbatches=5"),
        (mean_product, {"microbatches": 2}, (X, Y[:4]), {}, "axis of examples"),
        (mean_product, {"microbatches": 2}, None, {}, "no arrays"),
        (mean_product, {"aux_reduce": "median"}, Y, {}, "aux_reduce must be one of"),
        (mean_product, {"axis_name": "data"}, Y, {}, "axis 'data'"),
        (mean_product, {"has_aux": True}, Y, {}, r"must return \(loss, aux\)"),
        (mean_product, {"weight_fn": jnp.abs}, Y, {}, "weight_fn must return one number"),
        (jnp.multiply, {}, Y, {}, "floating-point scalar"),
        (lambda w, x, carry: (w, x), {}, Y, {"carry": 0.0}, "carry changes from"),
        (mean_product, {}, Y, {"state": [gradjax.static_loss_scale(2)] * 2}, "2 loss scales"),
        (mean_product, {}, Y, {"state": 1024.0}, "static_loss_scale"),
        (mean_product, {}, Y, {"state": vars(gradjax.static_loss_scale(2))}, "plain dicts"),
    ],
)
def test_bad_input(loss_fn, options, batch, keywords, message):
    with pytest.raises(ValueError, match=message):
        gradjax.value_and_grad(loss_fn, **options)(1.0, batch, **{"state": None, **keywords})


def test_state_is_required_and_an_nnx_module_is_refused():
    with pytest.raises(TypeError, match="state"):
        gradjax.value_and_grad(mean_product)(1.0, Y)
    with pytest.raises(ValueError, match=r"gradjax\.nnx\.value_and_grad"):
        gradjax.value_and_grad(mean_product)(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), Y, state=None)
