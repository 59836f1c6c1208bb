"""Assigning Flax's fp8 state when a batch is applied, however many calls the batch takes."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from gradjax.core.decision import Decision
from gradjax.core.fp8 import assigned, in_new_loss_scale, is_scaled, state_leaves
from gradjax.core.gradient_stats import GradientStats, has_no_weight
from gradjax.core.registry import Flow, declare
from gradjax.core.states import arrays_in, read, walk
from gradjax.core.trees import Leaves, Scalar, Tree


class PendingFp8State(NamedTuple):
    """The `opt_state` of an fp8 model whose optimizer gathers several calls into a batch.

    Attributes:
        pending_fp8: The largest value of each fp8 leaf over the batch's calls so far.
    """

    pending_fp8: list[Array]
    inner_state: Tree


PENDING_FP8 = declare(
    PendingFp8State,
    "the fp8 state of the batch that is being gathered",
    inner=("inner_state",),
    flow=Flow.WRAPS,
    open_batch=("pending_fp8",),
)


def with_room(tx_state: Tree, fp8_state: Leaves) -> Tree:
    """The `opt_state` of a train state: that of `tx`, with room for pending values if needed."""
    if not fp8_state or not _open_calls(tx_state):
        return tx_state
    return PendingFp8State([jnp.zeros_like(leaf) for leaf in fp8_state.values()], tx_state)


def state_of_tx(opt_state: Tree) -> Tree:
    """The inverse of `with_room`."""
    return opt_state.inner_state if isinstance(opt_state, PendingFp8State) else opt_state


def after_call(
    old: Leaves,
    new: Leaves,
    opt_state: Tree,
    tx_state: Tree,
    decision: Decision,
    stats: GradientStats | None,
    growth: Scalar,
) -> tuple[Leaves, Tree]:
    """The fp8 state and the `opt_state` after a call that brought `new` and left `tx_state`.

    `growth` is the factor by which that call changed the loss scale.
    """

    def if_applied(values: Leaves) -> Leaves:
        state = optax.tree.where(decision.applied, assigned(old, values), old)
        return in_new_loss_scale(state, growth)

    if not isinstance(opt_state, PendingFp8State):
        return if_applied(new), tx_state
    is_used = ~decision.dropped & ~has_no_weight(stats)
    # Scales and largest magnitudes are never negative, so zeros stand for "no call yet".
    largest = {
        path: jnp.where(is_used, jnp.maximum(pending, new[path]), pending)
        for path, pending in zip(old, opt_state.pending_fp8, strict=True)
    }
    had_calls = jnp.stack(_open_calls(opt_state)) > 0
    has_calls = jnp.stack(_open_calls(tx_state)) > 0
    # There is one maximum for all levels of nested batches, so a dropped batch clears all of it.
    lost_batch = decision.dropped & jnp.any(had_calls & ~has_calls)
    is_open = has_calls.any() & ~lost_batch
    pending = [jnp.where(is_open, x, 0) for x in in_new_loss_scale(largest, growth).values()]
    return if_applied(largest), PendingFp8State(pending, tx_state)


def scaled_leaves(state: Tree) -> Leaves:
    """The fp8 leaves in any form of a state that follow the loss scale, pending ones included."""
    arrays = dict(arrays_in(state))
    paths = list(filter(is_scaled, arrays))
    for node in walk(read(state)):
        if node.kind is PENDING_FP8 and node.outer:
            places = enumerate(state_leaves(node.outer[-1].fields.get("params")))
            paths += [(*node.place, "pending_fp8", str(i)) for i, own in places if is_scaled(own)]
    return {path: arrays[path] for path in paths}


def _open_calls(state: Tree) -> list[Array]:
    """For each wrapper that gathers calls, how many it holds."""
    return [node.kind.gathered(node.state)[0] for node in walk(read(state)) if node.kind.gathered]
