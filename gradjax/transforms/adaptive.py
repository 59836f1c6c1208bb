"""Adaptive gradient clipping."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.tree_util import KeyPath

from gradjax.core import checks
from gradjax.core.norms.full_range import combine, unit_norms
from gradjax.core.norms.grouping import SMALL_LEAF, Roles, Turns, alike, roles_of
from gradjax.core.norms.rows import FIRST_AXIS, Stacking
from gradjax.core.numerics import multiply
from gradjax.core.prefix import is_function, marks_per_leaf
from gradjax.core.sharding import types
from gradjax.core.sharding.layout import Layout, unknown_dimension
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import (
    Leaves,
    Path,
    Scalar,
    Tree,
    differentiated,
    gradients,
    name_of,
    named_leaves,
    with_leaves,
)
from gradjax.transforms import context
from gradjax.transforms.clipping import ClipFactor, clip_factor

UnitAxes = Callable[[KeyPath, Array], int | Sequence[int] | None]
# A gradient and its weights.
Pair = tuple[Array, Array]


def adaptive_grad_clip(
    clipping: Scalar,
    eps: Scalar = 1e-3,
    *,
    layout: str = "flax",
    unit_axes: UnitAxes | None = None,
    exclude: Tree = None,
    stacked: Tree = None,
    stack_axis: int = FIRST_AXIS,
    sharded_over: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies each unit's gradient by `min(1, clipping * max(‖w‖, eps) / ‖g‖)`.

    A unit is the weights of one output feature. Its gradient is limited relative to those weights,
    so that no single step can change it by much
    ([Brock et al., 2021](https://arxiv.org/abs/2102.06171)). A leaf of rank 0 or 1 is one unit.
    `update` needs `params`.

    Args:
        clipping: The largest ratio of a unit's gradient norm to its weight norm.
        eps: The least that a weight norm counts for. With 0, weights that start at zero never
            train.
        layout: `"torch"` puts units on the first axis. `"flax"` puts them on the last and knows
            Flax's names: `embedding` by row, the `query`, `key` and `value` kernels of attention
            by head and feature, `bias` and `scale` whole. A 1-D convolution that has one of those
            three names and no bias looks like attention, and needs `unit_axes`.
        unit_axes: A function of a leaf's key path and the leaf that returns all the axes that
            index its units, or `None` for the layout's choice.
        exclude: A prefix tree, or a function from the gradients to one: true where not to clip.
        stacked: As in `leaf_norms`. Each layer then has its own units.
        stack_axis: As in `leaf_norms`.
        sharded_over: Inside `shard_map`, the full `PartitionSpec` of every leaf that is split.

    Examples:
        >>> tx = gradjax.adaptive_grad_clip(0.5, stacked={"blocks": True})
        >>> params = {"blocks": {"bias": jnp.ones((2, 1))}}
        >>> grads = {"blocks": {"bias": jnp.array([[0.25], [64.0]])}}
        >>> tx.update(grads, tx.init(params), params)[0]["blocks"]["bias"].tolist()
        [[0.25], [0.5]]
    """
    checks.limit("clipping", clipping)
    checks.non_negative("eps", eps)
    checks.one_of("layout", layout, ("flax", "torch"))
    if unit_axes is not None and not callable(unit_axes):
        raise ValueError(
            f"unit_axes must be a function, got {unit_axes!r}. Pass lambda path, leaf: "
            f"{unit_axes!r} if leaf.ndim > 1 else None."
        )
    for mark in [] if is_function(exclude) else jax.tree.leaves(exclude):
        checks.flag("exclude", mark)
    own_sharding = Layout.of(sharded_over)
    stacking = Stacking.of(stacked, stack_axis)

    def dimensions_within_units(updates: Tree) -> dict[Path, tuple[int, ...]]:
        leaves = gradients(updates)
        excluded = marks_per_leaf("exclude", exclude, updates)
        layer_axes = stacking.layer_axes(updates)
        within = {}
        key_paths = [key_path for key_path, _ in jax.tree.leaves_with_path(updates)]
        for key_path, (path, _) in zip(key_paths, named_leaves(updates, None), strict=True):
            if path in leaves and not excluded[path]:
                units = unit_axes(key_path, leaves[path]) if unit_axes else None
                if units is None:
                    units = _default_unit_axes(layout, path, leaves, layer_axes[path])
                within[path] = _dimensions_within_unit(path, leaves[path], units)
        return within

    def update(updates: Tree, state: Tree, params: Tree = None, **_: Any) -> tuple[Tree, Tree]:
        within = dimensions_within_units(updates)
        grads = gradients(updates)
        weights = _weights_for({path: grads[path] for path in within}, params)
        splits = context.layout_for(own_sharding).dimensions(updates)
        units = tuple(
            _Units(inside, _axes_within_units(path, grads[path], inside, splits[path]))
            for path, inside in within.items()
        )
        roles = roles_of(grads)
        if roles is not None:
            roles = tuple(role for path, role in zip(grads, roles, strict=True) if path in within)
        pairs = [(grads[path], weights[path]) for path in within]
        with types.explicit_mesh_in_scope(pairs):
            clipped = _clip(pairs, clipping, eps, units, roles)
        return with_leaves(updates, dict(zip(within, clipped, strict=True))), state

    return optax.GradientTransformationExtraArgs(optax.identity().init, update)


