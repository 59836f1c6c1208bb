"""The form of a state's parameters, and building whole trees of that form."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import NamedSharding, PartitionSpec

from gradjax.core.optax_states import TRAIN_STATE
from gradjax.core.sharding.types import as_axes
from gradjax.core.states import fields_of
from gradjax.core.trees import FP8_COLLECTION, Path, Tree
from gradjax.training.adoption.parts import Leaf, Part, weights_for


@dataclasses.dataclass(frozen=True)
class Form:
    """The whole tree of the parameters, as far as a state shows it.

    Attributes:
        arrays: An array for each parameter, with its shape and on its devices.
        unknown: The frozen parameters of which the state has nothing but a hole. Each has a scalar.
        weights: The parameters themselves, if the state holds them.
        structure: The tree's containers, whose leaves are in the order of `arrays`.
    """

    arrays: dict[Path, Any]
    unknown: frozenset[Path]
    weights: dict[Path, Leaf]
    structure: Any

    @classmethod
    def of(cls, side: str, parts: list[Part]) -> "Form":
        """Reads it from the parameters, or else from the moments. `side` names the state."""
        trees = list(_telling_trees(parts))
        if not trees:
            raise ValueError(
                f"convert needs the form of the {side} parameters, but that state has neither "
                "them nor moments of their form. Pass a dict with the keys 'params' and 'opt_state'."
            )
        part, name = trees[0]
        if part.is_like(TRAIN_STATE):
            trees, holes, weights = trees[:1], [], part.trees[name]
        else:
            holes = [p for own, n in trees if own.scope is not None for p in _slots(own, n, True)]
            paths = holes + [path for own, name in trees for path in own.trees[name]]
            weights = weights_for(paths, part.place, parts)
        known = {
            p: x for own, name in reversed(trees) for p, x in own.trees[name].items()
        } | weights
        paths, structure = _skeleton(trees, {*known, *holes})
        arrays = {path: known[path].value if path in known else np.float32(0) for path in paths}
        return cls(arrays, frozenset(arrays.keys() - known.keys()), weights, structure)

    def fits(self, tree: Mapping[Path, Leaf]) -> bool:
        """Whether each array in the tree has the path and the shape of a parameter."""
        shapes = {path: np.shape(self.arrays[path]) for path in tree if path in self.arrays}
        return shapes == {path: np.shape(leaf.value) for path, leaf in tree.items()}

    def whole(self, arrays: Mapping[Path, Any]) -> Tree:
        """A new tree with these bare arrays, and with zeros for the parameters that have none."""
        leaves = [arrays[p] if p in arrays else full_like(x, 0) for p, x in self.arrays.items()]
        return jax.tree.unflatten(self.structure, leaves)

    def beside(self, array: Any) -> Any:
        """The array on the mesh of these parameters, still split wherever that mesh allows it."""
        mesh = self._mesh
        if mesh is None or not getattr(array, "committed", False):
            return array

        def can_split(axes: Any, size: int) -> bool:
            sizes = [mesh.shape.get(axis) for axis in as_axes(axes)]
            return None not in sizes and size % math.prod(sizes) == 0

        spec = zip(getattr(array.sharding, "spec", ()), array.shape, strict=False)
        kept = [axes if can_split(axes, size) else None for axes, size in spec]
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*kept)))

    @functools.cached_property
    def _mesh(self) -> Any:
        shardings = [getattr(array, "sharding", None) for array in self.arrays.values()]
        return next((own.mesh for own in shardings if isinstance(own, NamedSharding)), None)


def full_like(array: Any, value: float) -> Any:
    """A float32 array of one value, with the shape of `array` and where that lies."""
    if isinstance(array, jax.Array):
        return jnp.full_like(array, value, jnp.float32)
    return np.broadcast_to(np.float32(value), np.shape(array))


def _telling_trees(parts: list[Part]) -> Iterator[tuple[Part, Path]]:
    """The trees that have the form of the parameters, the surest first."""
    for part in parts:
        if part.is_like(TRAIN_STATE):
            names = [name for name in part.trees if name[0] == "params"]
            yield from ((part, name) for name in names if name[1:] != (FP8_COLLECTION,))
    optimizers = [part for part in parts if not part.is_like(TRAIN_STATE) and not part.is_model]
    # A state whose trees differ in their shapes, as factored moments do, tells nothing.
    for part in sorted(optimizers, key=lambda part: not part.kind.mirrors):
        shapes = [{p: np.shape(x.value) for p, x in tree.items()} for tree in part.trees.values()]
        if all(own == shapes[0] for own in shapes):
            yield from ((part, name) for name in part.trees)


def _skeleton(trees: list[tuple[Part, Path]], paths: set[Path]) -> tuple[list[Path], Any]:
    """The paths in their order, and the containers of the first tree that has a place for each."""
    for part, name in trees:
        for with_holes in (False, True):
            slots = _slots(part, name, with_holes)
            if set(slots) == paths:
                return list(slots), _structure(_subtree(part, name), with_holes)
    # A restored checkpoint may have left its holes out.
    nested = traverse_util.unflatten_dict({path: "/".join(path) for path in paths})
    return sorted(paths), jax.tree.structure(nested)


def _subtree(part: Part, name: Path) -> Tree:
    tree = part.node.fields[name[0]]
    return (fields_of(tree) or {})[name[1]] if name[1:] else tree


def _slots(part: Part, name: Path, with_holes: bool) -> list[Path]:
    """The paths of a tree's arrays, and perhaps of its holes, in the order of its leaves."""

    def visit(tree: Tree, path: Path) -> Iterator[Path]:
        if _is_slot(tree, with_holes):
            yield path
        else:
            for own, child in (fields_of(tree) or {}).items():
                yield from visit(child, (*path, own))

    return list(visit(_subtree(part, name), ()))


def _structure(tree: Tree, with_holes: bool) -> Any:
    return jax.tree.structure(tree, is_leaf=lambda node: _is_slot(node, with_holes))


def _is_slot(tree: Tree, with_holes: bool) -> bool:
    """Whether the node is an array or a hole, bare or in one of Flax's boxes."""
    fields = fields_of(tree)
    if fields is not None and list(fields) == ["value"]:
        return with_holes and fields_of(fields["value"]) == {}
    return fields is None or (with_holes and not fields)
