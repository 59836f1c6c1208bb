"""Taking the leaves out of a tree that may hold NNX objects, and putting others in."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import jax
from jax.tree_util import GetAttrKey, keystr

from gradjax.core.trees import Path, Tree, is_nnx_class, named_leaves

_OBJECTS = ("Pytree", "Variable")


class Flat:
    """A tree as its `leaves`: first the plain ones, and then those of its NNX objects."""

    def __init__(self, tree: Tree) -> None:
        items, structure = jax.tree.flatten(tree, is_leaf=_is_object)
        classes: Any = set(map(type, items))
        of_nnx = {cls for cls in classes if is_nnx_class(cls, *_OBJECTS)}
        self.objects = {place: item for place, item in enumerate(items) if type(item) in of_nnx}
        self._places = [place for place in range(len(items)) if place not in self.objects]
        # One split of all objects keeps the variables that they share.
        parts: Any = _nnx().split(self.objects) if self.objects else (None, None)
        self._graph, self._state = parts
        variables, state_structure = jax.tree.flatten(self._state)
        self.structure: Any = structure, state_structure
        self.leaves = [items[place] for place in self._places] + variables

    @functools.cached_property
    def paths(self) -> list[Path]:
        """The path of each leaf, without the key that leads into an NNX variable."""
        numbered = self.structure[0].unflatten(range(self.structure[0].num_leaves))
        outer = [path for path, _ in named_leaves(numbered, is_leaf=None)]
        paths = [outer[place] for place in self._places]
        for (first, *keys), _ in jax.tree.leaves_with_path(self._state):
            inner = [keystr((key,), simple=True) for key in keys if key != GetAttrKey("value")]
            paths.append((*outer[first.key], *inner))
        return paths

    def rebuilt(self, leaves: Sequence[Any], in_place: bool = False) -> Tree:
        """The tree around other leaves. Its NNX objects are copies, or are changed `in_place`."""
        objects = self.objects
        state = self.structure[1].unflatten(leaves[len(self._places) :])
        if objects and in_place:
            _nnx().update(objects, state)
        elif objects:
            objects = _nnx().merge(self._graph, state, copy=True)
        items = dict(zip(self._places, leaves, strict=False)) | objects
        return self.structure[0].unflatten(items[place] for place in sorted(items))


def nnx_objects(tree: Tree) -> Tree:
    """The tree with `None` in place of every leaf that is no NNX object."""
    return jax.tree.map(lambda x: x if _is_object(x) else None, tree, is_leaf=_is_object)


def _is_object(node: Any) -> bool:
    cls: Any = type(node)
    return is_nnx_class(cls, *_OBJECTS)


def _nnx() -> Any:
    """Flax's NNX, which a program with its objects has loaded."""
    return sys.modules["flax.nnx"]
