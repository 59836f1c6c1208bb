"""Which leaves of a tree are gradients, and what they are called."""

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.core import meta
from jax import Array
from jax.tree_util import GetAttrKey, keystr

Tree: TypeAlias = Any
Path: TypeAlias = tuple[str, ...]
Leaves: TypeAlias = dict[Path, Array]
Scalar: TypeAlias = float | Array
IsLeaf: TypeAlias = Callable[[Any], bool] | None

# Flax's fp8 layers keep their scales in this collection, and return new ones as its "gradients".
# In NNX, the type of their variables has this name.
FP8_COLLECTION = "_overwrite_with_gradient"

_MOST_NAMES = 6


def is_inexact(leaf: Any) -> bool:
    """Whether the leaf is a real or complex number, or an array of them."""
    if isinstance(leaf, (jax.Array, np.ndarray, np.generic)):
        return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))
    return isinstance(leaf, (float, complex))


def is_gradient(path: Path, leaf: Any) -> bool:
    """Whether the leaf counts as a gradient. Every other leaf passes through untouched."""
    return is_inexact(leaf) and FP8_COLLECTION not in path


def is_key(leaf: Any) -> bool:
    """Whether the leaf is an array of typed random keys."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def has_16_bits(leaf: Any) -> bool:
    """Whether the leaf is an array of bfloat16 or float16."""
    return getattr(leaf, "dtype", None) in (jnp.bfloat16, jnp.float16)


def is_none(node: Any) -> bool:
    """An `is_leaf` under which a missing gradient keeps its place."""
    return node is None


def nnx_classes(*names: str) -> tuple[type, ...]:
    """Those classes of `flax.nnx`, or none if it is not loaded. No value can then be of them.

    NNX is often the last part of Flax to work on a new JAX, so only `gradjax.nnx` imports it.
    """
    nnx = sys.modules.get("flax.nnx")
    return tuple(getattr(nnx, name) for name in names) if nnx else ()


@functools.lru_cache
def is_nnx_class(cls: Any, *names: str) -> bool:
    """Whether the class is one of those. The cache saves the slow test of their metaclasses."""
    return issubclass(cls, nnx_classes(*names))


def is_fp8_variable(node: Any) -> bool:
    """Whether the node is an NNX variable that holds the state of an fp8 layer."""
    return _is_box(node) and any(cls.__name__ == FP8_COLLECTION for cls in type(node).__mro__)


def shared_depth(first: Path, second: Path) -> int:
    """The number of names with which both paths start."""
    return len(list(itertools.takewhile(bool, map(operator.eq, first, second))))


def endings(path: Path) -> list[Path]:
    """The path and all that it ends with. A model may lie anywhere in the tree that holds it."""
    return [path[start:] for start in range(len(path) + 1)]


def name_of(path: Path) -> str:
    """The path as messages and tables show it."""
    return "/".join(path) or "<root>"


def some_of(names: Iterable[str]) -> str:
    """The first few names, and the number of the others."""
    listed = list(names)
    more = f" and {len(listed) - _MOST_NAMES} more" if len(listed) > _MOST_NAMES else ""
    return ", ".join(listed[:_MOST_NAMES]) + more


def named_leaves(tree: Tree, is_leaf: IsLeaf = is_none) -> list[tuple[Path, Any]]:
    """Every leaf with its path, `None` included, so that gradients line up with parameters.

    A path is the same for dicts, dataclasses and Flax's boxed variables. That of an NNX variable
    with fp8 state ends in `FP8_COLLECTION`, so that it is told from a gradient as in Linen.
    """

    def stops(node: Any) -> bool:
        return node is not tree if _is_box(node) else bool(is_leaf and is_leaf(node))

    found = []
    for key_path, node in jax.tree.leaves_with_path(tree, is_leaf=stops):
        path = tuple(keystr((key,), simple=True) for key in key_path[_is_box(tree) :])
        if _is_box(node):
            mark = (FP8_COLLECTION,) if is_fp8_variable(node) else ()
            found += [(path + inner + mark, leaf) for inner, leaf in named_leaves(node, is_leaf)]
        else:
            found.append((path, node))
    return found


def map_named(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """`jax.tree.map`, where `function` first gets the path that `named_leaves` gives."""
    paths = (path for path, _ in named_leaves(tree, is_leaf=None))
    return jax.tree.map(lambda *leaves: function(next(paths), *leaves), tree, *others)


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

    def visit(path: Path, leaf: Any) -> Any:
        return function(path, jnp.asarray(leaf)) if is_gradient(path, leaf) else leaf

    return map_named(visit, tree)


def with_leaves(tree: Tree, leaves: Leaves) -> Tree:
    """The tree, with `leaves` in the places that their paths name."""
    return map_named(leaves.get, tree)


def differentiated(params: Tree) -> Tree:
    """The part of `params` that the gradients mirror: under lookahead, the fast weights."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`optax.apply_updates`, except that a leaf without a gradient stays as it is."""

    def apply(param: Any, update: Any) -> Any:
        moves = is_inexact(param) and is_inexact(update)
        return optax.apply_updates(param, update) if moves else param

    # Updates may be wider than their parameters, which strict promotion would refuse.
    with jax.numpy_dtype_promotion("standard"):
        return jax.tree.map(apply, params, updates, is_leaf=is_none)


def saved_paths(tree: Tree) -> dict[Path, Path]:
    """For each leaf's path, the one that goes into the names which a state saves.

    The saved format leaves out every last attribute that is named `value`, and not only that of a
    box. A checkpoint would not load into a state whose text had another length.
    """
    key_paths = [key_path for key_path, _ in jax.tree.leaves_with_path(tree, is_leaf=is_none)]
    kept = [keys[:-1] if keys[-1:] == (GetAttrKey("value"),) else keys for keys in key_paths]
    saved = [tuple(keystr((key,), simple=True) for key in keys) for keys in kept]
    return dict(zip((path for path, _ in named_leaves(tree)), saved, strict=True))


def encode_names(names: list[str]) -> Array:
    """The names as UTF-8 text, one a line, for a state to carry into its checkpoints."""
    # Orbax refuses an array of size 0.
    text = "\n".join(name.replace("\n", "\0") for name in names) or "\n"
    return jnp.array(np.frombuffer(text.encode(), np.uint8))


def decode_names(text: Any) -> list[str]:
    """The names that `encode_names` was given."""
    # Under `vmap` or `pmap`, each member holds the same text.
    lines = np.reshape(text, (-1, np.shape(text)[-1]))[0].tobytes().decode().split("\n")
    return [line.replace("\0", "\n") for line in lines]


def _is_box(node: Any) -> bool:
    cls: Any = type(node)
    return is_nnx_class(cls, "Variable") or meta.AxisMetadata in cls.__mro__
