"""Which leaves may share a kernel.

Leaves can share a kernel only if they are split alike, or XLA would first move them between
devices. On an Auto axis nothing says how a leaf is split until the program is compiled. But a model
repeats its blocks, and the rule that shards `blocks/0/mlp/kernel` shards `blocks/1/mlp/kernel` too.
Those two leaves have the same role. A wrong guess costs time, and never changes a result.
"""

import string
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from gradjax.core.sharding.types import hides_layout, is_whole, varying
from gradjax.core.trees import Leaves, Path

# The most leaves in one kernel. XLA stops fusing when a kernel has too many operands.
GROUP_SIZE = 32
# Up to this many values, starting a kernel on a leaf costs a CPU more than reading the leaf.
SMALL_LEAF = 16384

# For each leaf, a number that leaves of one role share. Without roles, each leaf has its own.
Roles: TypeAlias = tuple[int, ...] | None


def roles_of(leaves: Leaves) -> Roles:
    """The roles of the leaves, in their order. Only leaves on an Auto axis need any."""
    if not any(map(hides_layout, leaves.values())):
        return None
    blocks = _repeated_blocks(leaves)
    numbers: dict[tuple[Path, Path], int] = {}

    def role(path: Path) -> tuple[Path, Path]:
        outermost = next((module for module in _modules(path) if module in blocks), None)
        return (path, ()) if outermost is None else (_unnumbered(outermost), path[len(outermost) :])

    return tuple(numbers.setdefault(role(path), len(numbers)) for path in leaves)


def _repeated_blocks(leaves: Leaves) -> set[Path]:
    """The modules whose names differ from another's only by a number at the end.

    A module with a single matrix is no block: tensor parallelism splits such layers by columns and
    by rows in turn.
    """
    matrices: Counter[Path] = Counter()
    siblings = defaultdict(set)
    for path, leaf in leaves.items():
        for module in _modules(path):
            matrices[module] += leaf.ndim > 1
            siblings[_unnumbered(module)].add(module)
    repeated = [module for group in siblings.values() if len(group) > 1 for module in group]
    return {module for module in repeated if matrices[module] != 1}


def _modules(path: Path) -> list[Path]:
    """The modules that hold the leaf, outermost first."""
    return [path[:length] for length in range(1, len(path))]


def _unnumbered(module: Path) -> Path:
    return (*module[:-1], module[-1].rstrip(string.digits))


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
