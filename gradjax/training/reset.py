"""The way back for a run that is marked as diverged."""

import jax.numpy as jnp

from gradjax.core import checks, fp8
from gradjax.core.loss_scale import LossScale
from gradjax.core.states import find, read, walk, with_arrays
from gradjax.core.trees import Scalar, Tree, with_leaves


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
    arrays = {
        (*node.place, field): jnp.full_like(getattr(node.state, field), value)
        for node in walk(read(state))
        if node.kind.reset
        for field, value in node.kind.reset(node.state, scale).items()
    }
    if not arrays:
        raise ValueError(
            "state has no guard to reset. Pass the TrainState, or the state of "
            "gradjax.skip_nonfinite."
        )
    reset = with_arrays(state, arrays)
    if scale is None:
        return reset
    loss_scales = find(state, LossScale)
    _check_scale(scale, loss_scales)
    if len(loss_scales) > 1:
        return reset
    growth = scale / jnp.max(loss_scales[0].scale)
    return with_leaves(reset, fp8.in_new_loss_scale(fp8.state_leaves(reset), growth))


def _check_scale(scale: Scalar, loss_scales: list[LossScale]) -> None:
    if not loss_scales:
        raise ValueError(
            f"scale={scale!r} was given, but state has no loss scale. To add one, build a fresh "
            "state with loss_scale= and use gradjax.adopt."
        )
    checks.positive("scale", scale)
    minimum = max(loss_scale.min_loss_scale or 0 for loss_scale in loss_scales)
    checks.require("scale", scale, lambda x: x > minimum, f"above min_loss_scale={minimum}")
