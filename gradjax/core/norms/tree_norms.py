"""The public norms of trees whose leaves may be split over devices."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gradjax.core import checks
from gradjax.core.norms.full_range import combine, p_norm
from gradjax.core.norms.measurement import Measurement, measure
from gradjax.core.norms.rows import Rows, Stacking, among_all_layers, places, rows_of
from gradjax.core.norms.squares import magnitude
from gradjax.core.numerics import float32, real_dtype, root
from gradjax.core.prefix import Prefix, is_function, per_leaf
from gradjax.core.sharding.layout import Layout
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Leaves, Path, Scalar, Tree, gradients, name_of, with_leaves


def global_norm(
    tree: Tree, *, ord: Scalar = 2, sharded_over: Tree = None, weights: Tree = None
) -> Array:
    """The norm of all real and complex leaves as one vector, in at least float32.

    Args:
        tree: Any pytree. An empty one has the norm 0.
        ord: Any p from 1 up, or `math.inf` for the largest magnitude.
        sharded_over: A prefix tree of `PartitionSpec`s or axis names: the mapped axes over which
            each leaf is split. Inside `shard_map` it is inferred, and plain `jit` needs none.
        weights: A prefix tree of numbers that multiply each leaf's squared norm (its p-th power,
            for another `ord`). A leaf of weight 0 is left out.

    Examples:
        >>> float(gradjax.global_norm({"w": jnp.array([300, 400], jnp.float16)}))
        500.0
    """
    check_norm_options(ord, weights)
    axes = Layout.of(sharded_over).axes(tree)
    return weighted_norm(gradients(tree), axes, ord, leaf_weights(weights, tree))


def leaf_norms(
    tree: Tree,
    *,
    ord: Scalar = 2,
    sharded_over: Tree = None,
    stacked: Tree = None,
    stack_axis: int = 0,
) -> Tree:
    """The tree with each real or complex leaf replaced by its norm.

    Args:
        tree: Any pytree.
        ord: As in `global_norm`.
        sharded_over: As in `global_norm`. Give a stacked leaf its full `PartitionSpec`.
        stacked: A prefix tree, or a function from `tree` to one: true where `scan` stacked layers
            on an axis, or the number of such axes where scans are nested. Those leaves get a norm
            for each layer. If `shard_map` splits the layers, every device gets all their norms.
        stack_axis: The place of that axis, or of the first of them. MaxText has it at 1.

    Examples:
        >>> jax.tree.map(float, gradjax.leaf_norms({"w": jnp.array([3.0, 4.0]), "b": jnp.zeros(2)}))
        {'b': 0.0, 'w': 5.0}
        >>> gradjax.leaf_norms(jnp.array([[3.0, 4.0], [0.0, 1.0]]), stacked=True).tolist()
        [5.0, 1.0]
    """
    check_norm_options(ord, None)
    layout = Layout.of(sharded_over)
    leaves = gradients(tree)
    axes = layout.axes(tree)
    rows = rows_of(tree, Stacking.of(stacked, stack_axis), layout)

    def euclidean() -> list[Array]:
        norms = measure(leaves, axes, rows).row_norms()
        return [
            norms[place].reshape(rows[path].shape).astype(real_dtype([leaves[path]]))
            for path, place in places(rows).items()
        ]

    def of_order(order: Scalar) -> list[Array]:
        return [_row_p_norms(leaf, rows[path], axes[path], order) for path, leaf in leaves.items()]

    return with_leaves(tree, dict(zip(leaves, _by_order(ord, euclidean, of_order), strict=True)))


def check_norm_options(ord: Scalar, weights: Tree) -> None:
    """Checks `ord` and `weights` as far as that is possible without a tree."""
    checks.require(
        "ord", ord, lambda p: p >= 1, "at least 1", "For the largest magnitude, pass math.inf."
    )
    if not is_function(weights):
        for path, weight in Prefix.of("weights", weights).entries:
            if weight is not None:
                checks.non_negative(f"weights for '{name_of(path)}'", weight)


def leaf_weights(weights: Tree, tree: Tree) -> dict[Path, Scalar]:
    """The weight of each leaf that has one."""
    if is_function(weights):
        weights = weights(tree)
        check_norm_options(2, weights)
    return {path: w for path, w in per_leaf("weights", weights, tree).items() if w is not None}


def weighted_norm(
    leaves: Leaves,
    axes: Mapping[Path, Axes],
    order: Scalar,
    weights: Mapping[Path, Scalar],
    measure: Callable[[Leaves, Mapping[Path, Axes]], Measurement] = measure,
) -> Array:
    """`(Σ weight · Σ|x|^order)^(1/order)`, where a leaf without a weight has the weight 1.

    A caller who may know the measurement of some leaves already passes its own `measure`.
    """
    weight_of: dict[Any, Scalar] = {}
    members: dict[Any, Leaves] = defaultdict(dict)
    for path, leaf in leaves.items():
        weight = weights.get(path, 1.0)
        # A traced weight has no hash.
        key = ("traced", id(weight)) if checks.is_traced(weight) else float(weight)
        if key != 0:
            weight_of[key] = weight
            members[key][path] = leaf

    def total(norm_of: Callable[[Leaves], Array], order: Scalar) -> Array:
        norms = [_weigh(norm_of(part), weight_of[key], order) for key, part in members.items()]
        return combine(norms, order)

    return _by_order(
        order,
        lambda: total(lambda part: measure(part, axes).norm(), 2),
        lambda order: total(lambda part: _p_norm_of_leaves(part, axes, order), order),
    )


def _by_order(
    order: Scalar, euclidean: Callable[[], Tree], other: Callable[[Scalar], Tree]
) -> Tree:
    """`euclidean()` if the order is 2, else `other(order)`."""
    if not checks.is_traced(order):
        return euclidean() if order == 2 else other(float(order))
    # optax.inject_hyperparams traces even a default ord.
    case = jnp.where(order == 2, 0, jnp.where(order == math.inf, 1, 2))
    finite = jnp.where(order == math.inf, 1.0, float32(order))
    return lax.switch(case, [euclidean, lambda: other(math.inf), lambda: other(finite)])


def _p_norm_of_leaves(leaves: Leaves, axes: Mapping[Path, Axes], order: Scalar) -> Array:
    """Leaves that are split alike share their collectives."""
    local = defaultdict(list)
    for path, leaf in leaves.items():
        local[axes[path]].append(_row_p_norms(leaf, Rows(), (), order))
    return combine([combine(norms, order, over) for over, norms in local.items()], order)


def _row_p_norms(leaf: Array, rows: Rows, axes: Axes, order: Scalar) -> Array:
    within_row = tuple(range(len(rows.local_shape), leaf.ndim))
    local = p_norm(jnp.abs(magnitude(rows.in_front(leaf))), order, within_row)
    everywhere = among_all_layers(local, rows.axes).reshape(rows.shape)
    return combine([everywhere], order, axes)


def _weigh(norm: Array, weight: Scalar, order: Scalar) -> Array:
    if not checks.is_traced(weight) and weight == 1:
        return norm
    weight = jnp.asarray(weight, norm.dtype)
    return jnp.where(weight == 0, 0.0, norm * root(weight, order))
