import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import gradjax
from tests.fixes.common import SGD, G, X, gradient, mean_product, refused, state_of
from tests.helpers import close, f64


def test_each_form_of_state_that_an_error_names_is_taken():
    with pytest.raises(TypeError, match="state=None for no scaling"):
        gradjax.value_and_grad(mean_product)(1.0, X)
    scale = gradjax.static_loss_scale(8.0)
    live = state_of(loss_scale=scale)
    refused("static_loss_scale", gradient, state=8.0)
    refused("itself", gradient, state=serialization.to_state_dict(live))
    refused("pass only the state of the optimizer", gradient, state=[live, live])
    for state in (None, scale, live, gradjax.skip_nonfinite(SGD, loss_scale=scale).init(0.0)):
        close(gradient(state=state), 3)


def test_a_dynamic_scale_saves_a_small_gradient_in_float16():
    def loss_fn(w, x):
        return 2.0**-26 * jnp.mean(jnp.float16(w) * jnp.float16(x), dtype=jnp.float32)

    refused("TrainState.create or to skip_nonfinite", gradient, loss_fn)
    scale = gradjax.dynamic_loss_scale()
    guard = gradjax.skip_nonfinite(SGD, loss_scale=scale)
    for state in (state_of(loss_scale=scale), guard.init(0.0)):
        close(gradient(loss_fn, state=state), 3 * 2.0**-26)


def test_a_loss_and_a_weight_become_scalars():
    refused("Return the mean", gradient, jnp.multiply)
    refused("Return its sum", gradient, weight_fn=jnp.ones_like)
    close(gradient(mean_product, weight_fn=lambda x: jnp.ones_like(x).sum(), microbatches=2), 3)


def test_a_second_result_is_aux_or_a_carry_of_the_right_dtype():
    def loss_fn(w, x, carry=0.0):
        return mean_product(w, x), carry + x.sum()

    refused("has_aux=True adds aux, and carry=", gradient, loss_fn)
    close(gradjax.value_and_grad(loss_fn, has_aux=True)(1.0, X, state=None)[:2], ((3, 12), 3))
    grad_fn = gradjax.value_and_grad(loss_fn, microbatches=2)
    refused("shape and dtype that it will have later", grad_fn, 1.0, X, state=None, carry=0)
    close(grad_fn(1.0, X, state=None, carry=0.0)[2].carry, 12)


def test_the_examples_come_second_and_the_rest_after_them():
    def loss_fn(w, x, factor):
        return factor * mean_product(w, x)

    refused("examples as the second argument", gradient, loss_fn, None, X, microbatches=2)
    refused("as a further argument", gradient, loss_fn, (X, 2.0), microbatches=2)
    close(gradient(loss_fn, X, 2.0, microbatches=2), 6)
    norms = gradjax.example_norms(loss_fn)
    refused("as a further argument", norms, 1.0, (X, 2.0), state=None)
    close(norms(1.0, X, 2.0, state=None)[1], [2, 4, 6, 12])


def test_an_odd_batch_takes_another_count_or_padding():
    def masked_mean(w, x):
        return jnp.sum(w * x) / jnp.sum(x > 0)

    refused("Change the count, or pad", gradient, batch=X[1:], microbatches=2)
    close(gradient(batch=X[1:], microbatches=3), 11 / 3)
    padded = jnp.pad(X[1:], (0, 1))
    close(gradient(masked_mean, padded, microbatches=2, weight_fn=lambda x: jnp.sum(x > 0)), 11 / 3)
    refused("return its number of rows", gradient, masked_mean, padded, microbatches=2)
    # The microbatches are [2, 6] and [3, 0].
    close(gradient(masked_mean, padded, microbatches=2, weight_fn=len), (4 + 3) / 2)


def test_noise_or_its_keys_go_into_the_batch():
    def with_one_key(w, x, key):
        return mean_product(w, x + jax.random.normal(key, x.shape))

    def with_keys(w, batch):
        return mean_product(w, batch[0] + jax.vmap(jax.random.normal)(batch[1]))

    refused("into the batch", gradient, with_one_key, X, jax.random.key(0), microbatches=2)
    keys = jax.random.split(jax.random.key(0), 4)
    noise = jax.vmap(jax.random.normal)(keys)
    expected = 3 + f64(noise).mean()
    close(gradient(with_keys, (X, keys), microbatches=2), expected)
    close(
        gradient(lambda w, both: mean_product(w, sum(both)), (X, noise), microbatches=2), expected
    )


