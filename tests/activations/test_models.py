"""`activation_stats` on the layers of Linen, NNX and Equinox."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradjax
from tests.activations.by_hand import agree, expected_figures, figures_of
from tests.helpers import close, f64, identical, random_tree

X = jnp.asarray(random_tree(0, (2, 5, 8)))
MASK = np.tri(5, dtype=bool)
KEY = jax.random.key(0)


def attention_by_hand(weights, names, biases=(0, 0, 0, 0)):
    """Causal attention with two heads. The weights map inputs to outputs, and have `names`."""

    def loss_fn(tap):
        def dense(place, x):
            return tap(names[place], x @ weights[place].reshape(8, 8)) + jnp.ravel(biases[place])

        q, k, v = (dense(place, X).reshape(2, 5, 2, 4) for place in range(3))
        logits = tap(names[1], jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2, MASK)
        shares = jax.nn.softmax(jnp.where(MASK, logits, -jnp.inf))
        return jnp.sin(dense(3, jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(2, 5, 8))).mean()

    return expected_figures(loss_fn)


def test_attention_in_linen():
    layer = nn.MultiHeadAttention(2, bias_init=nn.initializers.normal(1))
    params = layer.init(KEY, X)["params"]
    stats = gradjax.activation_stats(
        lambda p, x: jnp.sin(layer.apply({"params": p}, x, mask=MASK)).mean()
    )
    parts = ["query", "key", "value", "out"]
    weights, biases = ([params[part][name] for part in parts] for name in ("kernel", "bias"))
    expected = attention_by_hand(weights, [f"{part}/kernel" for part in parts], biases)
    agree(stats(params, X, state=None), expected)


@pytest.mark.parametrize("compile_", [lambda f: f, nnx.jit])
def test_attention_in_nnx(compile_):
    layer = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
    stats = gradjax.nnx.activation_stats(
        lambda layer, x: jnp.sin(layer(x, mask=MASK[None, None])).mean()
    )
    parts = ["query", "key", "value", "out"]
    weights = [getattr(layer, part).kernel[...] for part in parts]
    expected = attention_by_hand(weights, [f"{part}/kernel" for part in parts])
    agree(compile_(lambda layer: stats(layer, X, state=None))(layer), expected)


def test_attention_in_equinox():
    layer = eqx.nn.MultiheadAttention(2, 8, key=KEY)
    stats = gradjax.activation_stats(
        lambda layer, x: jnp.sin(jax.vmap(lambda x: layer(x, x, x, MASK))(x)).mean()
    )
    parts = [f"{name}_proj" for name in ("query", "key", "value", "output")]
    weights = [getattr(layer, part).weight.T for part in parts]
    agree(stats(layer, X, state=None), attention_by_hand(weights, [f"{x}/weight" for x in parts]))


def test_dot_product_attention_with_a_fused_weight_and_fewer_keys_than_queries():
    def parts(fused):
        q, k, v = jnp.split(fused.reshape(2, 5, 4, 4), [2, 3], axis=2)
        return q, k, v

    def loss_fn(params, x):
        return jax.nn.dot_product_attention(*parts(x @ params["qkv"]), is_causal=True).mean()

    weight = random_tree(1, (8, 16))
    q, k, _ = map(f64, parts(X @ weight))
    found = gradjax.activation_stats(loss_fn)({"qkv": weight}, X, state=None)
    logits = np.einsum("bqhd,bkd->bhqk", q, k[:, :, 0]) / 2
    close(found["attention_logit/qkv"], np.where(MASK, logits, -np.inf).max())


def test_lookups_in_equinox_and_a_convolution_in_linen():
    embedding = eqx.nn.Embedding(9, 3, key=KEY)
    stats = gradjax.activation_stats(lambda layer, token: layer(token).sum(), backward=False)
    agree(stats(embedding, jnp.array(4), state=None), figures_of("weight", [embedding.weight[4]]))

    conv = nn.Conv(3, (1,), bias_init=nn.initializers.ones)
    variables = conv.init(KEY, X)
    stats = gradjax.activation_stats(lambda v, x: jnp.sin(conv.apply(v, x)).sum())
    kernel = variables["params"]["kernel"][0]
    expected = expected_figures(lambda tap: jnp.sin(tap("params/kernel", X @ kernel) + 1).sum())
    agree(stats(variables, X, state=None), expected)


def test_frozen_weights_and_lora_in_nnx():
    layer = nnx.LoRALinear(8, 3, lora_rank=2, rngs=nnx.Rngs(0))
    layer.lora.lora_b[...] = jnp.ones((2, 3))
    optimizer = nnx.Optimizer(layer, gradjax.skip_nonfinite(optax.sgd(1.0)), wrt=nnx.LoRAParam)

    def by_hand(tap):
        low = tap("lora/lora_b", tap("lora/lora_a", X @ layer.lora.lora_a[...]) @ jnp.ones((2, 3)))
        return jnp.sin(tap("kernel", X @ layer.kernel[...]) + low).sum()

    stats = gradjax.nnx.activation_stats(
        lambda layer, x: (jnp.sin(layer(x)).sum(), 1), has_aux=True
    )
    agree(stats(layer, X, state=optimizer), expected_figures(by_hand))


def test_batch_statistics_and_dropout_stay_as_they_were():
    rngs = nnx.Rngs(0)
    first = nnx.Sequential(nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    model = nnx.Sequential(first, nnx.Linear(8, 2, rngs=rngs))
    before = nnx.clone(model)
    stats = gradjax.nnx.activation_stats(lambda model, x: model(x).sum(), backward=False)
    found = stats(model, X, state=None)
    identical(*(nnx.state(own, (nnx.BatchStat, nnx.RngCount)) for own in (model, before)))
    agree(found, figures_of("layers/1/kernel", [before(X)]))


def test_scanned_layers_in_linen_with_a_carry_and_a_key():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            y = nn.Dense(8)(nn.BatchNorm(use_running_average=False)(x))
            return nn.Dropout(0.5, deterministic=False)(y), y

    axes, splits = {"params": 1, "batch_stats": 0}, {"params": True, "dropout": True}
    model = nn.scan(nn.remat(Block), variable_axes=axes, split_rngs=splits, length=2)()
    variables = model.init(KEY, X, None)

    def apply(params, x, rng, carry):
        own = {"params": params, "batch_stats": carry}
        return model.apply(own, x, None, rngs={"dropout": rng}, mutable="batch_stats")

    def loss_fn(params, x, rng, carry):
        (x, _), changed = apply(params, x, rng, carry)
        return x.sum(), changed["batch_stats"]

    params, keywords = variables["params"], {"rng": KEY, "carry": variables["batch_stats"]}
    found = gradjax.activation_stats(loss_fn, backward=False)(params, X, state=None, **keywords)
    (_, results), _ = apply(params, X, **keywords)
    layers = [figures_of(f"Dense_0/kernel/{place}", [results[place]]) for place in range(2)]
    agree(found, layers[0] | layers[1])


def test_scanned_layers_and_an_rnn_in_nnx():
    layers = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 2))
    rnn = nnx.RNN(nnx.SimpleCell(8, 3, rngs=nnx.Rngs(0)))

    def loss_fn(model, x):
        x = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, model[0])
        return model[1](x).sum()

    def by_hand(tap):
        x, h, total = X, jnp.zeros((2, 3)), 0
        for place in range(2):
            x = tap(f"0/kernel/{place}", x @ layers.kernel[...][place])
        for row in x.swapaxes(0, 1):
            from_input = tap("1/cell/dense_i/kernel", row @ rnn.cell.dense_i.kernel[...])
            h = jnp.tanh(
                from_input + tap("1/cell/dense_h/kernel", h @ rnn.cell.dense_h.kernel[...])
            )
            total += h.sum()
        return total

    agree(
        gradjax.nnx.activation_stats(loss_fn)((layers, rnn), X, state=None),
        expected_figures(by_hand),
    )


def test_a_product_in_fp8_gets_no_key():
    model = nn.Sequential([nn.Dense(4, dot_general_cls=nn.Fp8DirectDotGeneralOp), nn.Dense(1)])
    stats = gradjax.activation_stats(lambda variables, x: model.apply(variables, x).sum())
    weights = {key.partition("/")[2] for key in stats(model.init(KEY, X), X, state=None)}
    assert weights == {"params/layers_1/kernel"}


def test_the_function_for_parameters_refuses_an_nnx_model():
    with pytest.raises(ValueError, match=r"gradjax\.nnx"):
        gradjax.activation_stats(print)(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), X, state=None)
