"""Clipping by a global norm or by value, and the factor that every clip applies."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from gradjax.core import checks
from gradjax.core.norms.tree_norms import check_norm_options, leaf_weights, weighted_norm
from gradjax.core.numerics import float32, multiply
from gradjax.core.prefix import Prefix, is_function, per_leaf
from gradjax.core.registry import declare
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.layout import Layout
from gradjax.core.sharding.types import AxisName
from gradjax.core.states import Node, receivers
from gradjax.core.trees import Path, Scalar, Tree, gradients, map_gradients, name_of
from gradjax.transforms import context

_KINDS = ("dense", "sharded", "expert", "base_expert")
_HUGE = 2.0**64


class ClipState(NamedTuple):
    """The last step's norm before clipping, and what the gradients were multiplied by."""

    grad_norm: Array
    clip_factor: Array


class CustomClipState(ClipState):
    """The same, for a norm that can differ from the one that a guard takes."""


declare(ClipState, "the metrics of a clip", metrics=ClipState._asdict)


def measures_input(node: Node) -> bool:
    """Whether the transform's metric `grad_norm` is the Euclidean norm of what it is given."""
    if node.kind.cls is None or node.is_a(CustomClipState):
        return False
    return "grad_norm" in node.kind.metrics(node.state)


def input_norm(nodes: list[Node]) -> Array | None:
    """The Euclidean norm of a chain's input, if any transform in it has measured that."""
    node = next(filter(measures_input, receivers(nodes)), None)
    return None if node is None else node.kind.metrics(node.state)["grad_norm"]