def test_aux_takes_each_reduction_that_is_named():
    def reduced(aux_of, way=None):
        def loss_fn(w, x):
            return mean_product(w, x), aux_of(x)

        grad_fn = gradjax.value_and_grad(loss_fn, has_aux=True, aux_reduce=way, microbatches=2)
        return grad_fn(1.0, X, state=None)[0][1]

    # The microbatches are [1, 3] and [2, 6].
    refused("'concat' in aux_reduce, .* or 'mean'", reduced, abs)
    close((reduced(abs, "concat"), reduced(abs, "mean")), ([1, 2, 3, 6], [1.5, 4.5]))
    close(reduced(lambda x: (x.sum(), x), ("mean", "concat")), (6, [1, 2, 3, 6]))
    refused("on its first axis, or use 'stack'", reduced, lambda x: x[None], "concat")
    close(reduced(lambda x: x[:, None], "concat"), [[1], [2], [3], [6]])
    close(reduced(lambda x: x[None], "stack"), [[[1, 3]], [[2, 6]]])
    refused("Cast it to a float", reduced, lambda x: jnp.int32(x.sum()))
    close(reduced(lambda x: jnp.float32(jnp.int32(x.sum()))), 6)
    ways = {"sum": [3, 9], "max": [2, 6], "stack": [[1, 3], [2, 6]], "concat": [1, 2, 3, 6]}
    refused("'sum', 'max' or 'stack' in aux_reduce", reduced, jnp.int32)
    for way, expected in ways.items():
        close(reduced(jnp.int32, way), expected)


def test_terms_are_a_dict_of_means():
    def norms(loss_fn):
        return gradjax.term_norms(loss_fn)(1.0, X, state=None)

    refused("in place of their sum", norms, lambda w, x: mean_product(w, x) + w**2)
    refused("Return its mean", norms, lambda w, x: {"first": w * x, "second": w**2})
    found = norms(lambda w, x: {"first": mean_product(w, x), "second": w**2})
    close((found["term_norm/first"], found["term_norm/second"]), (3, 2))


def test_normalizers_come_from_init_and_each_array_gets_its_own():
    def through(layers, normalizers):
        grad_fn = gradjax.value_and_grad(lambda w, g, normalizers: layers(w, normalizers) @ g)
        return grad_fn(G, G, state=None, normalizers=normalizers)[1]

    def in_a_scan(w, normalizers):
        return jax.lax.scan(lambda _, own: (None, layer(*own)), None, (w, normalizers))[1]

    layer = gradjax.normalize_gradient
    one = gradjax.init_normalizer()
    refused("must come from gradjax.init_normalizer", layer, G, 0.0)
    refused("Pass a tree of gradjax.init_normalizer", through, layer, {"average": 0.0})
    refused("use the one that loss_fn receives", through, lambda w, _: layer(w, one), one)
    # The first average is a tenth of the squared norm, times the size.
    close(through(layer, one), f64(G) / np.sqrt(0.1 * 25 * 2))
    refused("Give each array its own layer", through, lambda w, own: layer(list(w), own), one)
    close(through(lambda w, own: jnp.stack(list(map(layer, w, own))), [one, one]), 0.1**-0.5)
    stacked = jax.tree.map(lambda x: jnp.stack([x, x]), one)
    refused("Scan or vmap", through, layer, stacked)
    close((through(in_a_scan, stacked), through(jax.vmap(layer), stacked)), (0.1**-0.5,) * 2)


def test_activations_are_measured_in_a_loss_that_traces_and_scans():
    def largest(loss_fn):
        figures = gradjax.activation_stats(loss_fn)({"w": G}, jnp.eye(2), state=None)
        return figures["activation_max/w"]

    def in_a_while_loop(params, x):
        return jax.lax.while_loop(lambda y: y < 1, lambda y: y + (x @ params["w"]).sum(), 0.0)

    def in_a_scan(params, x):
        return jax.lax.scan(lambda y, _: (y + (x @ params["w"]).sum(), None), 0.0, length=1)[0]

    refused("Take float", largest, lambda params, x: float((x @ params["w"]).sum()))
    refused("do not close over", largest, lambda params, x: (x @ G).sum())
    close(largest(lambda params, x: (x @ params["w"]).sum()), 4)
    refused("Use a scan", largest, in_a_while_loop)
    close(largest(in_a_scan), 4)


def test_the_plain_lstm_cell_is_measured():
    def figures(cell):
        stats = gradjax.activation_stats(lambda p, x: cell.apply(p, carry, x)[1].sum())
        return stats(variables, G, state=None)

    carry = (jnp.zeros(1), jnp.zeros(1))
    shapes = jax.eval_shape(nn.LSTMCell(1).init, jax.random.key(0), carry, G)
    variables = jax.tree.map(jnp.ones_like, shapes)
    refused("and LSTMCell", figures, nn.OptimizedLSTMCell(1))
    close(figures(nn.LSTMCell(1))["activation_max/params/ii/kernel"], 7)
