"""The way back for a run that is marked as diverged."""

from typing import Any

import jax.numpy as jnp

from gradjax.core import checks, fp8
from gradjax.core.loss_scale import LossScale, can_diverge, check_above_minimum
from gradjax.core.registry import saved_fields
from gradjax.core.states import find, outermost, read, walk, with_arrays
from gradjax.core.trees import Leaves, Scalar, Tree, shared_depth
from gradjax.pipeline.guard import GuardState
from gradjax.training.fp8_state import scaled_leaves


def reset_guard(state: Tree, *, scale: Scalar | None = None) -> Tree:
    """A copy of `state` that is not marked as diverged.

    It also clears what would set the mark again at once: the streak of dropped steps, and the loss
    scale's note that it reached its minimum. The totals and the record for `explain` stay. For
    NNX, keep the result: `optimizer = reset_guard(optimizer)`. fp8 state has to follow a new
    `scale`, so pass a model that has any too: `model, optimizer = reset_guard((model, optimizer))`.

    Args:
        state: A `TrainState`, an optax state, an `nnx.Optimizer` or any tree that holds one, live
            or restored.
        scale: A new loss scale. One that has fallen to its minimum needs it, or the next overflow
            marks the run again.

    Examples:
        >>> fallen = gradjax.dynamic_loss_scale(2e-4).update(finite=False)
        >>> reset = gradjax.reset_guard(fallen, scale=1024.0)
        >>> bool(fallen.hit_minimum), bool(reset.hit_minimum), float(reset.scale)
        (True, False, 1024.0)
    """
    arrays = {}
    for node in walk(read(state)):
        cleared: dict[str, Any] = {}
        if node.is_a(GuardState):
            cleared = {"diverged": False, "consecutive_skips": 0}
        elif node.is_a(LossScale) and scale is None:
            cleared = {"hit_minimum": False}
        elif node.is_a(LossScale):
            cleared = dict.fromkeys(saved_fields(LossScale), 0) | {"scale": scale}
        for field, value in cleared.items():
            arrays[(*node.path, field)] = jnp.full_like(getattr(node.state, field), value)
    if not arrays:
        raise ValueError(
            "state has no guard to reset. Pass the TrainState, or the state of "
            "gradjax.skip_nonfinite."
        )
    if scale is not None:
        minimums = [loss_scale.min_loss_scale or 0 for loss_scale in find(state, LossScale)]
        if not minimums:
            raise ValueError(
                f"scale={scale!r} was given, but state has no loss scale. To add one, build a "
                "fresh state with loss_scale= and use gradjax.adopt."
            )
        checks.positive("scale", scale)
        check_above_minimum("scale", scale, max(minimums))
        arrays |= _fp8_state_in(scale, state)
    return with_arrays(state, arrays)


def _fp8_state_in(scale: Scalar, state: Tree) -> Leaves:
    """The fp8 leaves that follow a loss scale, each moved out of that of the nearest run."""
    runs = list(outermost(read(state), can_diverge))
    if any(run.is_a(LossScale) for run in runs):
        # The loop keeps a loss scale of its own, which may serve a guard that has none.
        runs = [run for run in runs if find(run.source, LossScale)]
    moved = {}
    for path, leaf in scaled_leaves(state).items():
        depth = max(shared_depth(path, run.path) for run in runs)
        nearest = [run for run in runs if shared_depth(path, run.path) == depth]
        scales = [node.state.scale for node in walk(nearest) if node.is_a(LossScale)]
        if scales and len(nearest) > 1:
            raise ValueError(
                "The fp8 state has to follow the new loss scale, but could belong to several "
                "runs. Reset each run by itself, together with its model."
            )
        if scales:
            moved[path] = fp8.rescaled(leaf, scale / scales[0])
    return moved
