"""Plain sums of squares on one device, arranged as each platform runs them fastest.

A CPU is bound by memory, and reads a large leaf fastest on its own. A GPU is bound by kernel
launches, so there and on a TPU all leaves of one shape share a reduction.
`lax.platform_dependent` chooses when the program is lowered, so an exported one suits its target.
"""

import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradjax.core.norms.grouping import SMALL_LEAF, Roles, Turns, alike, chunks
from gradjax.core.numerics import widen
from gradjax.core.sharding import types
from gradjax.core.trees import Scalar

_BLOCK = 16

# For each leaf, how many of its leading axes count layers. `None` asks for the total alone.
Depths = tuple[int, ...] | None


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def sum_of_squares(leaves: Sequence[Array], depths: Depths, roles: Roles, stored: bool) -> Array:
    """The sum over all leaves, or with `depths` a vector with a sum for each row.

    A row is a whole leaf, or one of the layers that it stacks. A sum is infinite once it passes the
    largest float. `stored` is false for leaves that are computed only to be measured.
    """

    def on_cpu(leaves: Sequence[Array]) -> Array:
        if depths and not stored:
            leaves = list(map(_condensed, leaves, depths))
        return streaming_sums(leaves, depths, roles=roles)

    on_gpu = functools.partial(grouped_sums, depths=depths, roles=roles)
    return lax.platform_dependent(leaves, cpu=on_cpu, default=on_gpu)


def grouped_sums(
    leaves: Sequence[Array], depths: Depths = None, scale: Scalar | None = None, roles: Roles = None
) -> Array:
    """The sums for a GPU: one reduction for each group of leaves that are `alike`."""
    groups = alike(leaves, math.inf, roles)
    if depths is None:
        return _total(leaves, [scale] * len(leaves), groups)
    return _row_sums(leaves, depths, scale, groups)


def streaming_sums(
    leaves: Sequence[Array], depths: Depths = None, scale: Array | None = None, roles: Roles = None
) -> Array:
    """The sums for a CPU: only small leaves share a reduction."""
    groups = alike(leaves, SMALL_LEAF, roles)
    if depths is None:
        scales = [None] * len(leaves) if scale is None else copies_for(leaves, scale)
        return _total([apart(leaf) for leaf in leaves], scales, groups)
    alone = {group[0] for group in groups if len(group) == 1}
    leaves = [apart(leaf) if index in alone else leaf for index, leaf in enumerate(leaves)]
    return _row_sums(leaves, depths, scale, groups, Turns())


def magnitude(leaf: Array) -> Array:
    """A real array in at least float32, with the absolute values of `leaf` up to sign."""
    values = jnp.abs(leaf) if jnp.iscomplexobj(leaf) else widen(leaf)
    if leaf.dtype != jnp.float16:
        return values
    # XLA may drop a cast to float16 that this one undoes, and the overflow with it. It never drops
    # `reduce_precision`, which cannot replace the values because it would lose the smallest ones.
    rounded = lax.reduce_precision(values, exponent_bits=5, mantissa_bits=10)
    return jnp.where(jnp.isinf(rounded), rounded, values)


def squared(leaf: Array, scale: Scalar | None = None) -> Array:
    """`|scale * leaf|²` for each value, in at least float32."""
    values = magnitude(leaf)
    if scale is not None:
        values = values * jnp.asarray(scale, values.dtype)
    if isinstance(scale, float):
        # XLA would rewrite (x k)(x k) as (x x)(k k). It cannot move a constant across a clamp.
        values = jnp.minimum(jnp.abs(values), jnp.finfo(values.dtype).max)
    return values * values


def apart(leaf: Array) -> Array:
    """Keeps XLA for CPUs from sharing the leaf's float32 form, which it would then store."""
    return lax.optimization_barrier(leaf) if leaf.dtype.itemsize < 4 else leaf


