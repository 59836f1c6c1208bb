"""The encoder of T5 version 1.1 and Flan-T5 in plain JAX, and the loading of published weights."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from safetensors import safe_open

EPSILON = 1e-6
MAX_DISTANCE = 128
PUBLISHED_NAMES = {
    "attention_norm": "0.layer_norm",
    "q": "0.SelfAttention.q",
    "k": "0.SelfAttention.k",
    "v": "0.SelfAttention.v",
    "o": "0.SelfAttention.o",
    "feed_forward_norm": "1.layer_norm",
    "wi_0": "1.DenseReluDense.wi_0",
    "wi_1": "1.DenseReluDense.wi_1",
    "wo": "1.DenseReluDense.wo",
}
Params = dict[str, Any]


def load(path: Path) -> Params:
    """The encoder's float32 parameters from `model.safetensors`, with its blocks stacked."""
    with safe_open(path, "numpy") as file:
        count = sum(name.startswith("encoder.") and ".wo." in name for name in list(file.keys()))

        def stacked(name: str) -> Array:
            names = [f"encoder.block.{block}.layer.{name}.weight" for block in range(count)]
            return jnp.asarray(np.stack([file.get_tensor(name).T for name in names]))

        bias = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        return {
            "embedding": jnp.asarray(file.get_tensor("shared.weight")),
            "position_bias": jnp.asarray(file.get_tensor(bias)),
            "blocks": {own: stacked(name) for own, name in PUBLISHED_NAMES.items()},
            "final_norm": jnp.asarray(file.get_tensor("encoder.final_layer_norm.weight")),
        }


def encode(params: Params, tokens: Array, dtype: Any, stream_dtype: Any) -> Array:
    """The encoder's output in `dtype`. The token 0 is padding.

    The residual stream, and the product with `wo` that is added to it, are in `stream_dtype`.
    """
    buckets = _buckets(tokens.shape[1], len(params["position_bias"]))
    bias = params["position_bias"][buckets].transpose(2, 0, 1).astype(dtype)
    bias = jnp.where(tokens[:, None, None, :] != 0, bias, -jnp.inf)

    @jax.checkpoint
    def block(x: Array, weights: Params) -> tuple[Array, None]:
        half = jax.tree.map(lambda weight: weight.astype(dtype), weights)
        x += _attention(_rms_norm(x, half["attention_norm"]), half, bias)
        normed = _rms_norm(x, half["feed_forward_norm"])
        hidden = jax.nn.gelu(normed @ half["wi_0"]) * (normed @ half["wi_1"])
        x += hidden.astype(stream_dtype) @ weights["wo"].astype(stream_dtype)
        return x, None

    x = jnp.take(params["embedding"], tokens, axis=0).astype(stream_dtype)
    x, _ = jax.lax.scan(block, x, params["blocks"])
    return _rms_norm(x, params["final_norm"].astype(dtype))


def _rms_norm(x: Array, scale: Array) -> Array:
    x = x.astype(jnp.float32)
    normed = x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + EPSILON)
    return normed.astype(scale.dtype) * scale


def _attention(x: Array, weights: Params, bias: Array) -> Array:
    """T5 does not divide its scores by the root of a head's size."""
    heads = bias.shape[1]
    query, key, value = ((x @ weights[name]).reshape(*x.shape[:2], heads, -1) for name in "qkv")
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) + bias
    shares = jax.nn.softmax(scores.astype(jnp.float32)).astype(x.dtype)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", shares, value)
    return mixed.reshape(*x.shape[:2], -1) @ weights["o"]


def _buckets(length: int, count: int) -> np.ndarray:
    """Half of the buckets are for each direction, and half of those for one near distance each."""
    offsets = np.arange(length) - np.arange(length)[:, None]
    distances = np.abs(offsets)
    near = count // 4
    growth = np.log2(np.maximum(distances, near) / near) / np.log2(MAX_DISTANCE / near)
    far = np.minimum(near + (growth * near).astype(int), 2 * near - 1)
    return np.where(distances < near, distances, far) + 2 * near * (offsets > 0)
