"""Rounding float32 to the values of bfloat16 and float16, and stepping parameters of those dtypes.

The functions that round take and return float32, and none casts to 16 bits and back. XLA is allowed
to remove such a pair of casts, and the rounding with it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradjax.core.numerics import widen
from gradjax.core.trees import Leaves, Tree, gradients, has_16_bits, with_leaves

# A bfloat16 is the upper half of a float32.
_HALF = 16
_EXPONENT = 0x7F800000


def leaves_in_16_bits(params: Tree) -> Leaves:
    """The 16-bit parameters, by path."""
    return {path: leaf for path, leaf in gradients(params).items() if has_16_bits(leaf)}


def in_float32(params: Tree) -> Tree:
    """The parameters, with the 16-bit ones cast to float32."""
    return with_leaves(params, {path: widen(x) for path, x in leaves_in_16_bits(params).items()})


def after_updates(weights: Leaves, updates: Tree) -> Leaves:
    """The exact next value of each of these float32 weights that has an update."""
    return {p: weights[p] + widen(x) for p, x in gradients(updates).items() if p in weights}


@jax.jit
def update_to(new: Array, weight: Array) -> Array:
    """The float32 update that leads from a 16-bit weight exactly to its rounded `new` value."""
    # An infinite parameter that stays as it is must not turn into NaN.
    return jnp.where(new == widen(weight), 0.0, new - widen(weight))


def nearest(x: Array, dtype: Any) -> Array:
    """The nearest value of `dtype`, as a cast gives it."""
    if dtype == jnp.bfloat16:
        return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    gap = _float16_gap(x)
    return jnp.where(jnp.isfinite(x), jnp.round(x / gap) * gap, x)


@functools.partial(jax.jit, static_argnums=1)
def at_random(x: Array, dtype: Any, noise: Array) -> Array:
    """One of the two neighbours in `dtype`, the nearer one the likelier, so that the mean is `x`.

    `noise` is 32 random bits for each value. A value just above the largest rounds down to it.
    """
    largest = float(jnp.finfo(dtype).max)
    if dtype == jnp.bfloat16:
        # With noise, the bits of a NaN or of the largest values would carry over into others.
        return _upper_half(_bits(x) + jnp.where(abs(x) < largest, noise >> _HALF, 0))
    gap = _float16_gap(x)
    below = jnp.floor(x / gap)
    chance = (noise >> 8).astype(jnp.float32) * 2.0**-24
    rounded = jnp.where(chance < x / gap - below, below + 1, below) * gap
    return jnp.where(abs(x) < 2.0**16, jnp.clip(rounded, -largest, largest), x)


def remainder_dtype(dtype: Any) -> Any:
    """The dtype in which `split` gives the remainder."""
    return jnp.int16 if dtype == jnp.bfloat16 else jnp.float32


def split(x: Array, dtype: Any) -> tuple[Array, Array]:
    """A nearest value of `dtype`, and a remainder from which `join` gives `x` back exactly.

    The remainder is measured in the gaps between values near `x`. It therefore stays small beside
    whatever value it is joined with, even one that was changed from outside.
    """
    if dtype == jnp.bfloat16:
        rounded = _upper_half(_bits(x) + (1 << (_HALF - 1)))
        remainder = _bits(x).astype(jnp.int16)
    else:
        rounded = nearest(x, dtype)
        remainder = (x - rounded) / _float16_gap(rounded)
    is_finite = jnp.isfinite(x)
    return jnp.where(is_finite, rounded, x), jnp.where(is_finite, remainder, 0)


def join(rounded: Array, remainder: Array) -> Array:
    """The inverse of `split`."""
    if remainder.dtype == jnp.int16:
        bits = _bits(rounded) + remainder.astype(jnp.int32).astype(jnp.uint32)
        # Below zero and beyond infinity, the bits would be those of a NaN.
        has_neighbours = (rounded != 0) & jnp.isfinite(rounded)
        return jnp.where(has_neighbours, lax.bitcast_convert_type(bits, jnp.float32), rounded)
    return jnp.where(jnp.isfinite(rounded), rounded + remainder * _float16_gap(rounded), rounded)


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def _upper_half(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits >> _HALF << _HALF, jnp.float32)


def _float16_gap(x: Array) -> Array:
    """The distance between the values of float16 around `x`."""
    power_of_two = lax.bitcast_convert_type(_bits(x) & _EXPONENT, jnp.float32)
    return jnp.maximum(power_of_two, float(jnp.finfo(jnp.float16).tiny)) * 2.0**-10