class _Units(NamedTuple):
    """What one unit of a leaf spans: some of the leaf's dimensions, and some mapped axes."""

    dimensions: tuple[int, ...]
    axes: Axes


@functools.partial(jax.jit, static_argnums=(3, 4))
def _clip(
    pairs: list[Pair], clipping: Scalar, eps: Scalar, units: tuple[_Units, ...], roles: Roles
) -> list[Array]:
    """Clips gradients against their weights. Those of one shape are stacked to share kernels."""
    pairs = [(grad, types.sharded_like(weight, grad)) for grad, weight in pairs]
    traits = [(own, jax.typeof(weight)) for own, (_, weight) in zip(units, pairs, strict=True)]

    def in_groups(pairs: list[Pair], largest: float, turns: Turns | None) -> list[Array]:
        clipped: dict[int, Array] = {}
        for places in alike([grad for grad, _ in pairs], largest, roles, traits):
            factors = functools.partial(_factors, clipping, eps, units[places[0]])
            group = [pairs[place] for place in places]
            factor = turns.take(factors, group) if turns else factors(group)
            for i, (grad, _) in enumerate(group):
                clipped[places[i]] = multiply(grad, factor.coarse[i], factor.fine[i])
        return [clipped[place] for place in range(len(pairs))]

    return lax.platform_dependent(
        pairs,
        cpu=lambda pairs: in_groups(pairs, SMALL_LEAF, Turns()),
        default=lambda pairs: in_groups(pairs, math.inf, None),
    )


@functools.partial(jax.jit, static_argnums=2)
def _factors(clipping: Scalar, eps: Scalar, units: _Units, group: list[Pair]) -> ClipFactor:
    """A factor for each unit of each pair. The jit lets equal groups share one trace."""
    grads, weights = zip(*group, strict=True)
    stacks = [types.stack(grads), types.stack(weights)]
    local = unit_norms(stacks, tuple(dimension + 1 for dimension in units.dimensions))
    grad_norm, weight_norm = (combine([norm], axes=units.axes) for norm in local)
    ratio = jnp.asarray(clipping, weight_norm.dtype)
    weight_norm = jnp.maximum(weight_norm, jnp.asarray(eps, weight_norm.dtype))
    # With no limit, `inf * 0` must stay out of the value and its derivative.
    limit = jnp.where(jnp.isinf(ratio), 1.0, ratio) * weight_norm
    return clip_factor(jnp.where(jnp.isinf(ratio), ratio, limit), grad_norm)


def _default_unit_axes(layout: str, path: Path, leaves: Leaves, layers: range) -> tuple[int, ...]:
    """The axes that index the units of the leaf at `path`, whose axes `layers` count layers."""
    name = path[-1] if path else ""
    of_layer = [axis for axis in range(leaves[path].ndim) if axis not in layers]
    if len(of_layer) <= 1:
        return tuple(layers)
    if layout == "torch" or (name == "embedding" and len(of_layer) == 2):
        return (*layers, of_layer[0])
    if name in ("bias", "scale"):
        return tuple(layers)
    if _is_attention_kernel(path, leaves, of_layer):
        return (*layers, *of_layer[-2:])
    return (*layers, of_layer[-1])


def _dimensions_within_unit(path: Path, leaf: Array, units: int | Sequence[int]) -> tuple[int, ...]:
    """The dimensions of the leaf that are not among the axes `units`."""
    units = (units,) if isinstance(units, int) else tuple(units)
    if not all(-leaf.ndim <= axis < leaf.ndim for axis in units):
        raise ValueError(
            f"unit_axes puts the units of the leaf '{name_of(path)}' on the axes "
            f"{units}, but its shape is {leaf.shape}. Name only axes that it has."
        )
    return tuple(d for d in range(leaf.ndim) if d not in units and d - leaf.ndim not in units)


def _is_attention_kernel(path: Path, leaves: Leaves, of_layer: list[int]) -> bool:
    """Whether the leaf projects onto heads and features. A convolution can have the same name."""
    if path[-2:] not in (("query", "kernel"), ("key", "kernel"), ("value", "kernel")):
        return False
    shape = [leaves[path].shape[axis] for axis in of_layer]
    depth = leaves[path].ndim - len(of_layer)
    bias = leaves.get((*path[:-1], "bias"))
    if bias is not None:
        # A bias has one axis for each axis of output features.
        return len(shape) > 2 and bias.ndim - depth >= 2
    return len(shape) == 3 and shape[0] > 1


def _axes_within_units(
    path: Path, leaf: Array, within: tuple[int, ...], splits: list[Axes] | None
) -> Axes:
    """The mapped axes over which each unit of the leaf is split."""
    if splits is None:
        raise ValueError(unknown_dimension(path))
    # A scalar under pmap is one piece of a leaf of rank 1, which is one unit.
    return types.union(*(axes for d, axes in enumerate(splits) if d in within or not leaf.ndim))


def _weights_for(grads: Leaves, params: Tree) -> Leaves:
    if params is None and grads:
        raise ValueError(
            "adaptive_grad_clip needs the parameters: call tx.update(grads, state, params)."
        )
    weights = gradients(differentiated(params))
    for path, grad in grads.items():
        if path not in weights or weights[path].shape != grad.shape:
            raise ValueError(
                f"params has no leaf '{name_of(path)}' of the shape {grad.shape}. Pass the "
                "parameters that the gradients were taken of."
            )
    return weights
