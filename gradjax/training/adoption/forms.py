"""The form of a state's parameters, and building whole trees of that form."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from gradjax.core.sharding.types import as_axes
from gradjax.core.states import arrays_in, fields_of
from gradjax.core.trees import FP8_COLLECTION, Path, Tree, name_of
from gradjax.training.adoption.parts import Leaf, Part, weights_for

# What stands for frozen parameters of which a state shows nothing but a hole.
_HOLE = np.float32(0)


class Form:
    """The whole tree of the parameters, read from them or else from the moments.

    Attributes:
        arrays: An array for each parameter, with its shape and on its devices.
        weights: The parameters themselves, if the state holds them.
        is_partial: Whether there may be frozen parameters that the state does not show.
    """

    def __init__(self, side: str, parts: list[Part]) -> None:
        trees = list(_telling_trees(parts))
        if not trees:
            raise ValueError(
                f"convert needs the form of the {side} parameters, but that state has neither them "
                "nor moments of their form. Pass a dict with the keys 'params' and 'opt_state'."
            )
        part, name = trees[0]
        if part.is_train_state:
            tree = _overlaid([_subtree(part, name)], hole=None)
            self.weights = part.trees[name]
        else:
            tree = _overlaid([_subtree(*own) for own in trees], _HOLE)
            self.weights = weights_for(dict(arrays_in(tree)), part.place, parts)
        self.arrays = dict(arrays_in(tree)) | {path: x.value for path, x in self.weights.items()}
        self.is_partial = part.scope is not None or any(x is _HOLE for x in self.arrays.values())
        self._structure = jax.tree.structure(tree)

    def fits(self, tree: Mapping[Path, Leaf]) -> bool:
        """Whether each array in the tree has the path and the shape of a parameter."""
        shapes = {path: np.shape(self.arrays[path]) for path in tree if path in self.arrays}
        return shapes == {path: np.shape(leaf.value) for path, leaf in tree.items()}

    def fault_of(self, arrays: Mapping[Path, Any]) -> str | None:
        """The first way in which the arrays differ from a whole tree of this form."""
        for path, array in self.arrays.items():
            if array is _HOLE:
                continue
            if path not in arrays:
                return f"no array at '{name_of(path)}'"
            if np.shape(arrays[path]) != np.shape(array):
                return (
                    f"the shape {np.shape(arrays[path])} at '{name_of(path)}', but the fresh state "
                    f"has {np.shape(array)}"
                )
        extra = [path for path in arrays if path not in self.arrays]
        if extra and not self.is_partial:
            return f"an array at '{name_of(extra[0])}', where the fresh parameters have none"
        return None

    def whole(self, arrays: Mapping[Path, Any]) -> Tree:
        """A new tree with these bare arrays, and with zeros for the parameters that have none."""
        leaves = [arrays[p] if p in arrays else full_like(x, 0) for p, x in self.arrays.items()]
        return jax.tree.unflatten(self._structure, leaves)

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
        if part.is_train_state:
            names = [name for name in part.trees if name[0] == "params"]
            yield from ((part, name) for name in names if name[1:] != (FP8_COLLECTION,))
    optimizers = [part for part in parts if not part.is_train_state and not part.is_model]
    # A state whose trees differ in their shapes, as factored moments do, tells nothing.
    for part in sorted(optimizers, key=lambda part: not part.kind.mirrors):
        shapes = [{p: np.shape(x.value) for p, x in tree.items()} for tree in part.trees.values()]
        if all(own == shapes[0] for own in shapes):
            yield from ((part, name) for name in part.trees)


def _subtree(part: Part, name: Path) -> Tree:
    tree = part.node.fields[name[0]]
    return (fields_of(tree) or {})[name[1]] if name[1:] else tree


def _overlaid(trees: list[Tree], hole: Any) -> Tree:
    """One tree of bare arrays, in which each of the trees fills the holes of those before it."""
    filled = [tree for tree in trees if jax.tree.leaves(tree)]
    if not filled:
        return trees[0] if hole is None else hole
    first = filled[0]
    if fields_of(first) is None:
        return jax.tree.leaves(first)[0]
    if isinstance(first, Mapping) and any(tree.keys() != first.keys() for tree in filled):
        # An `nnx.State` leaves its holes out.
        first = jax.tree.map(lambda x: x, first)
        first.update({key: child for tree in filled for key, child in tree.items()})
    fields = [fields_of(tree) or {} for tree in filled]
    children = [
        _overlaid([own.get(name) for own in fields], hole) for name in fields_of(first) or {}
    ]
    structure = jax.tree.structure(first, is_leaf=lambda node: node is not first)
    return jax.tree.unflatten(structure, children)
