"""Assigning Flax's fp8 state when a batch is applied, however many calls the batch takes."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from gradjax.core.fp8 import assigned, in_new_loss_scale, is_scaled, state_leaves
from gradjax.core.gradient_stats import has_no_weight
from gradjax.core.registry import declare
from gradjax.core.states import arrays_in, read, walk
from gradjax.core.trees import Leaves, Scalar, Tree
from gradjax.pipeline.call import Call
from gradjax.pipeline.pipeline import Stages


class PendingFp8State(NamedTuple):
    """The `opt_state` of an fp8 model whose optimizer gathers several calls into a batch.

    Attributes:
        pending_fp8: The largest value of each fp8 leaf over the batch's calls so far.
    """

    pending_fp8: list[Array]
    inner_state: Tree


PENDING_FP8 = declare(
    PendingFp8State, "the fp8 state of the batch that is being gathered", stage="fp8"
)


def start(state: Stages, fp8_state: Leaves) -> Stages:
    """The state, with room for pending values if the optimizer gathers calls."""
    if not fp8_state or not state.open_calls:
        return state
    return state._replace(fp8=PendingFp8State(list(map(jnp.zeros_like, fp8_state.values())), None))


def record(state: Stages, call: Call, old: Leaves, growth: Scalar) -> tuple[Stages, Leaves]:
    """The pipeline's state and the model's fp8 state, once the pipeline has handled `call`.

    `growth` is the factor by which that call changed the loss scale.
    """
    new = call.fp8_state
    is_assigned = state.applied
    if state.fp8:
        is_used = ~state.dropped & ~has_no_weight(call.stats)
        # Scales and largest magnitudes are never negative, so zeros stand for "no call yet".
        new = {
            path: jnp.where(is_used, jnp.maximum(pending, new[path]), pending)
            for path, pending in zip(old, state.fp8.pending_fp8, strict=True)
        }
        is_open = jnp.any(jnp.stack(state.open_calls) > 0)
        is_assigned &= ~is_open
        pending = [jnp.where(is_open, x, 0) for x in in_new_loss_scale(new, growth).values()]
        state = state._replace(fp8=PendingFp8State(pending, None))
    fp8_state = optax.tree.where(is_assigned, assigned(old, new), old)
    return state, in_new_loss_scale(fp8_state, growth)


def scaled_leaves(state: Tree) -> Leaves:
    """The fp8 leaves in any form of a state that follow the loss scale, pending ones included."""
    arrays = dict(arrays_in(state))
    paths = list(filter(is_scaled, arrays))
    for node in walk(read(state)):
        if node.kind is PENDING_FP8 and node.outer:
            indexed = enumerate(state_leaves(node.outer[-1].fields.get("params")))
            paths += [(*node.path, "pending_fp8", str(i)) for i, own in indexed if is_scaled(own)]
    return {path: arrays[path] for path in paths}
