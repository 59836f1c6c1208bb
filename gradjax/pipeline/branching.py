"""Branching on a decision, so that no large leaf is copied or selected."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from gradjax.core import checks
from gradjax.core.norms.grouping import false_after
from gradjax.core.sharding import types
from gradjax.core.trees import Path, Tree, is_inexact, map_named, name_of, named_leaves

# Returns the shapes and dtypes of what the other branch would have given.
Shapes = Callable[[], Tree]


def branch(condition: Any, taken: Callable[[], Tree], otherwise: Callable[[Shapes], Tree]) -> Tree:
    """`lax.cond`, with the second result typed like the first over the axes of a `shard_map`."""
    if not checks.is_traced(condition):
        return taken() if condition else otherwise(lambda: jax.eval_shape(taken))
    traced = traced_once(lambda: types.vary(taken(), types.varying(condition)))
    shapes = jax.eval_shape(traced)

    def typed_otherwise() -> Tree:
        result = otherwise(lambda: shapes)
        return jax.tree.map(lambda x, shape: types.vary(x, types.varying(shape)), result, shapes)

    def chosen(new: Array, old: Array) -> Array:
        first, second = jax.device_put((new, old), jax.memory.Space.Device)
        return types.stored_like(jnp.where(condition, first, second), new)

    # XLA for GPUs cannot compile a branch whose results lie in the host's memory.
    if any(kind.memory_space != jax.memory.Space.Device for kind in traced.trace().jaxpr.out_avals):
        return jax.tree.map(chosen, traced(), typed_otherwise())
    return types.cond(condition, traced, typed_otherwise)


def branch_to_read(
    condition: Any,
    read: Callable[[], Tree],
    otherwise: Callable[[Shapes], Tree],
    has_collective: bool,
) -> Tree:
    """`branch` for work that writes nothing, and so may be done in vain.

    On GPUs a branch that holds a collective leaves the CUDA graph, and then every step waits for
    the host. So there such work is always done.
    """
    if not has_collective or not checks.is_traced(condition):
        return branch(condition, read, otherwise)
    read = traced_once(read)

    def always() -> Tree:
        return optax.tree.where(condition, read(), otherwise(lambda: jax.eval_shape(read)))

    when_needed = functools.partial(branch, condition, read, otherwise)
    return lax.platform_dependent(cuda=always, rocm=always, default=when_needed)


def traced_once(function: Callable[[], Tree]) -> Any:
    """The function, such that all its calls in one program share a trace."""
    return jax.jit(function, inline=True)


def zeros(shapes: Shapes) -> Tree:
    """An `otherwise` for results that are small, or that nobody reads."""
    return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes())


def waiting_for(result: Array, condition: Any) -> Array:
    """The same condition, in a form that XLA can work out only once it has that result.

    A branch that overwrites a leaf must be known to come after every branch that reads it, or XLA
    copies the leaf. It forgets an `optimization_barrier` before it decides that.
    """
    return condition & ~false_after(result)


def conform(new: Tree, old: Tree, subject: str) -> Tree:
    """Gives `new` the types of `old`, because either one may be the state after a step."""
    if jax.tree.structure(new) != jax.tree.structure(old):  # type: ignore[operator]
        odd = dict(named_leaves(new)).keys() ^ dict(named_leaves(old)).keys()
        where = f" at '{name_of(min(odd))}'" if odd else ""
        raise ValueError(
            f"{subject} changes its structure{where}. A step may have to keep the old value, so "
            "start it with the containers and leaves that it will have later."
        )

    def cast(path: Path, after: Any, before: Any) -> Any:
        if after is before:
            return after
        after = jnp.asarray(after)
        before = jnp.asarray(before)
        becomes_inexact = is_inexact(after) and not is_inexact(before)
        if after.shape != before.shape or becomes_inexact:
            raise ValueError(
                f"{subject} changes from {jax.typeof(before)} to {jax.typeof(after)} at "
                f"'{name_of(path)}'. Start it with the shape and dtype that it will "
                "have later."
            )
        if after.dtype != before.dtype:
            after = after.astype(before.dtype)
        return types.vary(types.sharded_like(after, before), types.varying(before))

    return map_named(cast, new, old)


def select(condition: Any, new: Tree, old: Tree) -> Tree:
    """`optax.tree.where`, except that a leaf which is the same on both sides is not touched."""
    if condition is np.True_:
        return new
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)
