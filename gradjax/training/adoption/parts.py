"""A state as a list of parts, each with the arrays of one transform."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import optax

from gradjax.core.optax_states import TRAIN_STATE
from gradjax.core.registry import Kind
from gradjax.core.states import Node, arrays_in, fields_of, read, walk
from gradjax.core.trees import Path, Tree
from gradjax.transforms.noise.estimate import is_steering


class Leaf(NamedTuple):
    """An array, with its path in the whole state."""

    path: Path
    value: Any


@dataclasses.dataclass(eq=False)
class Part:
    """The state of one transform, without the states inside it.

    Attributes:
        leaves: Its arrays, by their paths within it.
        labels: The labels of the partitions that it lies in.
        scope: The parameters of the nearest `optax.masked` around it, as far as they show.
    """

    node: Node
    kind: Kind
    leaves: dict[Path, Leaf]
    labels: Path
    scope: frozenset[Path] | None = None

    @property
    def place(self) -> Path:
        """Its path in the whole state."""
        return self.node.place

    @functools.cached_property
    def parameters(self) -> frozenset[Path]:
        """The paths within those of its fields that are trees."""
        return frozenset(path[1:] for path in self.leaves if path[1:])

    @functools.cached_property
    def settings(self) -> Collection[Path]:
        """The paths of the arrays that come from the program, although the state holds them."""
        return self.kind.settings(self.node.state) if self.kind.cls else ()

    def is_like(self, kind: Kind) -> bool:
        """Whether it can continue a state of that kind."""
        return self.kind.title == kind.title

    def get(self, *path: str) -> Any:
        """The array at a path within it, if there is one."""
        leaf = self.leaves.get(path)
        return None if leaf is None else leaf.value

    def is_essential(self, path: Path) -> bool:
        """Whether the array at `path` is a parameter, a moment or the count of a schedule."""
        if not path or path[0] in self.kind.moments:
            return True
        if self.kind.history is None or path[0] in self.kind.history or path in self.settings:
            return False
        return len(path) > 1 or np.ndim(self.get(*path)) > 0


def parts_of(state: Tree, like: Collection[Part] = ()) -> list[Part]:
    """The parts that hold arrays, outermost first. Plain dicts may stand for those in `like`.

    Only declared fields are searched for further states, so a parameter that is named `mu` or
    `count` is never taken for one.
    """
    if isinstance(state, Mapping) and ("params" in state or "opt_state" in state):
        # A whole checkpoint may be a dict that has only some of a train state's fields.
        state = dict.fromkeys(TRAIN_STATE.marks) | dict(state)
    foreign_fields = {frozenset(part.node.fields) for part in like}
    nodes = read(state, everywhere=False, foreign_fields=foreign_fields)
    parts = {node: Part(node, node.kind, _own_leaves(node), _labels(node)) for node in walk(nodes)}
    for node in parts:
        if node.is_a(optax.MaskedState):
            inside = [parts[inner] for inner in walk(node.inside)]
            scope = frozenset[Path]().union(*(part.parameters for part in inside))
            for part in inside:
                part.scope = scope
    return [part for part in parts.values() if part.leaves]


def _own_leaves(node: Node) -> dict[Path, Leaf]:
    own = {
        name: child
        for name, child in node.fields.items()
        if name not in node.kind.holders or (name in node.kind.parts and fields_of(child) is None)
    }
    found = [pair for name, child in own.items() for pair in arrays_in(child, (name,))]
    found = found if node.fields else list(arrays_in(node.source))
    return {path: Leaf((*node.place, *path), array) for path, array in found}


def _labels(node: Node) -> Path:
    partitions = [outer for outer in node.outer if outer.is_a(optax.PartitionState)]
    labels = tuple(node.place[len(partition.place) + 1] for partition in partitions)
    # The tracker that steers a batch never stands in for one of the user's.
    return (*labels, "steering") if is_steering(node) else labels
