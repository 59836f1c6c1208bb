"""Options that are given for each leaf or subtree of the gradients.

They are matched to leaves by path, so one option serves dicts, NNX states and trees that
`optax.masked` has thinned out.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import optax

from gradjax.core.trees import Path, Tree, name_of, named_leaves

UNGROUPED = "all"


@dataclasses.dataclass(frozen=True)
class Prefix:
    """A prefix tree, flattened so that it is hashable and matches by path."""

    argument: str
    entries: tuple[tuple[Path, Any], ...]

    @classmethod
    def of(
        cls, argument: str, tree: Tree, is_leaf: Callable[[Any], bool] | None = None
    ) -> "Prefix":
        """Flattens `tree`, the value of the option called `argument`."""
        entries = named_leaves(tree, lambda node: node is None or bool(is_leaf and is_leaf(node)))
        return cls(argument, tuple(entries))

    def per_leaf(self, tree: Tree) -> dict[Path, Any]:
        """The entry that covers each leaf of `tree`."""
        entries = dict(self.entries)
        values = {}
        used = set()
        holes = set()
        for path, leaf in named_leaves(tree, _is_hole):
            owner = next((start for start in _starts(path) if start in entries), None)
            used.add(owner)
            if _is_hole(leaf):
                holes.add(path)
            elif owner is None:
                raise ValueError(
                    f"{self.argument} has no entry for the leaf '{name_of(path)}'. Give it the "
                    "structure of the gradients, or one entry for a whole subtree."
                )
            else:
                values[path] = entries[owner]
        for path, value in self.entries:
            is_masked_out = not holes.isdisjoint(_starts(path))
            if path and value is not None and path not in used and not is_masked_out:
                raise ValueError(
                    f"{self.argument} has an entry for '{name_of(path)}', but the gradients have "
                    "no such leaf. Remove the entry or correct its name."
                )
        return values


def is_function(option: Any) -> bool:
    """Tells a function from a tree that can be called, such as an Equinox module."""
    return callable(option) and jax.tree_util.all_leaves([option])


def per_leaf(argument: str, option: Any, tree: Tree) -> dict[Path, Any]:
    """Each leaf's value of an option: a prefix tree, or a function from `tree` to one."""
    return Prefix.of(argument, option(tree) if is_function(option) else option).per_leaf(tree)


def marks_per_leaf(argument: str, option: Any, tree: Tree) -> dict[Path, Any]:
    """`per_leaf` for an option that marks some leaves, and may leave the others out."""
    entries = Prefix.of(argument, option(tree) if is_function(option) else option).entries
    return Prefix(argument, (((), None), *entries)).per_leaf(tree)


def group_name(label: Any) -> str:
    """A label of the option `groups` as text. Leaves without one form one group."""
    return UNGROUPED if label is None else str(label)


def _is_hole(node: Any) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)


def _starts(path: Path) -> list[Path]:
    """The path and all that it starts with, longest first."""
    return [path[:length] for length in range(len(path), -1, -1)]
