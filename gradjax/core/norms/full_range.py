"""From plain sums of squares to norms that are right wherever the norm is a normal float.

Squares leave the range of a float long before the norm does. A sum that has left it is taken again
on values multiplied by a power of two. A CPU branches for free, so it goes back only when it must.
On GPUs, a branch that holds a collective makes every step wait for the host. Accelerators have
arithmetic to spare, so they take the rescaled sums in the same pass.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradjax.core import checks
from gradjax.core.norms import squares
from gradjax.core.norms.grouping import Roles
from gradjax.core.norms.squares import Depths, grouped_sums, streaming_sums
from gradjax.core.numerics import divide, multiply, real_dtype, root, widen
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Scalar

Dimensions = tuple[int, ...]


@functools.partial(jax.jit, static_argnums=(2, 3))
@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def norms_from(plain: Array, leaves: Sequence[Array], depths: Depths, roles: Roles) -> Array:
    """The norm of all leaves, or with `depths` that of each row, given their `plain` sums."""

    def on_gpu(leaves: Sequence[Array]) -> Array:
        return one_pass_root(plain, lambda scale: grouped_sums(leaves, depths, scale, roles))

    def on_cpu(leaves: Sequence[Array]) -> Array:
        return branching_root(plain, lambda scale: streaming_sums(leaves, depths, scale, roles))

    return lax.platform_dependent(leaves, cpu=on_cpu, default=on_gpu)


@norms_from.__wrapped__.defjvp  # type: ignore[attr-defined]
def _norms_jvp(depths: Depths, roles: Roles, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The slope is `Σ x / norm · dx`, in which nothing is squared."""
    plain, leaves = primals
    norms = norms_from(plain, leaves, depths, roles)
    inverses = divide(1.0, norms)
    slopes = []
    start = 0
    for place, (leaf, tangent) in enumerate(zip(leaves, tangents[1], strict=True)):
        layers = () if depths is None else leaf.shape[: depths[place]]
        within_row = tuple(range(len(layers), leaf.ndim))
        end = start + math.prod(layers)
        inverse = inverses if depths is None else inverses[start:end].reshape(layers)
        direction = multiply(widen(leaf), jnp.expand_dims(inverse, within_row))
        products = jnp.real(jnp.conj(direction) * widen(tangent))
        slopes.append(types.unsharded(jnp.sum(products, within_row)).ravel())
        start = end
    by_row = jnp.concatenate(slopes)
    return norms, jnp.sum(by_row) if depths is None else by_row


def branching_root(plain: Array, rescaled_sums: Callable[[Array], Array]) -> Array:
    """Reads the leaves a second time only if some squares overflowed or underflowed."""
    scale = _scale_for(plain)
    has_left_range = _for_any_member(jnp.any(scale != 1))
    sums = types.cond(has_left_range, lambda: rescaled_sums(scale), lambda: plain)
    return jnp.sqrt(sums) / scale


def one_pass_root(plain: Array, rescaled_sums: Callable[[float], Array]) -> Array:
    """Takes the sums at two more scales, and keeps the ones that stayed in range."""
    scale = _scale_for(plain)
    step = _step(plain.dtype)
    rescaled = jnp.where(scale < 1, rescaled_sums(1 / step), rescaled_sums(step))
    return jnp.sqrt(jnp.where(scale == 1, plain, rescaled)) / scale


@functools.partial(jax.jit, static_argnums=1)
def unit_norms(leaves: Sequence[Array], dimensions: Dimensions) -> list[Array]:
    """The norms over `dimensions`, which stay with size 1, of two or more stacks of one shape."""
    return lax.platform_dependent(
        leaves,
        cpu=lambda leaves: branching_unit_norms(leaves, dimensions),
        default=lambda leaves: one_pass_unit_norms(leaves, dimensions),
    )


def branching_unit_norms(leaves: Sequence[Array], dimensions: Dimensions) -> list[Array]:
    """Reads the leaves a second time only if the squares of some unit overflowed."""
    plain = [_unit_sums(squares.apart(leaf), dimensions) for leaf in leaves]
    overflowed = functools.reduce(operator.or_, [jnp.isinf(sums).any() for sums in plain])

    def in_range() -> list[Array]:
        scales = squares.copies_for(leaves, jnp.asarray(1 / _step(plain[0].dtype), plain[0].dtype))
        return [
            _in_range(sums, _unit_sums(leaf, dimensions, scale))
            for sums, leaf, scale in zip(plain, leaves, scales, strict=True)
        ]

    if any(map(types.is_visibly_split, leaves)):
        # For other leaves a `vmap` is faster without the branch, as both sums share one pass.
        overflowed = _for_any_member(overflowed)
    return types.cond(overflowed, in_range, lambda: [root(sums) for sums in plain])


def one_pass_unit_norms(leaves: Sequence[Array], dimensions: Dimensions) -> list[Array]:
    """Takes each unit's sum at two scales, and keeps the one that stayed in range."""
    dtype = real_dtype(leaves)
    # XLA fuses both sums with a concatenation. Given a plain array, it stores the squares.
    joined = jnp.concatenate([squares.magnitude(leaf).astype(dtype) for leaf in leaves])
    plain = _unit_sums(joined, dimensions)
    shrunk = _unit_sums(joined, dimensions, 1 / _step(dtype))
    return jnp.split(_in_range(plain, shrunk), len(leaves))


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


@jax.custom_batching.custom_vmap
def _for_any_member(flag: Array) -> Array:
    """The flag, or under `vmap` whether it holds for any member.

    With a flag for each member, `vmap` would always run both sides of the branch. It would also
    fail on leaves that an Explicit axis splits.
    """
    return flag


_for_any_member.def_vmap(lambda size, is_batched, flags: (_for_any_member(jnp.any(flags)), False))


def _in_range(plain: Array, shrunk: Array) -> Array:
    """The norms, from the plain sums and from those of the values divided by `_step`."""
    overflowed = jnp.isinf(plain)
    step = jnp.where(overflowed, _step(plain.dtype), jnp.ones_like(plain))
    return root(jnp.where(overflowed, shrunk, plain)) * step


def _unit_sums(leaf: Array, dimensions: Dimensions, scale: Scalar | None = None) -> Array:
    return jnp.sum(squares.squared(leaf, scale), dimensions, keepdims=True)


def _step(dtype: Any) -> float:
    """2**86 in float32: it brings a sum of up to 2**40 squares into range from either end."""
    return 2.0 ** (2 * int(jnp.finfo(dtype).maxexp) // 3 + 1)


def _scale_for(plain: Array) -> Array:
    """What to multiply the leaves by, given their plain sum of squares."""
    step = _step(plain.dtype)
    # Below the root of the smallest float, the squares that flushed to zero could matter.
    underflowed = plain < float(jnp.finfo(plain.dtype).tiny) ** 0.5
    return jnp.where(jnp.isinf(plain), 1 / step, jnp.where(underflowed, step, jnp.ones_like(plain)))
