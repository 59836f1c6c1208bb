"""Reaching a wrapper that an optax combinator hides.

Such a wrapper gets no `Call` from the wrappers further out, and inside `optax.MultiSteps` it may
get no extra arguments either. It does get its state. For the time of one call, what it needs
therefore travels in a parcel with that state.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradjax.core import checks
from gradjax.core.gradient_stats import stats_in
from gradjax.core.states import Node, map_nodes, outermost, read, walk
from gradjax.core.trees import Tree
from gradjax.transforms.wrapping.agreement import given_losses
from gradjax.transforms.wrapping.call import BatchFacts
from gradjax.transforms.wrapping.iterates import warning_of_own_iterates


class Parcel(NamedTuple):
    """A wrapper's state, with extra arguments and the `batch` for its `Call`."""

    state: Tree
    extra_args: dict[str, Any]
    batch: BatchFacts


def with_parcels(update: Callable[..., Any], batch: BatchFacts) -> Callable[..., Any]:
    """The `update` of any transform, such that the wrappers in it get what they would miss."""

    def delivering(grads: Tree, state: Tree, params: Tree, **extra_args: Any) -> Any:
        nodes = read(state)
        if extra_args.get("flush") is not None and any(map(_is_multi_steps, walk(nodes))):
            warnings.warn(
                "optax.MultiSteps ignores flush=, so its batch runs on into the next epoch. Use "
                "gradjax.accumulate(tx, every) in its place.",
                stacklevel=2,
            )
        parcels = {}
        for node in outermost(nodes, lambda own: own.rank and not _is_multi_steps(own)):
            misses_arguments = any(map(_is_multi_steps, node.outer))
            if misses_arguments or jax.tree.leaves(batch):
                arguments = _for_wrappers(extra_args, state) if misses_arguments else {}
                parcels[id(node.source)] = Parcel(node.source, arguments, batch)
        if parcels:
            state = jax.tree.map(
                lambda x: parcels.get(id(x), x), state, is_leaf=lambda x: id(x) in parcels
            )
            updates, state = update(grads, state, params, **extra_args)
            return updates, map_nodes(lambda parcel: parcel.state, state, Parcel)
        if checks.is_traced(batch.multiplier):
            return warning_of_own_iterates(lambda w: update(grads, state, w, **extra_args), params)
        return update(grads, state, params, **extra_args)

    return delivering


def _is_multi_steps(node: Node) -> bool:
    return node.is_a(optax.MultiStepsState)


def _for_wrappers(extra_args: dict[str, Any], state: Tree) -> dict[str, Any]:
    """The arguments that wrappers read, as arrays."""
    stats = stats_in(extra_args)
    if stats is not None:
        stats = stats.replace(carry=None, normalizers=None, earlier_statistics=None, fp8_state=None)
    return jax.tree.map(jnp.asarray, given_losses(extra_args, state) | {"stats": stats})