def copies_for(leaves: Sequence[Array], factor: Array) -> list[Array]:
    """The factor once for each leaf, such that XLA cannot tell that the copies are equal.

    On a CPU, large leaves of one shape would share the broadcast of a common factor. XLA then
    stores that broadcast, and every reduction has to read it from memory.
    """
    equal = [factor for x in leaves if x.size > SMALL_LEAF]
    copies = iter(lax.platform_dependent(equal, cpu=lax.optimization_barrier, default=list))
    return [next(copies) if x.size > SMALL_LEAF else factor for x in leaves]


def _total(
    leaves: Sequence[Array], scales: Sequence[Scalar | None], groups: list[list[int]]
) -> Array:
    """Adds the squares within each group before it reduces them. A group has one scale."""
    large = []
    small = []
    for group in groups:
        scale = scales[group[0]]
        members = [leaves[place] for place in group]
        if isinstance(scale, float):
            merged = _added_squares(members, None, constant=scale)
        else:
            merged = _added_squares(members, scale)
        if merged.size <= SMALL_LEAF and types.is_whole(leaves[group[0]]):
            small.append(merged.ravel())
        else:
            large.append(merged)
    # Without the abs, XLA would split the sum of a concatenation into one for each piece.
    joined = [jnp.abs(jnp.concatenate(chunk)) for chunk in chunks(small)]
    return jnp.sum(types.stack([jnp.sum(part) for part in large + joined]))


@functools.partial(jax.jit, static_argnames="constant")
def _added_squares(
    leaves: list[Array], scale: Array | None, constant: float | None = None
) -> Array:
    """The leaves' squares, added value by value. The jit lets equal groups share one trace."""
    return functools.reduce(operator.add, [_squared(leaf, scale, constant) for leaf in leaves])


@functools.partial(jax.jit, static_argnums=2)
def _squared(leaf: Array, scale: Array | None, constant: float | None) -> Array:
    return squared(leaf, constant or scale)


def _row_sums(
    leaves: Sequence[Array],
    depths: tuple[int, ...],
    scale: Scalar | None,
    groups: list[list[int]],
    turns: Turns | None = None,
) -> Array:
    """`scale` is one number, or a vector with one for each row."""
    ends = np.cumsum([math.prod(x.shape[:depth]) for x, depth in zip(leaves, depths, strict=True)])
    rows = np.split(np.arange(ends[-1]), ends[:-1])
    sums = []
    summed_rows = []
    for group in groups:
        for depth in dict.fromkeys(depths[place] for place in group):
            members = [place for place in group if depths[place] == depth]
            own_rows = np.concatenate([rows[place] for place in members])
            own_scale = scale[own_rows] if isinstance(scale, Array) else scale
            stack = [leaves[place] for place in members]
            summed = functools.partial(_sums_of_group, depth=depth, scale=own_scale)
            sums.append(turns.take(summed, stack) if turns else summed(stack))
            summed_rows.append(own_rows)
    return jnp.concatenate(sums)[np.argsort(np.concatenate(summed_rows))]


def _condensed(leaf: Array, depth: int) -> Array:
    """A smaller leaf whose rows have the same norms.

    XLA for CPUs hands a plain sum, with all that leads to it, to a library that stores every
    intermediate result. It does not recognize the sum below, and so runs it all as one loop.
    """
    block = math.gcd(math.prod(leaf.shape[depth:]), _BLOCK)
    if leaf.size <= SMALL_LEAF or not types.is_whole(leaf):
        return leaf
    blocks = squared(leaf).reshape(*leaf.shape[:depth], -1, block)
    zero = types.vary(jnp.zeros((), blocks.dtype), types.varying(blocks))
    return jnp.sqrt(lax.reduce(blocks, zero, lambda a, b: jnp.abs(a) + b, (depth + 1,)))


def _sums_of_group(leaves: list[Array], depth: int, scale: Scalar | None) -> Array:
    if len(leaves) == 1:
        values = leaves[0]
    else:
        values = types.stack(leaves)
        depth += 1
    within_row = tuple(range(depth, values.ndim))
    if isinstance(scale, Array):
        scale = jnp.expand_dims(scale.reshape(values.shape[:depth]), within_row)
    return types.unsharded(jnp.sum(squared(values, scale), within_row)).ravel()
