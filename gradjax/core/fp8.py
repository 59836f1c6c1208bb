"""Telling Flax's fp8 state, which travels among the gradients, from what is trained."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from gradjax.core import trees
from gradjax.core.numerics import multiply
from gradjax.core.states import unbox
from gradjax.core.trees import FP8_COLLECTION, Leaves, Path, Scalar, Tree, with_leaves

_SCALES = {"input_scale", "kernel_scale", "output_grad_scale"}


def state_leaves(tree: Tree) -> Leaves:
    """The scales and histories of all fp8 layers, by path."""
    leaves = trees.named_leaves(tree)
    return {p: jnp.asarray(leaf) for p, leaf in leaves if FP8_COLLECTION in p and leaf is not None}


def trained_part(tree: Tree) -> Tree:
    """What the optimizer sees. As in Flax, that is `tree["params"]` beside the fp8 collection."""
    return tree["params"] if _is_flax_pair(tree) else tree


def joined(like: Tree, trained: Tree, state: Leaves) -> Tree:
    """The tree of the form of `like` that has these two parts."""
    if not _is_flax_pair(like):
        return with_leaves(trained, state) if state else trained
    whole = {FP8_COLLECTION: like[FP8_COLLECTION], "params": trained}
    return with_leaves(type(like)(whole), state)


def assigned(old: Leaves, new: Leaves) -> Leaves:
    """The new fp8 state, except for the layers that no gradient has reached.

    Their "gradients" are zeros, and with a scale of 0 they would give only zeros or NaN from then
    on. That scale is how they are found. It broadcasts against its history, even in a stack.
    """

    def leaf(path: Path) -> Array:
        scale = tuple(name.replace("_amax_history", "_scale") for name in path)
        if _SCALES.isdisjoint(scale) or scale not in new:
            return new[path]
        return jnp.where(new[scale] == 0, old[path], new[path])

    return old | {path: leaf(path) for path in new}


def is_scaled(path: Path) -> bool:
    """Whether the leaf is about a layer's output gradient, and so measured under the loss scale."""
    return any(name in ("output_grad_scale", "output_grad_amax_history") for name in path)


def in_new_loss_scale(state: Leaves, factor: Scalar) -> Leaves:
    """The fp8 state once the loss scale has been multiplied by `factor`.

    Left in the old scale, it would cut off the gradients after the scale has grown.
    """
    return {path: rescaled(x, factor) if is_scaled(path) else x for path, x in state.items()}


def rescaled(leaf: Array, factor: Scalar) -> Array:
    """One such leaf. Under `vmap`, `factor` has a value for each member."""
    return multiply(leaf, jnp.expand_dims(factor, range(jnp.ndim(factor), jnp.ndim(leaf))))


def check_flax_form(params: Tree) -> None:
    """Raises if `params` holds fp8 state anywhere but where a train state can assign it."""
    misplaced = list(state_leaves(trained_part(params)))
    if misplaced:
        raise ValueError(
            f"params has fp8 state at '{trees.name_of(misplaced[0])}'. Pass a dict with just the "
            f"two keys 'params' and '{FP8_COLLECTION}', and keep other collections in fields."
        )


def refuse(tree: Tree, transform: str) -> None:
    """Raises if a transform, which can only return updates to add, is given fp8 state.

    NNX variables pass, because `gradjax.nnx.apply_gradients` keeps them from the transform.
    """
    if state_leaves(unbox(tree)):
        raise ValueError(
            f"{transform} was given Flax's fp8 collection '{FP8_COLLECTION}'. Its values must be "
            "assigned, and an update that is added cannot carry them. Use gradjax.TrainState."
        )


def _is_flax_pair(tree: Tree) -> bool:
    return isinstance(tree, Mapping) and set(tree) == {"params", FP8_COLLECTION}
