"""Getting the loss and `stats` to a wrapper inside `optax.MultiSteps`.

`optax.chain` and other combinators hand no extra arguments to a `MultiSteps`, so a `skip_spikes` in
it would never see the loss. They do hand over its state. For the time of one call, the arguments
therefore travel in a parcel with the wrapper's state.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradjax.core.gradient_stats import stats_in
from gradjax.core.states import map_nodes, outermost, read, walk
from gradjax.core.trees import Tree


class Parcel(NamedTuple):
    """A wrapper's state, with extra arguments for its `update`."""

    state: Tree
    extra_args: dict[str, Any]


def through_multi_steps(update: Callable[..., Any]) -> Callable[..., Any]:
    """The `update` of any transform, such that the wrappers in its `MultiSteps` get parcels."""

    def with_parcels(grads: Tree, state: Tree, params: Tree, **extra_args: Any) -> Any:
        hiding = [node for node in walk(read(state)) if node.is_a(optax.MultiStepsState)]
        hidden = outermost(hiding, lambda node: node.rank and node not in hiding)
        receivers = {id(node.source) for node in hidden}
        if not receivers:
            return update(grads, state, params, **extra_args)
        contents = _contents(extra_args)
        state = jax.tree.map(
            lambda node: Parcel(node, contents) if id(node) in receivers else node,
            state,
            is_leaf=lambda node: id(node) in receivers,
        )
        updates, state = update(grads, state, params, **extra_args)
        return updates, map_nodes(lambda parcel: parcel.state, state, Parcel)

    return with_parcels


def _contents(extra_args: dict[str, Any]) -> dict[str, Any]:
    """The arguments that wrappers read, as arrays."""
    stats = stats_in(extra_args)
    if stats is not None:
        stats = stats.replace(carry=None, normalizers=None, earlier_statistics=None, fp8_state=None)
    return jax.tree.map(jnp.asarray, {"value": extra_args.get("value"), "stats": stats})
