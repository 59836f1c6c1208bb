"""Keeping batch statistics finite. They can overflow while the gradients do not."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp

from gradjax.core.numerics import float32
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Path, Tree, is_inexact, map_named, named_leaves


def keep_finite(new: Tree, old: Tree, peers: Axes) -> Tree:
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
    is_spoiled = dict(zip(flags, collectives.worst(float32(local), peers) > 0, strict=True))

    def choose(path: Path, after: Any, before: Any) -> Any:
        if not changes(after, before):
            return after
        return jnp.where(is_spoiled[path[:-1]], before, after)

    return map_named(choose, new, old)
