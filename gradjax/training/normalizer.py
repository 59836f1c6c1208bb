"""The layer that normalizes the gradient of an activation, and how its average advances.

A backward pass cannot write state. So two zeros go in with each normalizer, and their gradients
bring back a sum and a count.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from gradjax.core.norms.measurement import measure
from gradjax.core.numerics import divide, multiply, root, widen
from gradjax.core.registry import declare
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.layout import Layout
from gradjax.core.sharding.types import Axes, AxisName
from gradjax.core.trees import Scalar, Tree, is_inexact, name_of, named_leaves
from gradjax.training.outputs import weighted_sum
from gradjax.transforms.ema_norm import check_options, normalizing_factor

_NOT_TRACKED = (
    "This gradient runs through a normalizer whose average it cannot advance. Pass the normalizer "
    "to gradjax.value_and_grad(loss_fn)(..., normalizers=...) and use the one that loss_fn "
    "receives. For NNX, the layer must be in the model that gradjax.nnx.value_and_grad is given, "
    "which may be a tuple of modules. A jax.grad inside loss_fn must not cross the layer."
)


class Normalizer(struct.PyTreeNode):
    """The state of one normalizing layer.

    Attributes:
        square_avg: The moving average of the gradient's squared norm times its size.
    """

    square_avg: Array


def _metrics(normalizer: Normalizer) -> dict[str, Array]:
    # Restored as dicts, the moments of another library's RMSprop can have the same one field.
    is_ours = hasattr(normalizer.square_avg, "shape")
    return {"normalizer": jnp.sqrt(normalizer.square_avg)} if is_ours else {}


NORMALIZER = declare(Normalizer, "a normalizer", metrics=_metrics)


class _Tracked(Normalizer):
    """A normalizer as `loss_fn` receives it. All leaves have one shape, so `scan` can slice it.

    A backward pass can report only through cotangents. That of `total` adds up the averages that
    the layer's calls arrived at, and that of `calls` counts them. Their quotient is right however
    often the layer was called.

    Attributes:
        seed: What the backward pass starts from in place of 1: the loss scale times `weight`.
        weight: This replica's weight in the microbatch.
        replicas: The axes that hold the replicas.
        private: The axes along which each device has an average of its own.
        around_loss: The axes of the `shard_map` or `pmap` in which `loss_fn` is called.
    """

    seed: Array
    weight: Array
    total: Array
    calls: Array
    replicas: Axes = struct.field(pytree_node=False)
    private: Axes = struct.field(pytree_node=False)
    around_loss: Axes = struct.field(pytree_node=False)


def init_normalizer() -> Normalizer:
    """The state for one `normalize_gradient`, with an average of 0."""
    return Normalizer(jnp.zeros((), jnp.float32))


def normalize_gradient(
    x: Array,
    normalizer: Normalizer,
    *,
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    target_scale: Scalar = 1.0,
    axis_name: AxisName = None,
    sharded_over: Tree = None,
) -> Array:
    """Returns `x`, and going back divides its gradient by a moving average of that gradient's size.

    It holds one loss term at a fixed strength beside the others, as in Adversarial Flow Models
    ([Lin et al., 2025](https://arxiv.org/abs/2511.22475)):

        square_avg = decay * square_avg + (1 - decay) * sum(g**2) * g.size
        g = g * target_scale / (sqrt(square_avg) + eps)

    Each call and each microbatch starts from the average of the step before and adds its own
    gradient. The average then advances once, to the mean of their results.

    Args:
        x: An activation.
        normalizer: One of the `normalizers=` that `value_and_grad` hands to the loss function.
        decay: The share of the old average that a step keeps.
        eps: Added to the root of the average.
        target_scale: The strength of the gradient that comes out.
        axis_name: Axes to average the size over, beside the replicas of `value_and_grad`.
        sharded_over: Other mapped axes that split `x` itself, as in `global_norm`. Name the axis
            of a `vmap` over examples here to treat them as one batch.

    Examples:
        >>> def loss_fn(w, batch, normalizers):
        ...     return 1000 * gradjax.normalize_gradient(w * batch, normalizers, decay=0.0).mean()
        >>> _, grad, stats = gradjax.value_and_grad(loss_fn)(
        ...     1.0, jnp.ones(4), state=None, normalizers=gradjax.init_normalizer()
        ... )
        >>> print(f"{grad:.3f} {stats.normalizers.square_avg:.0f}")
        1.000 1000000
    """
    check_options(decay, eps, target_scale)
    if not isinstance(normalizer, Normalizer):
        raise ValueError(
            "normalizer must come from gradjax.init_normalizer(), got a "
            f"{type(normalizer).__name__}."
        )
    if not is_inexact(x):
        raise ValueError(
            f"x must be one floating-point array, got {getattr(x, 'dtype', type(x).__name__)}. "
            "Give each array its own layer."
        )
    if jnp.ndim(normalizer.square_avg):
        raise ValueError(
            f"normalizer holds averages of the shape {jnp.shape(normalizer.square_avg)}, and a "
            "layer takes one. Scan or vmap over the normalizer together with the layers."
        )
    x = jnp.asarray(x)
    if not isinstance(normalizer, _Tracked):
        return _untracked(x, normalizer.square_avg)

    named = types.mapped(types.as_axes(axis_name), "axis_name", x)
    averaged = types.union(named, types.without(normalizer.replicas, normalizer.private))
    split = types.without(Layout.of(sharded_over).axes(x)[()], averaged + normalizer.private)
    _check_maps_inside_loss(normalizer, named + split)
    axes = types.union(types.varying(x), types.varying(normalizer.total))
    x, normalizer = types.vary((x, normalizer), axes)
    options = jnp.array([decay, eps, target_scale, 1 - decay], jnp.float32)
    # The axes of a vmap are out of scope in the backward pass, so their sizes are taken here.
    share = divide(normalizer.weight, collectives.psum(normalizer.weight, averaged))
    layer = _layer(averaged, split, float(x.size * collectives.size(split)))
    return layer(x, normalizer.replace(weight=types.vary(share, axes)), options)


def as_normalizer(square_avg: Array | Normalizer) -> Normalizer:
    """For modules, which store the bare average and get it back tracked inside `value_and_grad`."""
    return square_avg if isinstance(square_avg, Normalizer) else Normalizer(square_avg)


def probes(normalizers: Tree, replicas: Axes) -> list[tuple[Array, Array]]:
    """For each normalizer, the two zeros whose cotangents report on its calls."""
    zeros = [jnp.zeros_like(average) for average in _averages(normalizers)]
    return types.vary([(zero, zero) for zero in zeros], replicas)


def track(
    normalizers: Tree, probes: list[tuple[Array, Array]], seed: Array, weight: Array, replicas: Axes
) -> Tree:
    """The tree for `loss_fn`, whose backward pass starts from `seed` in place of 1."""
    tracked = []
    for average, (total, calls) in zip(_averages(normalizers), probes, strict=True):
        zero = jnp.zeros_like(average)
        seeds, weights = (zero + value.astype(zero.dtype) for value in (seed, weight))
        axes = replicas, types.varying(average), types.manual_axes()
        tracked.append(_Tracked(average, seeds, weights, total, calls, *axes))
    structure = jax.tree.structure(normalizers, is_leaf=lambda node: isinstance(node, Normalizer))
    return jax.tree.unflatten(structure, tracked)


def advance(
    normalizers: Tree, reports: list[tuple[Array, Array]], shares: Array, replicas: Axes
) -> Tree:
    """The tree after a step, from the probes' cotangents stacked over the microbatches."""
    advanced = []
    for average, report in zip(_averages(normalizers), reports, strict=True):
        shared = types.without(replicas, types.varying(average))
        total, calls = (weighted_sum(values, shares, shared) for values in report)
        # A layer that was not called gives 0 / 0, and keeps its average as after an overflow.
        advanced.append(jnp.where(jnp.isfinite(total / calls), total / calls, average))
    return jax.tree.unflatten(jax.tree.structure(normalizers), advanced)


def _check_maps_inside_loss(normalizer: _Tracked, named: Axes) -> None:
    """A layer may stand in a `shard_map` of the loss's own, whose axes it may have `named`."""
    inside = types.without(types.manual_axes(), normalizer.around_loss)
    if any(map(types.is_typed, inside)) and collectives.REPLICAS in normalizer.replicas:
        raise ValueError(
            "A normalizer inside a shard_map with check_vma=True cannot be averaged over "
            "replicas=. Move the layer out of the shard_map, or use microbatches= instead."
        )
    for axis in types.without(inside, named):
        if collectives.size((axis,)) > 1 and not types.is_typed(axis):
            raise ValueError(
                f"A normalizer stands in a shard_map with check_vma=False. Each device along "
                f"{axis!r} sees only a share of the gradient, so the layer would be too strong. "
                "Use check_vma=True, or move the layer out of the shard_map."
            )


def _averages(normalizers: Tree) -> list[Array]:
    for path, _ in named_leaves(normalizers, is_leaf=None):
        if path[-1:] != ("square_avg",):
            raise ValueError(
                f"normalizers has the leaf '{name_of(path)}', which is no normalizer. Pass a tree "
                "of gradjax.init_normalizer(), or the 'normalizers' collection of a Linen model."
            )
    return [jnp.asarray(leaf, jnp.float32) for leaf in jax.tree.leaves(normalizers)]


@jax.custom_jvp
def _untracked(x: Array, square_avg: Array) -> Array:
    return x


@_untracked.defjvp
def _refuse(primals: Any, tangents: Any) -> NoReturn:
    raise ValueError(_NOT_TRACKED)


def _layer(averaged: Axes, split: Axes, size: float) -> Callable[[Array, _Tracked, Array], Array]:
    """The identity whose backward pass normalizes the gradient.

    Args:
        averaged: The axes over which the squared norm is averaged.
        split: The axes that split the input, over which the squared norm is summed.
        size: The input's number of values, over all devices along `split`.
    """

    def forward(x: CustomVJPPrimal, normalizer: Any, options: CustomVJPPrimal) -> tuple[Array, Any]:
        if not normalizer.calls.perturbed:
            raise ValueError(_NOT_TRACKED)
        if not x.perturbed:
            # No trained parameter lies before the layer, as in a critic's step on detached samples.
            return x.value, None
        return x.value, (jax.tree.map(lambda field: field.value, normalizer), options.value)

    def backward(residuals: tuple[_Tracked, Array] | None, cotangent: Any) -> tuple[Any, Any, None]:
        if residuals is None or isinstance(cotangent, SymbolicZero):
            return None, None, None
        normalizer, options = residuals
        decay, eps, target_scale, rate = options
        true_gradient = multiply(widen(cotangent), divide(1.0, normalizer.seed))
        square = size * measure({(): true_gradient}, {(): split}).square()
        square = weighted_sum(square[None], normalizer.weight[None], averaged)
        average = decay * normalizer.square_avg + rate * square

        zeros = jax.tree.map(jnp.zeros_like, normalizer)
        # Under vmap JAX would not add up a constant count, so it is made to depend on the average.
        count = jnp.where(jnp.isfinite(average), 1.0, jnp.nan)
        report = zeros.replace(total=zeros.total + average, calls=zeros.calls + count)
        factor = normalizing_factor(root(average), eps, target_scale)
        return multiply(cotangent, factor), report, None

    layer = jax.custom_vjp(lambda x, normalizer, options: x)
    layer.defvjp(forward, backward, symbolic_zeros=True)
    return layer
