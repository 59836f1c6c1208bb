"""The three tasks on which `adaptive_batch.py` compares batch sizes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

import byte_lm

CONTEXT = 32
FEATURES = 16
CLASSES = 10
LABEL_NOISE = 0.3


class Task(NamedTuple):
    """A model, its data, and the defaults of its experiment.

    Attributes:
        init: Takes a seed, and gives the parameters.
        sample: Takes a number of examples and a seed, and gives those examples.
        score: Takes the trained parameters, and gives the loss by which runs are compared.
        examples: The budget of data.
    """

    init: Callable[[Array], optax.Params]
    loss_fn: Callable[[optax.Params, Any], Array]
    sample: Callable[[int, int], Any]
    score: Callable[[optax.Params], Array]
    examples: int
    batch_sizes: list[int]


def next_byte(layers: int) -> Task:
    """A transformer that predicts the next byte of Python's standard library."""
    train, held_out = byte_lm.load_python_sources()
    test = byte_lm.sample(held_out, 2048, CONTEXT, 0)
    model = byte_lm.Transformer(64, layers)

    def loss_fn(params: optax.Params, windows: Array) -> Array:
        return byte_lm.next_byte_loss(model.apply(params, windows[:, :-1]), windows)

    return Task(
        init=lambda seed: model.init(jax.random.key(seed), test[:1, :-1]),
        loss_fn=loss_fn,
        sample=lambda count, seed: byte_lm.sample(train, count, CONTEXT, (1, seed)),
        score=lambda params: loss_fn(params, test),
        examples=38_400,
        batch_sizes=[16, 32, 64, 128],
    )


def regression(layers: int) -> Task:
    """An MLP that predicts a number from noisy labels."""

    def label(key: Array, truth: Array) -> Array:
        return truth + LABEL_NOISE * jax.random.normal(key, truth.shape)

    return _taught(layers, 1, label, optax.squared_error, optax.squared_error)


def classification(layers: int) -> Task:
    """An MLP that predicts a class which was drawn from the teacher's probabilities."""

    def label(key: Array, truth: Array) -> Array:
        return jax.random.categorical(key, 2 * truth)

    def excess(logits: Array, truth: Array) -> Array:
        return optax.kl_divergence(jax.nn.log_softmax(logits), jax.nn.softmax(2 * truth))

    return _taught(layers, CLASSES, label, optax.softmax_cross_entropy_with_integer_labels, excess)


def _taught(layers: int, outputs: int, label: Callable, loss: Callable, excess: Callable) -> Task:
    """A fixed random MLP, the teacher, makes the labels. The score is the loss beyond its own."""
    teacher = _random_mlp(jax.random.key(99), [FEATURES, 32, outputs], gain=2**0.5)
    test = jax.random.normal(jax.random.key(7), (8192, FEATURES))

    def sample(count: int, seed: int) -> tuple[Array, Array]:
        input_key, label_key = jax.random.split(jax.random.key(1000 + seed))
        inputs = jax.random.normal(input_key, (count, FEATURES))
        return inputs, label(label_key, _mlp(teacher, inputs))

    return Task(
        init=lambda seed: _random_mlp(jax.random.key(seed), [FEATURES, *[64] * layers, outputs]),
        loss_fn=lambda params, batch: loss(_mlp(params, batch[0]), batch[1]).mean(),
        sample=sample,
        score=lambda params: excess(_mlp(params, test), _mlp(teacher, test)).mean(),
        examples=65_536,
        batch_sizes=[16, 32, 64, 128, 256, 512],
    )


def _random_mlp(key: Array, sizes: list[int], gain: float = 1.0) -> list[tuple[Array, Array]]:
    keys = jax.random.split(key, len(sizes))
    return [
        (gain * jax.random.normal(key, (inputs, outputs)) / inputs**0.5, jnp.zeros(outputs))
        for key, inputs, outputs in zip(keys, sizes, sizes[1:], strict=False)
    ]


def _mlp(params: list[tuple[Array, Array]], x: Array) -> Array:
    *hidden, (last_kernel, last_bias) = params
    for kernel, bias in hidden:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ last_kernel + last_bias


TASKS = {"bytes": next_byte, "regression": regression, "classification": classification}
