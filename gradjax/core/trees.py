"""Which leaves of a tree are gradients, and what they are called."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import GetAttrKey, KeyPath, keystr

Tree: TypeAlias = Any
Path: TypeAlias = tuple[str, ...]
Leaves: TypeAlias = dict[Path, Array]
Scalar: TypeAlias = float | Array

# Flax's fp8 layers keep their scales in this collection, and return new ones as its "gradients".
FP8_COLLECTION = "_overwrite_with_gradient"


def is_inexact(leaf: Any) -> bool:
    """Whether the leaf is a real or complex number, or an array of them."""
    if isinstance(leaf, (jax.Array, np.ndarray, np.generic)):
        return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))
    return isinstance(leaf, (float, complex))


def is_gradient(path: Path, leaf: Any) -> bool:
    """Whether the leaf counts as a gradient. Every other leaf passes through untouched."""
    return is_inexact(leaf) and FP8_COLLECTION not in path


def is_none(node: Any) -> bool:
    """An `is_leaf` under which a missing gradient keeps its place."""
    return node is None


def plain_path(key_path: KeyPath) -> Path:
    """A path that is the same for dicts, dataclasses and Flax's boxed variables."""
    if key_path and key_path[-1] == GetAttrKey("value"):
        key_path = key_path[:-1]
    return tuple(keystr((key,), simple=True) for key in key_path)


def name_of(path: Path) -> str:
    """The path as messages and tables show it."""
    return "/".join(path) or "<root>"


def named_leaves(tree: Tree) -> list[tuple[Path, Any]]:
    """Every leaf with its path, `None` included, so that gradients line up with parameters."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_none)
    return [(plain_path(path), leaf) for path, leaf in leaves]


def gradients(tree: Tree) -> Leaves:
    """The leaves that count as gradients, by path."""
    found: Leaves = {}
    for path, leaf in named_leaves(tree):
        if path in found:
            raise ValueError(
                f"Two leaves have the path '{name_of(path)}'. Give their keys distinct names."
            )
        if is_gradient(path, leaf):
            found[path] = jnp.asarray(leaf)
    return found


def map_gradients(function: Callable[[Path, Array], Any], tree: Tree) -> Tree:
    """Replaces each leaf that counts as a gradient by `function(path, leaf)`."""

    def visit(key_path: KeyPath, leaf: Any) -> Any:
        path = plain_path(key_path)
        return function(path, jnp.asarray(leaf)) if is_gradient(path, leaf) else leaf

    return jax.tree.map_with_path(visit, tree)


def with_leaves(tree: Tree, leaves: Leaves) -> Tree:
    """The tree, with `leaves` in the places that their paths name."""
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(plain_path(path), leaf), tree)


def differentiated(params: Tree) -> Tree:
    """The part of `params` that the gradients mirror: under lookahead, the fast weights."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`optax.apply_updates`, except that a leaf without a gradient stays as it is."""

    def apply(param: Any, update: Any) -> Any:
        moves = is_inexact(param) and is_inexact(update)
        return optax.apply_updates(param, update) if moves else param

    return jax.tree.map(apply, params, updates, is_leaf=is_none)


def encode_names(names: list[str]) -> Array:
    """The names as UTF-8 text, one a line, for a state to carry into its checkpoints."""
    text = "\n".join(name.replace("\n", "\0") for name in names)
    return jnp.array(np.frombuffer(text.encode(), np.uint8))


def decode_names(text: Any) -> list[str]:
    """The names that `encode_names` was given."""
    # Under `vmap` or `pmap`, each member holds the same text.
    lines = np.reshape(text, (-1, np.shape(text)[-1]))[0].tobytes().decode().split("\n")
    return [line.replace("\0", "\n") for line in lines]
