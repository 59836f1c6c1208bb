"""Arithmetic that stays right in half precision, at zero and near the ends of a range."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradjax.core import checks
from gradjax.core.trees import Scalar, Tree

LARGEST_COUNT = 2**31 - 1
LARGEST_FLOAT16 = float(jnp.finfo(jnp.float16).max)
# Stands for "no threshold yet", so that a healthy state holds only finite numbers.
NO_THRESHOLD = float(jnp.finfo(jnp.float32).max)


def widen(leaf: Any) -> Array:
    """The leaf in at least float32."""
    array = jnp.asarray(leaf)
    return array.astype(jnp.float32) if array.dtype.itemsize < 4 else array


def real_dtype(leaves: Iterable[Array]) -> Any:
    """The dtype for real numbers that go with these leaves: float32, unless one has 64 bits."""
    return jnp.float64 if any(jnp.finfo(leaf.dtype).bits > 32 for leaf in leaves) else jnp.float32


def float32(value: Any) -> Array:
    """A number, traced or not, as a float32 array."""
    return jnp.asarray(value, jnp.float32)


def at_least_zero(setting: Scalar) -> Array:
    """A setting in float32. A schedule may take it below 0, where no check can see it."""
    return jnp.maximum(float32(setting), 0.0)


def as_count(limit: Any) -> Any:
    """A limit on an int32 counter. One that is larger than any count becomes the largest."""
    return limit if checks.is_traced(limit) else min(int(limit), LARGEST_COUNT)


def counted(counter: Any, condition: Any) -> Array:
    """The counter plus 1 if `condition` holds. It stops at the largest value of its dtype."""
    dtype = jnp.result_type(counter)
    has_room = counter < np.array(jnp.iinfo(dtype).max, dtype)
    return jnp.where(condition & has_room, counter + 1, counter)


def shown_threshold(threshold: Array) -> Array:
    """A stored threshold as a metric."""
    return jnp.where(threshold >= NO_THRESHOLD, jnp.inf, threshold)


# The jit lets leaves of one shape share one trace.
@jax.jit
def multiply(leaf: Any, *factors: Scalar) -> Array:
    """Multiplies in at least float32 and rounds once, to the leaf's own dtype."""
    product = widen(leaf)
    for factor in factors:
        product = product * jnp.asarray(factor, product.dtype)
    return product.astype(jnp.result_type(leaf))


def divide(numerator: Scalar, denominator: Scalar) -> Array:
    """The quotient, or 0 where the denominator is 0. Its derivative is finite there too."""
    empty = denominator == 0
    return jnp.where(empty, 0.0, numerator / jnp.where(empty, 1.0, denominator))


def root(value: Array, order: Scalar = 2) -> Array:
    """The root of a sum of powers, with a finite derivative at 0."""
    safe = jnp.where(value == 0, 1.0, value)
    is_square = isinstance(order, (int, float)) and order == 2
    return jnp.where(value == 0, 0.0, jnp.sqrt(safe) if is_square else safe ** (1 / order))


def forgotten(decay: Scalar, steps: Scalar = 1.0) -> Array:
    """`1 - decay**steps`, without the cancellation that float32 suffers for a decay near 1."""
    if checks.is_traced(decay):
        log_decay: Scalar = jnp.log(float32(decay))
    else:
        log_decay = math.log(decay) if decay > 0 else -math.inf
    return -jnp.expm1(float32(steps) * log_decay)


def all_finite(tree: Tree) -> Array:
    """Whether a small tree of statistics holds no NaN and no infinity."""
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool).all()
