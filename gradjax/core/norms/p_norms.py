"""Norms of any order, and the norm of a whole from the norms of its parts."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from gradjax.core import checks
from gradjax.core.numerics import float32, root
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Scalar, Tree


def by_order(order: Scalar, euclidean: Callable[[], Tree], other: Callable[[Scalar], Tree]) -> Tree:
    """`euclidean()` if the order is 2, else `other(order)`."""
    if not checks.is_traced(order):
        return euclidean() if order == 2 else other(float(order))
    # optax.inject_hyperparams traces even a default ord.
    case = jnp.where(order == 2, 0, jnp.where(order == math.inf, 1, 2))
    finite = jnp.where(order == math.inf, 1.0, float32(order))
    return lax.switch(case, [euclidean, lambda: other(math.inf), lambda: other(finite)])


def combine(norms: Sequence[Array], order: Scalar = 2, axes: Axes = ()) -> Array:
    """The norm of a whole, elementwise, from the norms of its parts here and along `axes`."""
    if not norms:
        return jnp.zeros((), jnp.float32)
    if len(norms) == 1 and not axes:
        return norms[0]
    return p_norm(types.stack(norms), order, (0,), axes)


def p_norm(values: Array, order: Scalar, dimensions: tuple[int, ...], axes: Axes = ()) -> Array:
    """The norm of non-negative values, measured against the largest so that no power overflows."""
    largest = jnp.max(values, dimensions, initial=0)
    top = collectives.pmax(largest, axes)
    if not checks.is_traced(order) and order == math.inf:
        # A maximum may drop a NaN, and over devices it has no derivative. The sum restores both.
        leads = jnp.where(largest >= top, 1.0, 0.0)
        excess = jnp.where(jnp.isfinite(top), (largest - top) * leads, 0.0)
        excess = jnp.where(jnp.isnan(values).any(dimensions), jnp.nan, excess)
        return top + collectives.psum(excess, axes) / collectives.psum(leads, axes)
    tiny = float(jnp.finfo(values.dtype).tiny)
    unit = jnp.clip(top, tiny, 1 / tiny)
    powers = (values / jnp.expand_dims(unit, dimensions)) ** order
    return unit * root(collectives.psum(jnp.sum(powers, dimensions), axes), order)
