"""The gradients of one call or of one batch, with all that the stages need to know about them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradjax.core import checks
from gradjax.core.gradient_stats import GradientStats, stats_in
from gradjax.core.norms.measurement import Measurement
from gradjax.core.numerics import all_finite, float32, multiply, widen
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.layout import Layout
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import (
    Leaves,
    Path,
    Tree,
    differentiated,
    gradients,
    map_gradients,
    map_named,
    named_leaves,
)

# optax's name for the extra argument that holds the loss.
LOSS_KEY = "value"
# From this norm on, the sum of squares is not finite in float32.
_TOO_LARGE_TO_SQUARE = 2.0**64


class Steps(NamedTuple):
    """The numbers of the first and last call of a batch, and of the one that added the most.

    The guard counts the calls, so without one all three are 0.
    """

    first: Any = 0
    last: Any = 0
    largest: Any = 0


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of one update. The accumulator turns several calls into one for their batch.

    Attributes:
        fp8_state: What came with the gradients. It must be finite too, but counts in no norm.
        loss_key: The extra argument in which `skip_spikes` looks for the loss.
        axes: The mesh axes whose devices train one model, and so decide together.
        measured: The one read of the gradients, from which all their norms follow.
        norm: Their global norm, as `agreed_norm` gives it.
        batch_stats: For a batch, the `stats` of all its samples, even if the calls had none.
        multiplier: The factor that `adaptive_batch` applies to the optimizer's updates.
        shortfall: For a flushed batch, how many times larger a full one would have been.
        missing: The batch's mean for each parameter that the last call had no gradient for.
    """

    grads: Tree
    params: Tree
    extra_args: dict[str, Any]
    fp8_state: Leaves = dataclasses.field(default_factory=dict)
    loss_key: str | None = None
    layout: Layout = dataclasses.field(default_factory=lambda: Layout.of(None))
    axes: Axes = ()
    measured: Any = None
    norm: Any = None
    steps: Steps = dataclasses.field(default_factory=Steps)
    batch_stats: Any = None
    multiplier: Array | None = None
    shortfall: Array | None = None
    missing: Leaves = dataclasses.field(default_factory=dict)

    def replace(self, **changes: Any) -> "Call":
        """The call with some fields changed."""
        return dataclasses.replace(self, **changes)

    def with_measurement(self, measured: Measurement) -> "Call":
        """The call with the measurement of its gradients, and their norm."""
        measured = dataclasses.replace(measured, known_norm=measured.norm())
        return self.replace(measured=measured, norm=agreed_norm(measured, self.axes))

    @property
    def stats(self) -> GradientStats | None:
        """The extra argument `stats`, if it is there."""
        return stats_in(self.extra_args)

    @property
    def loss_keys(self) -> list[str]:
        """The names of the extra arguments that hold a loss. `value` comes last."""
        keys = dict.fromkeys([self.loss_key, LOSS_KEY])
        return [key for key in keys if key and self.extra_args.get(key) is not None]

    def loss(self, key: str | None) -> Array | None:
        """The mean over the devices of the extra argument named `key`, if it is there."""
        if key is None or self.extra_args.get(key) is None:
            return None
        loss = float32(self.extra_args[key])
        if loss.ndim:
            raise ValueError(
                f"{key} must be the scalar loss, got the shape {loss.shape}. Pass its mean."
            )
        return collectives.mean(loss, self.axes)

    @functools.cached_property
    def is_split(self) -> bool:
        """Whether any gradient may lie in pieces on several devices, so that norms are shared."""
        are_whole = all(map(types.is_whole, gradients(self.grads).values()))
        return any(self.layout.axes(self.grads).values()) or not are_whole

    @functools.cached_property
    def has_data(self) -> Any:
        """False if `stats` says that the call holds nothing but padding, on all devices."""
        weight = getattr(self.extra_args.get("stats"), "weight", None)
        return np.True_ if weight is None else collectives.worst(float32(weight), self.axes) != 0

    def flush(self) -> Array | None:
        """Whether the extra argument `flush` is true on any device, if it is there."""
        flush = self.extra_args.get("flush")
        if flush is None:
            return None
        checks.flag("flush", flush)
        if jnp.ndim(flush):
            raise ValueError(f"flush must be one True or False, got the shape {jnp.shape(flush)}.")
        return collectives.worst(float32(flush), self.axes) > 0

    def adjusted(self, updates: Tree) -> Tree:
        """The updates times the multiplier, and zero for a parameter that had no gradient.

        Such a parameter stays as it is even under weight decay, as it does in torch.
        """

        def adjust(path: Path, update: Array) -> Array:
            if self.multiplier is not None:
                update = multiply(update, self.multiplier)
            if path in self.missing:
                update = jnp.where(jnp.any(self.missing[path] != 0), update, jnp.zeros_like(update))
            return update

        return map_gradients(adjust, updates)


def agreed_norm(measured: Measurement, axes: Axes) -> Array:
    """The gradients' norm in float32. It is not finite if they overflow on any device.

    Gradients that are too large to square count as overflowing, since they would ruin Adam's state.
    """
    norm = float32(measured.norm())
    return collectives.worst(jnp.where(norm >= _TOO_LARGE_TO_SQUARE, jnp.inf, norm), axes)


def agreed_finite(leaves: Leaves, axes: Axes) -> Array:
    """Whether some small leaves are finite on all devices."""
    if not leaves:
        return jnp.ones((), bool)
    return collectives.worst(float32(~all_finite(leaves)), axes) == 0


def as_wide_as(params: Tree, grads: Tree) -> Tree:
    """The gradients in at least float32 wherever their parameters are.

    optax's optimizers square a gradient in its own dtype. In fp16 a finite 300 would pass the
    guard and leave Adam's second moment infinite for good.
    """
    weights = gradients(differentiated(params))
    in_float32 = {path for path, weight in weights.items() if weight.dtype.itemsize >= 4}
    return map_gradients(lambda path, leaf: widen(leaf) if path in in_float32 else leaf, grads)


def in_dtypes_of(like: Leaves, updates: Tree) -> Tree:
    """The updates, each cast to the dtype that `like` has at its path, if any."""
    return map_gradients(lambda path, leaf: leaf.astype(like.get(path, leaf).dtype), updates)


def zero_updates(grads: Tree, shapes: Tree) -> Tree:
    """Zeros in the dtypes that a step would have given, split over devices as the gradients are."""
    given = dict(named_leaves(grads))

    def zeros(path: Path, shape: jax.ShapeDtypeStruct) -> Any:
        like = given.get(path)
        if shape.dtype == jax.dtypes.float0:
            return like
        # An optimizer such as DP-SGD takes one gradient for each example.
        if like is None or jnp.shape(like) != shape.shape:
            return jnp.zeros_like(shape)
        return types.zeros_like(like, shape.dtype)

    return map_named(zeros, shapes)
