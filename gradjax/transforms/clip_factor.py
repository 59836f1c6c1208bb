"""The factor by which a clip multiplies gradients, and how it is applied."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradjax.core.numerics import multiply
from gradjax.core.trees import Scalar, Tree, map_gradients

_HUGE = 2.0**64


class ClipFactor(NamedTuple):
    """A factor in two parts, because one below the smallest float32 would flush to zero.

    Attributes:
        coarse: A power of two, which is 1 unless the norm is huge.
        fine: The rest.
    """

    coarse: Array
    fine: Array

    @property
    def value(self) -> Array:
        """The whole factor, for reports."""
        return (self.coarse * self.fine).astype(jnp.float32)

    def apply(self, tree: Tree) -> Tree:
        """Scales every gradient of `tree`."""
        # Told that nothing changes, a compiled loop over a donated leaf writes nothing.
        idle = (self.coarse == 1) & (self.fine == 1)
        return map_gradients(lambda _, leaf: _scaled(leaf, self, idle), tree)


def clip_factor(limit: Scalar, norm: Array, eps: Scalar = 0.0) -> ClipFactor:
    """`min(1, limit / (norm + eps))`, and NaN for a norm that is not finite.

    A schedule can take `limit` or `eps` below 0. They then count as 0, so that no gradient is
    reversed.
    """
    limit = jnp.maximum(jnp.asarray(limit, norm.dtype), 0)
    eps = jnp.maximum(jnp.asarray(eps, norm.dtype), 0)
    return _quotient_up_to_one(limit, norm + eps)


@jax.jit
def _scaled(leaf: Array, factor: ClipFactor, idle: Array) -> Array:
    """The jit lets leaves of one shape share one trace."""
    if leaf.dtype != jnp.bfloat16:
        return _product(leaf, factor, idle)
    return lax.platform_dependent(leaf, factor, idle, cpu=_bfloat16_product, default=_product)


def _product(leaf: Array, factor: ClipFactor, idle: Array) -> Array:
    return jnp.where(idle, leaf, multiply(leaf, factor.coarse, factor.fine))


@jax.custom_jvp
def _bfloat16_product(leaf: Array, factor: ClipFactor, idle: Array) -> Array:
    """The same bits as `_product`, for a CPU. XLA casts bfloat16 more slowly than these shifts."""
    bits = lax.bitcast_convert_type(leaf, jnp.uint16)
    wide = lax.bitcast_convert_type(bits.astype(jnp.uint32) << 16, jnp.float32)
    product = multiply(wide, factor.coarse, factor.fine)
    exact = lax.bitcast_convert_type(product, jnp.uint32)
    # A tie goes to the even neighbour. Rounding could turn a NaN into a number.
    half = jnp.where(jnp.isnan(product), 0, 0x7FFF + ((exact >> 16) & 1))
    rounded = ((exact + half) >> 16).astype(jnp.uint16)
    return lax.bitcast_convert_type(jnp.where(idle, bits, rounded), jnp.bfloat16)


_bfloat16_product.defjvp(functools.partial(jax.jvp, _product))


def _quotient_up_to_one(limit: Array, norm: Array) -> ClipFactor:
    within = (norm <= limit) | (limit == jnp.inf)
    huge = jnp.where(~within & (norm > _HUGE), _HUGE, jnp.ones_like(norm))
    # Selecting both sides of the quotient keeps its derivative finite at 0 and with no limit.
    numerator = jnp.where(within, 1.0, jnp.where(jnp.isfinite(norm), limit, jnp.nan))
    denominator = jnp.where(within, 1.0, norm / huge)
    # XLA stores a quotient, but would repeat a final select for every value of a leaf.
    return ClipFactor(coarse=1 / huge, fine=numerator / denominator)