def clip_by_global_norm(
    max_norm: Scalar,
    *,
    ord: Scalar = 2,
    eps: Scalar = 0.0,
    sharded_over: Tree = None,
    weights: Tree = None,
    aggregate_norm_fn: Callable[[Array], Array] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies all gradients by `min(1, max_norm / (norm + eps))`.

    The norm is that of all leaves as one vector, so a gradient that is too large is shortened and
    keeps its direction ([Pascanu et al., 2013](https://arxiv.org/abs/1211.5063)). A norm that is
    not finite makes every update NaN. It reports `grad_norm` and `clip_factor`.

    Args:
        max_norm: The largest norm let through. `math.inf` only measures.
        ord: Any p from 1 up, or `math.inf`.
        eps: 0 is optax's rule and 1e-6 is torch's.
        sharded_over: As in `global_norm`. The default is that of the wrappers around it.
        weights: As in `global_norm`. A leaf of weight 0 is not counted, but is still scaled.
        aggregate_norm_fn: Maps the norm before it is used, as in fairseq.

    Examples:
        >>> tx = gradjax.clip_by_global_norm(1.0)
        >>> grads = jnp.array([300, 400], jnp.float16)
        >>> print(tx.update(grads, tx.init(grads))[0])
        [0.6 0.8]
    """
    check_norm_options(ord, weights)
    layout = Layout.of(sharded_over)

    def norm_fn(updates: Tree) -> Array:
        axes = context.layout_for(layout).axes(updates)
        weight_of = leaf_weights(weights, updates)
        return weighted_norm(gradients(updates), axes, ord, weight_of, context.measure_leaves)

    # The test is on the Python type because inject_hyperparams passes arrays, traced or not.
    is_euclidean = isinstance(ord, (int, float)) and ord == 2 and weights is None
    state_type = ClipState if is_euclidean and aggregate_norm_fn is None else CustomClipState
    return _clip_by(norm_fn, max_norm, eps, aggregate_norm_fn, state_type)


def clip_by_moe_norm(
    max_norm: Scalar,
    kinds: Tree,
    *,
    num_experts: int,
    axis_name: AxisName = None,
    eps: Scalar = 1e-6,
    aggregate_norm_fn: Callable[[Array], Array] | None = None,
    sharded_over: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """Clips a mixture of experts by a norm in which the experts count by their mean.

    This is the norm of TorchScale ([Ma et al., 2022](https://arxiv.org/abs/2211.13184)), but the
    experts are scaled too, which TorchScale does not do. With W devices on `axis_name`, a leaf's
    squared norm counts by its kind:

    - `"dense"`: once.
    - `"sharded"`: summed over the devices.
    - `"expert"`: summed over the devices and divided by `max(W, num_experts)`. With more devices
      than experts, that takes each expert to be copied on `W / num_experts` of them. For other
      layouts use `clip_by_global_norm` with `weights` and `sharded_over`.
    - `"base_expert"`: not at all.

    Args:
        max_norm: The largest norm let through. `math.inf` only measures.
        kinds: A prefix tree of the four kinds, or a function from the gradients to one.
        num_experts: The number of experts in a layer, over all devices.
        axis_name: The mapped axes that hold the experts. Plain `jit` needs none.
        eps: Added to the norm.
        aggregate_norm_fn: Maps the norm before it is used.
        sharded_over: As in `global_norm`, for axes other than `axis_name`.

    Examples:
        >>> tx = gradjax.clip_by_moe_norm(1.0, {"w": "dense", "e": "expert"}, num_experts=4)
        >>> grads = {"w": jnp.array([3.0]), "e": jnp.array([8.0])}
        >>> float(gradjax.metrics(tx.update(grads, tx.init(grads))[1])["grad_norm"])
        5.0
    """
    checks.count("num_experts", num_experts)
    layout = Layout.of(sharded_over)
    if not is_function(kinds):
        _check_kinds({p: k for p, k in Prefix.of("kinds", kinds).entries if k is not None or not p})

    def norm_fn(updates: Tree) -> Array:
        kind_of = per_leaf("kinds", kinds, updates)
        own_axes = context.layout_for(layout).axes(updates)
        _check_kinds({path: kind_of[path] for path in own_axes})
        devices = types.mapped(types.as_axes(axis_name), "axis_name", updates)
        copies = float32(jnp.maximum(collectives.size(devices), num_experts))
        weight_of: dict[str, Scalar] = {
            "dense": 1.0,
            "sharded": 1.0,
            "expert": 1 / copies,
            "base_expert": 0.0,
        }
        axes = {
            path: types.without(own, devices)
            if kind_of[path] == "dense"
            else types.union(own, devices)
            for path, own in own_axes.items()
        }
        weights = {path: weight_of[kind_of[path]] for path in axes}
        return weighted_norm(gradients(updates), axes, 2, weights, context.measure_leaves)

    return _clip_by(norm_fn, max_norm, eps, aggregate_norm_fn, CustomClipState)


def clip_by_value(max_value: Scalar) -> optax.GradientTransformationExtraArgs:
    """Limits the magnitude of every value to `max_value`.

    As in torch, NaN stays NaN and an infinity is clipped. A guard sees both before that.

    Examples:
        >>> tx = gradjax.clip_by_value(0.5)
        >>> grads = jnp.array([-2.0, 0.25])
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [-0.5, 0.25]
    """
    checks.limit("max_value", max_value)

    def clip(_: Path, leaf: Array) -> Array:
        if jnp.iscomplexobj(leaf):
            return clip_factor(max_value, jnp.abs(leaf)).apply(leaf)
        # Rounding keeps order, so rounding the bound gives what rounding the result would.
        bound = jnp.clip(max_value, 0, float(jnp.finfo(leaf.dtype).max)).astype(leaf.dtype)
        # An infinite limit lets infinities through. Some fp8 dtypes have none, and give NaN for it.
        widest = jnp.fmax(bound, jnp.array(jnp.inf, leaf.dtype))
        bound = jnp.where(max_value == jnp.inf, widest, bound)
        return jnp.clip(leaf, -bound, bound)

    def update(updates: Tree, state: Tree, params: Tree = None, **_: Any) -> tuple[Tree, Tree]:
        return map_gradients(clip, updates), state

    return optax.GradientTransformationExtraArgs(optax.identity().init, update)


def _clip_by(
    norm_fn: Callable[[Tree], Array],
    max_norm: Scalar,
    eps: Scalar,
    aggregate_norm_fn: Callable[[Array], Array] | None,
    state_type: type[ClipState],
) -> optax.GradientTransformationExtraArgs:
    checks.limit("max_norm", max_norm)
    checks.non_negative("eps", eps)
    if aggregate_norm_fn is not None and not callable(aggregate_norm_fn):
        raise ValueError(
            f"aggregate_norm_fn must be a function of the norm, got {aggregate_norm_fn!r}."
        )

    def init(params: Tree) -> ClipState:
        return state_type(jnp.zeros((), jnp.float32), jnp.ones((), jnp.float32))

    def update(updates: Tree, state: Tree, params: Tree = None, **_: Any) -> tuple[Tree, Tree]:
        norm = norm_fn(updates)
        if aggregate_norm_fn is not None:
            norm = jnp.asarray(aggregate_norm_fn(norm), norm.dtype)
        factor = clip_factor(max_norm, norm, eps)
        return factor.apply(updates), state_type(float32(norm), factor.value)

    return optax.GradientTransformationExtraArgs(init, update)


def _check_kinds(labels: Mapping[Path, Any]) -> None:
    for path, kind in labels.items():
        checks.one_of(f"kinds for '{name_of(path)}'", kind, _KINDS)


class ClipFactor(NamedTuple):
    """A factor in two parts, because one below the smallest float32 would flush to zero.

    Attributes:
        coarse: A power of two, which is 1 unless the norm is huge.
        fine: The rest.
    """

    coarse: Array
    fine: Array

    @property
    def value(self) -> Array:
        """The whole factor, for reports."""
        return (self.coarse * self.fine).astype(jnp.float32)

    def apply(self, tree: Tree) -> Tree:
        """Scales every gradient of `tree`."""
        # Select the original leaf when the factor is 1, so that XLA skips the write.
        idle = (self.coarse == 1) & (self.fine == 1)
        return map_gradients(lambda _, leaf: _scaled(leaf, self, idle), tree)


def clip_factor(limit: Scalar, norm: Array, eps: Scalar = 0.0) -> ClipFactor:
    """`min(1, limit / (norm + eps))`, and NaN for a norm that is not finite.

    A schedule can take `limit` or `eps` below 0. They then count as 0, so that no gradient is
    reversed.
    """
    limit = jnp.maximum(jnp.asarray(limit, norm.dtype), 0)
    norm = norm + jnp.maximum(jnp.asarray(eps, norm.dtype), 0)
    within = (norm <= limit) | (limit == jnp.inf)
    huge = jnp.where(~within & (norm > _HUGE), _HUGE, jnp.ones_like(norm))
    # Selecting both sides of the quotient keeps its derivative finite at 0 and with no limit.
    numerator = jnp.where(within, 1.0, jnp.where(jnp.isfinite(norm), limit, jnp.nan))
    denominator = jnp.where(within, 1.0, norm / huge)
    # XLA stores a quotient, but would repeat a final select for every value of a leaf.
    return ClipFactor(coarse=1 / huge, fine=numerator / denominator)


@jax.jit
def _scaled(leaf: Array, factor: ClipFactor, idle: Array) -> Array:
    """The jit lets leaves of one shape share one trace."""
    if leaf.dtype != jnp.bfloat16:
        return _product(leaf, factor, idle)
    return lax.platform_dependent(leaf, factor, idle, cpu=_bfloat16_product, default=_product)


def _product(leaf: Array, factor: ClipFactor, idle: Array) -> Array:
    return jnp.where(idle, leaf, multiply(leaf, factor.coarse, factor.fine))


@jax.custom_jvp
def _bfloat16_product(leaf: Array, factor: ClipFactor, idle: Array) -> Array:
    """The same bits as `_product`, for a CPU. XLA casts bfloat16 more slowly than these shifts."""
    bits = lax.bitcast_convert_type(leaf, jnp.uint16)
    wide = lax.bitcast_convert_type(bits.astype(jnp.uint32) << 16, jnp.float32)
    product = multiply(wide, factor.coarse, factor.fine)
    exact = lax.bitcast_convert_type(product, jnp.uint32)
    # A tie goes to the even neighbour. Rounding could turn a NaN into a number.
    half = jnp.where(jnp.isnan(product), 0, 0x7FFF + ((exact >> 16) & 1))
    rounded = ((exact + half) >> 16).astype(jnp.uint16)
    return lax.bitcast_convert_type(jnp.where(idle, bits, rounded), jnp.bfloat16)


_bfloat16_product.defjvp(functools.partial(jax.jvp, _product))
