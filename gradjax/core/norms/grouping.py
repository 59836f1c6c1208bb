"""Which leaves may share a kernel, on which platform."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradjax.core.norms.roles import Roles
from gradjax.core.sharding.types import hides_layout, is_whole, varying

# The most leaves in one kernel. XLA stops fusing when a kernel has too many operands.
GROUP_SIZE = 32
# Up to this many values, starting a kernel on a leaf costs a CPU more than reading the leaf.
SMALL_LEAF = 16384


def by_platform(operand: Any, *, cpu: Callable[..., Any], default: Callable[..., Any]) -> Any:
    """Chooses when the program is lowered, so an exported one is right for its target."""
    return lax.platform_dependent(operand, cpu=cpu, default=default)


def chunks(items: list[Any]) -> list[list[Any]]:
    """The items in runs of at most `GROUP_SIZE`."""
    return [items[start : start + GROUP_SIZE] for start in range(0, len(items), GROUP_SIZE)]


def alike(
    leaves: Sequence[Array], largest: float, roles: Roles, traits: Sequence[Hashable] = ()
) -> list[list[int]]:
    """The places of the leaves, in groups that can be combined without moving any of them.

    A leaf of more than `largest` values stays alone. The leaves of a group also agree in their
    `traits`, if those are given.
    """
    members: dict[Any, list[int]] = defaultdict(list)
    for place, leaf in enumerate(leaves):
        role = place if roles is None else roles[place]
        kind = jax.typeof(leaf), role if hides_layout(leaf) else None, traits and traits[place]
        members[place if leaf.size > largest else kind].append(place)
    return [chunk for group in members.values() for chunk in chunks(group)]


class Turns:
    """Makes each stack of small leaves wait for the one before, so that they can share a buffer.

    XLA for CPUs would else fill all stacks at once, which takes a copy of the tree.
    """

    def __init__(self) -> None:
        self._last_result: Array | None = None

    def take(self, function: Callable[[list[Any]], Any], group: list[Any]) -> Any:
        """`function(group)`, for a group of leaves that are `alike`, or of pairs of such leaves."""
        first, *others = group
        leaves = jax.tree.leaves(first)
        is_large = others and len(group) * sum(leaf.size for leaf in leaves) > SMALL_LEAF
        if not is_large or not all(map(is_whole, leaves)):
            return function(group)
        result = function([jax.tree.map(self._after_the_last, first), *others])
        self._last_result = jax.tree.leaves(result)[0]
        return result

    def _after_the_last(self, leaf: Array) -> Array:
        if self._last_result is None or varying(self._last_result) != varying(leaf):
            return leaf
        return jnp.where(false_after(self._last_result), jnp.zeros_like(leaf), leaf)


def false_after(array: Array) -> Array:
    """`False`, in a form that XLA can work out only once it has the array."""
    first = jnp.real(array.ravel()[:1]).astype(jnp.float32)
    return jnp.any((first < 0) & (first > 0))
