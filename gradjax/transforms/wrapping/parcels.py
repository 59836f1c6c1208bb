"""Reaching a wrapper that an optax combinator hides.

Such a wrapper gets no `Call` from the wrappers further out, and inside `optax.MultiSteps` it may
get no extra arguments either. It does get its state. For the time of one call, what it needs
therefore travels in a parcel with that state.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from gradjax.core.gradient_stats import stats_in
from gradjax.core.states import Node, map_nodes, outermost, read
from gradjax.core.trees import Tree


class Parcel(NamedTuple):
    """A wrapper's state, with extra arguments and the `multiplier` for its `Call`."""

    state: Tree
    extra_args: dict[str, Any]
    multiplier: Array | None


def with_parcels(update: Callable[..., Any], multiplier: Array | None) -> Callable[..., Any]:
    """The `update` of any transform, such that the wrappers in it get what they would miss."""

    def delivering(grads: Tree, state: Tree, params: Tree, **extra_args: Any) -> Any:
        parcels = {}
        for node in outermost(read(state), lambda own: own.rank and not _is_multi_steps(own)):
            misses_arguments = any(map(_is_multi_steps, node.outer))
            if misses_arguments or multiplier is not None:
                arguments = _for_wrappers(extra_args) if misses_arguments else {}
                parcels[id(node.source)] = Parcel(node.source, arguments, multiplier)
        if not parcels:
            return update(grads, state, params, **extra_args)
        state = jax.tree.map(
            lambda x: parcels.get(id(x), x), state, is_leaf=lambda x: id(x) in parcels
        )
        updates, state = update(grads, state, params, **extra_args)
        return updates, map_nodes(lambda parcel: parcel.state, state, Parcel)

    return delivering


def _is_multi_steps(node: Node) -> bool:
    return node.is_a(optax.MultiStepsState)


def _for_wrappers(extra_args: dict[str, Any]) -> dict[str, Any]:
    """The arguments that wrappers read, as arrays."""
    stats = stats_in(extra_args)
    if stats is not None:
        stats = stats.replace(carry=None, normalizers=None, earlier_statistics=None, fp8_state=None)
    return jax.tree.map(jnp.asarray, {"value": extra_args.get("value"), "stats": stats})
