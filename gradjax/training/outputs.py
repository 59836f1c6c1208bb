"""What `loss_fn` returns, and how that is merged over microbatches and replicas."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradjax.core import checks
from gradjax.core.numerics import float32, widen
from gradjax.core.prefix import Prefix
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Path, Tree, is_inexact, is_key, map_named, name_of, named_leaves

_MERGED = ("mean", "sum", "max")
_LOCAL = ("stack", "concat")


def given(**keywords: Any) -> dict[str, Any]:
    """Those keywords for `loss_fn` that are not `None`."""
    return {name: value for name, value in keywords.items() if value is not None}


def unpack(output: Any, has_aux: bool, has_carry: bool) -> tuple[Array, Tree, Tree]:
    """The loss in at least float32, the aux and the carry."""
    names = ["loss"] + ["aux"] * has_aux + ["carry"] * has_carry
    parts = output if isinstance(output, (tuple, list)) else (output,)
    if len(parts) != len(names):
        raise ValueError(
            f"loss_fn returned {len(parts)} values, but must return ({', '.join(names)}). "
            "has_aux=True adds aux, and carry= adds the new carry, last."
        )
    loss = parts[0]
    if not is_inexact(loss) or jnp.ndim(loss) or jnp.iscomplexobj(loss):
        got = jax.typeof(loss) if isinstance(loss, Array) else repr(loss)
        raise ValueError(
            f"loss_fn must return a real floating-point scalar, got {got}. Return the mean over "
            "the examples."
        )
    return widen(loss), parts[1] if has_aux else None, parts[-1] if has_carry else None


def aux_reductions(aux_reduce: Tree) -> Prefix:
    """Checks `aux_reduce`."""
    prefix = Prefix.of("aux_reduce", aux_reduce)
    for _, how in prefix.entries:
        checks.one_of("aux_reduce", how, _MERGED + _LOCAL)
    return prefix


def weighted_sum(values: Array, shares: Array, axes: Axes) -> Array:
    """Sums over the first dimension and `axes`. A share of 0 hides its value, even a NaN."""
    shares = jnp.expand_dims(shares, range(1, values.ndim))
    weighted = values * shares.astype(values.dtype)
    terms = jnp.where(shares != 0, weighted, jnp.zeros((), values.dtype))
    return collectives.psum(jnp.sum(terms, 0), axes)


def largest(values: Array, is_used: Array, axes: Axes) -> Array:
    """The maximum over the first dimension and `axes` of the used values. NaN stays NaN."""
    if values.dtype == bool:
        return largest(values.astype(jnp.int32), is_used, axes) > 0
    is_used = jnp.expand_dims(is_used, range(1, values.ndim))
    lowest = -jnp.inf if is_inexact(values) else jnp.iinfo(values.dtype).min
    local = jnp.max(jnp.where(is_used, values, lowest), 0)
    if not axes or not is_inexact(values):
        return collectives.pmax(local, axes)
    has_nan = collectives.pmax(jnp.isnan(local).astype(jnp.int32), axes) > 0
    return jnp.where(has_nan, jnp.nan, collectives.pmax(local, axes))


def reduce_aux(
    aux: Tree,
    reductions: Prefix | None,
    shares: Array,
    axes: Axes,
    example_shapes: list[tuple[int, ...]],
) -> tuple[Tree, Tree]:
    """Two trees with `None` in each other's places: the merged leaves, and the local ones.

    Args:
        aux: With a first axis of microbatches.
        reductions: How to reduce each leaf, if the caller has said so.
        shares: Each microbatch's share of the batch's weight.
        axes: The axes that hold the replicas.
        example_shapes: The shapes of one microbatch's leaves.
    """
    ways = (reductions or aux_reductions("mean")).per_leaf(aux)
    rows = {shape[0] for shape in example_shapes if shape}
    # Logits may have their examples and positions flattened into one axis.
    tokens = {shape[0] * shape[1] for shape in example_shapes if len(shape) > 1}
    is_cut = len(shares) * collectives.size(axes) > 1

    def merge(path: Path, values: Array) -> Array | None:
        if ways[path] in _LOCAL:
            return None
        values = widen(values) if is_inexact(values) else values
        if ways[path] == "max":
            # If every weight is 0, the maximum is over all microbatches.
            is_used = (shares != 0) | (collectives.psum(jnp.sum(shares), axes) == 0)
            return largest(values, is_used, axes)
        if ways[path] == "sum":
            values = values.astype(int) if values.dtype == bool else values
            return weighted_sum(values, shares != 0, axes)
        if not is_inexact(values):
            raise ValueError(
                f"The aux leaf '{name_of(path)}' is {values.dtype}, which has no mean. Cast it to "
                "a float, or give it 'sum', 'max' or 'stack' in aux_reduce, which may be a tree."
            )
        has_rows = values.ndim > 1 and values.shape[1] in rows
        has_tokens = values.ndim > 2 and values.shape[1] in tokens
        if is_cut and reductions is None and (has_rows or has_tokens):
            raise ValueError(
                f"The aux leaf '{name_of(path)}' seems to have one row for each example, and a "
                "mean would average the rows of different examples. Give it 'concat' in "
                "aux_reduce, which may be a tree, or 'mean' if the mean is what you want."
            )
        return weighted_sum(values, shares, axes)

    def keep(path: Path, values: Array) -> Array | None:
        if ways[path] != "concat":
            return values if ways[path] == "stack" else None
        if values.ndim < 2 or (len(values) > 1 and values.shape[1] not in rows):
            raise ValueError(
                f"aux_reduce='concat' needs one row for each example, but the aux leaf "
                f"'{name_of(path)}' has the shape {values.shape[1:]} in a microbatch. Return it "
                "with the examples on its first axis, or use 'stack'."
            )
        # This undoes the strided cut into microbatches.
        return jax.lax.collapse(jnp.swapaxes(values, 0, 1), 0, 2)

    return map_named(merge, aux), map_named(keep, aux)


def merge_carry(new: Tree, old: Tree, share: Array, axes: Axes) -> Tree:
    """One carry from those of all replicas: the weighted mean of floats, the largest of the rest.

    A leaf that came in varying over an axis belongs to each device there, and stays its own.
    """

    def merge(after: Array, before: Any) -> Array:
        shared = types.without(axes, types.varying(before))
        if not shared:
            return after
        if is_key(after):
            key_data = collectives.pmax(jax.random.key_data(after), shared)
            return jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(after))
        if not is_inexact(after):
            return largest(after[None], jnp.ones(1, bool), shared)
        # Measured from one replica's value, a value that all of them have comes out exactly.
        origin = collectives.pmax(jnp.where(share != 0, widen(after).real, -jnp.inf), shared)
        origin = jnp.where(jnp.isfinite(origin), origin, 0)
        total = collectives.psum(share, shared)
        change = weighted_sum((widen(after) - origin)[None], (share / total)[None], shared)
        return jnp.where(total == 0, before, (origin + change).astype(after.dtype))

    return jax.tree.map(merge, new, old)


def keep_finite(new: Tree, old: Tree, axes: Axes) -> Tree:
    """`new`, except in the modules where a value has stopped being finite, which stay as in `old`.

    A running average would never recover from such a value. The whole module stays, because the
    batch that made its variance infinite has also made its mean huge.
    """

    def changes(after: Any, before: Any) -> bool:
        return is_inexact(after) and after is not before

    flags = defaultdict(list)
    for (path, after), before in zip(
        named_leaves(new, is_leaf=None), jax.tree.leaves(old), strict=True
    ):
        if changes(after, before):
            flags[path[:-1]].append((jnp.isfinite(before) & ~jnp.isfinite(after)).any())
    if not flags:
        return new
    local = types.stack([types.stack(own).any() for own in flags.values()])
    is_nonfinite = dict(zip(flags, collectives.worst(float32(local), axes) > 0, strict=True))

    def choose(path: Path, after: Any, before: Any) -> Any:
        if not changes(after, before):
            return after
        return jnp.where(is_nonfinite[path[:-1]], before, after)

    return map_named(choose, new, old)
