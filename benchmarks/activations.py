"""What `activation_stats` costs, against a forward pass, a gradient and Linen's own way."""

import argparse
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import gradjax
from benchmarks.timing import (
    Contender,
    clock,
    compiled,
    milliseconds,
    race,
    ratio,
    row,
    start_table,
)
from examples import byte_lm

# The width, the layers and the rows of 64 tokens.
SIZES = {"small": (96, 2, 32), "large": (384, 6, 32)}


def report(args: argparse.Namespace) -> None:
    for name, (width, layers, rows) in ({"tiny": (8, 1, 2)} if args.quick else SIZES).items():
        title = f"Activations of the {name} transformer, {layers} layers of width {width}"
        start_table(title, ["", "ms", "time", "compile time", "temporaries"])
        _compare(byte_lm.Transformer(width, layers), np.ones((rows, 65), np.int32), args.rounds)
    start_table("Compiling activation_stats for scanned layers", ["layers", "s", "÷ the first"])
    seconds = {layers: _scanned(layers) for layers in ([2] if args.quick else [4, 64])}
    for layers, own in seconds.items():
        row([str(layers), f"{own:.2f}", f"{own / next(iter(seconds.values())):.2f}"])


def _compare(model: nn.Module, windows: np.ndarray, rounds: int) -> None:
    def loss_fn(params: Any, windows: Array) -> Array:
        return byte_lm.next_byte_loss(model.apply(params, windows[:, :-1]), windows)

    def captured(params: Any, windows: Array) -> Any:
        def is_product(module: nn.Module, _: str) -> bool:
            return isinstance(module, (nn.Dense, nn.DenseGeneral, nn.Embed))

        _, found = model.apply(params, windows[:, :-1], capture_intermediates=is_product)
        return jax.tree.map(lambda x: (jnp.abs(x).max(), jnp.sqrt(jnp.mean(x**2))), found)

    def contender(function: Any) -> Contender:
        first = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, params, windows))
        return compiled(lambda _, *inputs: function(*inputs), first, params, jnp.asarray(windows))

    def ours(backward: bool) -> Any:
        return functools.partial(gradjax.activation_stats(loss_fn, backward=backward), state=None)

    params = jax.jit(model.init)(jax.random.key(0), windows[:, :-1])
    pairs = {
        "backward=False ÷ a forward pass": (ours(False), loss_fn),
        "backward=False ÷ capture_intermediates": (ours(False), captured),
        "both passes ÷ a gradient": (ours(True), jax.grad(loss_fn)),
    }
    for who, functions in pairs.items():
        own, peer = map(contender, functions)
        seconds = race({"own": own, "peer": peer}, rounds)
        costs = (
            own.compile_seconds / peer.compile_seconds,
            own.temporary_bytes / peer.temporary_bytes,
        )
        times = milliseconds(seconds["own"]), ratio(seconds["own"], seconds["peer"])
        row([who, *times, *(f"{cost:.2f}" for cost in costs)])


def _scanned(layers: int) -> float:
    """The seconds of a first call on a model so small that they are all spent compiling."""

    def block(x: Array, weights: dict[str, Array]) -> tuple[Array, None]:
        q, k, v = ((x @ weights[name]).reshape(2, 8, 2, 8) for name in "qkv")
        return x + jax.nn.dot_product_attention(q, k, v).reshape(x.shape) @ weights["o"], None

    stats = gradjax.activation_stats(lambda params, x: jax.lax.scan(block, x, params)[0].mean())
    params = {name: np.zeros((layers, 16, 16), np.float32) for name in "qkvo"}
    jax.clear_caches()
    return clock(Contender(lambda: stats(params, np.ones((2, 8, 16), np.float32), state=None)))
