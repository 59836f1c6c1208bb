"""AdaGC: clipping each leaf against its own history."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gradjax.core import checks
from gradjax.core.norms.rows import FIRST_AXIS, Rows, Stacking, places, rows_of
from gradjax.core.numerics import as_count, float32, forgotten, multiply
from gradjax.core.registry import declare
from gradjax.core.sharding.layout import Layout
from gradjax.core.trees import (
    Path,
    Scalar,
    Tree,
    differentiated,
    encode_names,
    gradients,
    map_gradients,
    name_of,
    saved_paths,
)
from gradjax.transforms import context
from gradjax.transforms.clipping import clip_factor

# A norm enters its leaf's history as at most this many times that history.
_LARGEST_RISE = 3.0


class LeafHistoryState(NamedTuple):
    """The state of `clip_by_leaf_history`. A layer of a stacked leaf counts as a leaf.

    Attributes:
        history_norms: Each leaf's γ, or 0 before its first gradient.
        history_steps: Each leaf's warm-up steps so far.
        history_names: The leaves as text, so that a checkpoint says what its vectors are about.
    """

    history_norms: Array
    history_steps: Array
    history_names: Array
    history_grad_norm: Array
    clipped_leaves: Array


declare(
    LeafHistoryState,
    "the history of clip_by_leaf_history",
    metrics=lambda state: {
        "grad_norm": state.history_grad_norm,
        "clipped_leaves": state.clipped_leaves,
    },
    reads_each_leaf=lambda state: True,
)


def clip_by_leaf_history(
    ratio: Scalar = 1.05,
    *,
    decay: Scalar = 0.98,
    warmup_steps: int = 100,
    max_norm: Scalar = 1.0,
    stacked: Tree = None,
    stack_axis: int = FIRST_AXIS,
    sharded_over: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """Clips each leaf against a moving average γ of its own gradient norm.

    A spike in a small layer hardly shows in the global norm, but it does here. The method is AdaGC
    ([Wang et al., 2025](https://arxiv.org/abs/2502.11034)):

        in the leaf's warm-up:  g *= min(1, max_norm / global norm)    γ = the mean of those ‖g‖
        afterwards:             γ' = decay γ + (1 - decay) min(‖g‖, 3 γ)
                                g *= min(1, ratio * γ / ‖g‖)

    The paper takes the smallest norm of the warm-up, and lets only the clipped norm enter γ. That
    throttles a leaf whose gradient starts tiny, as in LoRA, for thousands of steps. Here γ can
    grow by 4% a step. A norm of zero neither enters γ nor counts toward the warm-up, and one that
    is not finite makes every update NaN. It reports `grad_norm`, and in `clipped_leaves` the number
    of leaves that their history clipped.

    Args:
        ratio: How far above its γ a leaf's norm may lie.
        decay: The share of γ that a step keeps. The authors' own code has a ratio of 1.04 and a
            decay of 0.99.
        warmup_steps: The steps for which only the global clip applies to a leaf.
        max_norm: The limit of that clip. `math.inf` lifts it.
        stacked: As in `leaf_norms`. Each layer then has its own history.
        stack_axis: As in `leaf_norms`.
        sharded_over: As in `global_norm`. Layers that are split over devices need a full spec.

    Examples:
        >>> tx = gradjax.clip_by_leaf_history(ratio=2.0, warmup_steps=1)
        >>> state = tx.init({"a": 0.0, "b": 0.0})
        >>> _, state = tx.update({"a": 0.125, "b": 0.5}, state)
        >>> jax.tree.map(float, tx.update({"a": 0.5, "b": 0.5}, state)[0])
        {'a': 0.25, 'b': 0.5}
    """
    checks.factor("ratio", ratio)
    checks.decay(decay)
    checks.count("warmup_steps", warmup_steps)
    checks.limit("max_norm", max_norm)
    layout = Layout.of(sharded_over)
    stacking = Stacking.of(stacked, stack_axis)

    def init(params: Tree) -> LeafHistoryState:
        params = differentiated(params)
        rows = rows_of(params, stacking) if gradients(params) else {}
        saved = saved_paths(params)
        names = [
            name_of((*saved[path], *map(str, layer)))
            for path, own in rows.items()
            for layer in np.ndindex(own.shape)
        ]
        # Orbax refuses an array of size 0, which an empty partition would give.
        size = max(len(names), 1)
        return LeafHistoryState(
            history_norms=jnp.zeros(size, jnp.float32),
            history_steps=jnp.zeros(size, jnp.int32),
            history_names=encode_names(names),
            history_grad_norm=jnp.zeros((), jnp.float32),
            clipped_leaves=jnp.zeros((), jnp.int32),
        )

    def rows_in(tree: Tree) -> dict[Path, Rows]:
        # Layers count as whole unless a spec says otherwise. The state's size then checks that.
        whole = {path: own.size for path, own in rows_of(tree, stacking).items()}
        return rows_of(tree, stacking, context.layout_for(layout), whole)

    def update(updates: Tree, state: Tree, params: Tree = None, **_: Any) -> tuple[Tree, Tree]:
        rows = rows_in(updates)
        own = _places_in_state(
            rows, rows if params is None else rows_in(differentiated(params)), state
        )
        measured = context.measure(updates, layout, rows)
        global_norm = float32(measured.norm())
        norms = float32(measured.row_norms())
        gamma = state.history_norms[own]
        steps = state.history_steps[own]

        is_warm = steps >= as_count(warmup_steps)
        limit = jnp.where(is_warm, float32(ratio) * gamma, float32(max_norm))
        is_finite = jnp.isfinite(global_norm)
        factor = clip_factor(limit, jnp.where(is_warm & is_finite, norms, global_norm))
        clipped = norms * factor.coarse * factor.fine

        entry = jnp.where(is_warm, jnp.minimum(norms, _LARGEST_RISE * gamma), clipped)
        rate = jnp.where(is_warm, forgotten(decay), 1 / float32(steps + 1))
        is_used = is_finite & (clipped > 0)
        gamma = jnp.where(is_used, optax.incremental_update(entry, gamma, rate), gamma)
        state = state._replace(
            history_norms=state.history_norms.at[own].set(gamma),
            history_steps=state.history_steps.at[own].add((is_used & ~is_warm).astype(jnp.int32)),
            history_grad_norm=global_norm,
            clipped_leaves=jnp.sum(is_warm & (factor.value < 1), dtype=jnp.int32),
        )
        ends = [own.stop for own in places(rows).values()][:-1]
        factors = dict(zip(rows, jnp.split(jnp.stack(factor), ends, axis=1), strict=False))
        return map_gradients(lambda path, x: _scaled(x, factors[path], rows[path]), updates), state

    return optax.GradientTransformationExtraArgs(init, update)


@functools.partial(jax.jit, static_argnums=2)
def _scaled(leaf: Array, factors: Array, rows: Rows) -> Array:
    """Multiplies each row by its factors. The jit lets leaves of one shape share one trace."""
    return multiply(leaf, *(rows.here(factor, leaf) for factor in factors))


def _places_in_state(
    rows: dict[Path, Rows], all_rows: dict[Path, Rows], state: LeafHistoryState
) -> np.ndarray:
    """Where the gradients' rows lie among those of the parameters, of which some may have none."""
    count = sum(own.size for own in all_rows.values())
    if max(count, 1) != max(state.history_norms.size, 1) or not rows.keys() <= all_rows.keys():
        raise ValueError(
            f"clip_by_leaf_history has a history of {state.history_norms.size} leaves and layers, "
            f"but sees {count}. If layers are split over devices, give sharded_over their full "
            "PartitionSpec. If stacked= has changed, use gradjax.adopt(fresh_state, saved_state)."
        )
    slices = places(all_rows)
    return np.array([place for path in rows for place in np.r_[slices[path]]], np.int32)
