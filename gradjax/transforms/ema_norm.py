"""Dividing parameter gradients by a moving average of their size."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gradjax.core import checks
from gradjax.core.norms.rows import whole_leaves
from gradjax.core.numerics import (
    all_finite,
    at_least_zero,
    divide,
    float32,
    forgotten,
    multiply,
    root,
)
from gradjax.core.registry import declare
from gradjax.core.sharding import collectives
from gradjax.core.sharding.layout import Layout
from gradjax.core.trees import Scalar, Tree, differentiated, gradients, map_gradients, named_leaves
from gradjax.transforms import context


class EmaNormState(NamedTuple):
    """The moving average (a vector with `per_leaf`), its total weight and the last norm."""

    square_avg: Array
    square_avg_weight: Array
    ema_grad_norm: Array


declare(
    EmaNormState,
    "the average of scale_by_ema_norm",
    metrics=lambda state: {"grad_norm": state.ema_grad_norm},
    reads_each_leaf=lambda state: state.square_avg.ndim > state.square_avg_weight.ndim,
)


def scale_by_ema_norm(
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    target_scale: Scalar = 1.0,
    *,
    times_size: bool = False,
    debias: bool = True,
    per_leaf: bool = False,
    sharded_over: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies gradients by `target_scale / (sqrt(square_avg) + eps)`.

    `square_avg` is a moving average of the squared norm, this step's included. The gradients thus
    keep about the same size over a run, whatever the scale of the loss is. A square that is too
    large for float32 counts for its own step, but is not remembered. A norm that is not finite
    makes the updates NaN. It reports `grad_norm`.

    Args:
        decay: The share of the old average that a step keeps.
        eps: Added to the root of the average.
        target_scale: The norm that steady gradients come out with.
        times_size: Multiplies the squared norm by the number of values. With `debias=False` that
            is the rule of `normalize_gradient`. It is off because it would push a large model's
            gradients under Adam's epsilon.
        debias: Corrects for the average's start at 0.
        per_leaf: Keeps an average for each leaf. The state does not name the leaves, so `adopt`
            cannot notice that they have changed places. The averages then take about
            `1 / (1 - decay)` steps to adjust.
        sharded_over: As in `global_norm`.

    Examples:
        >>> tx = gradjax.scale_by_ema_norm()
        >>> grads = jnp.array([30, 40], jnp.float16)
        >>> print(tx.update(grads, tx.init(grads))[0])
        [0.6 0.8]
    """
    check_options(decay, eps, target_scale)
    for name, flag in [("times_size", times_size), ("debias", debias), ("per_leaf", per_leaf)]:
        checks.flag(name, flag)
    layout = Layout.of(sharded_over)

    def init(params: Tree) -> EmaNormState:
        # Orbax refuses an array of size 0, which an empty partition would give.
        shape = (max(len(named_leaves(differentiated(params))), 1),) if per_leaf else ()
        return EmaNormState(
            square_avg=jnp.zeros(shape, jnp.float32),
            square_avg_weight=jnp.zeros((), jnp.float32),
            ema_grad_norm=jnp.zeros((), jnp.float32),
        )

    def update(updates: Tree, state: Tree, params: Tree = None, **_: Any) -> tuple[Tree, Tree]:
        checks.same_as_saved("per_leaf", per_leaf, state.square_avg.ndim > 0)
        leaves = gradients(updates)
        measured = context.measure(updates, layout, whole_leaves(leaves) if per_leaf else None)
        sizes = [leaf.size * collectives.size(measured.axes[p]) for p, leaf in leaves.items()]
        # With `per_leaf` the average has a place for every leaf, those without a gradient too.
        places = {path: place for place, (path, _) in enumerate(named_leaves(updates))}
        if per_leaf:
            own_places = np.array([places[path] for path in leaves], np.int32)
            zeros = jnp.zeros_like(state.square_avg)
            norm = zeros.at[own_places].set(float32(measured.row_norms()))
            size = zeros.at[own_places].set(np.array(sizes, np.float32))
        else:
            norm = float32(measured.norm())
            size = float32(float(sum(sizes)))
        if times_size:
            norm *= jnp.sqrt(size)

        rate = forgotten(decay)
        square_avg = optax.incremental_update(norm**2, state.square_avg, rate)
        weight = optax.incremental_update(1.0, state.square_avg_weight, rate)
        # This is the root of `square_avg`, taken so that it stays finite where that does not.
        usual_norm = jnp.hypot(root((1 - rate) * state.square_avg), root(rate) * norm)
        if debias:
            usual_norm /= jnp.sqrt(weight)
        factor = jnp.where(
            all_finite(norm), normalizing_factor(usual_norm, eps, target_scale), jnp.nan
        )
        updates = map_gradients(
            lambda path, leaf: multiply(leaf, factor[places[path]] if per_leaf else factor), updates
        )
        advanced = EmaNormState(square_avg, weight, state.ema_grad_norm)
        state = optax.tree.where(all_finite(square_avg), advanced, state)
        return updates, state._replace(ema_grad_norm=float32(measured.norm()))

    return optax.GradientTransformationExtraArgs(init, update)


def check_options(decay: Scalar, eps: Scalar, target_scale: Scalar) -> None:
    """Checks the three numbers of the rule, which the normalizing layer shares."""
    checks.decay(decay)
    checks.non_negative("eps", eps)
    checks.factor("target_scale", target_scale)


def normalizing_factor(usual_norm: Array, eps: Scalar, target_scale: Scalar) -> Array:
    """`target_scale / (usual_norm + eps)`, and NaN for a norm that is not finite."""
    factor = divide(at_least_zero(target_scale), usual_norm + at_least_zero(eps))
    return jnp.where(jnp.isfinite(usual_norm), factor, jnp.nan)
