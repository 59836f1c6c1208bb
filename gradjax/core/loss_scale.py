"""The loss scale, the rule for changing it, and scaling by hand."""

import math
from typing import Any

import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from gradjax.core import checks
from gradjax.core.numerics import as_count, counted, float32, multiply, widen
from gradjax.core.registry import declare
from gradjax.core.states import Node, read, walk
from gradjax.core.trees import Scalar, Tree, map_gradients


class LossScale(struct.PyTreeNode):
    """A loss scale with its counters. `dynamic_loss_scale` and `static_loss_scale` build one.

    Checkpoints hold the scale and the counters. The settings come from the program.

    Attributes:
        scale: What the next loss is multiplied by.
        hit_minimum: Whether the scale ever had to fall to `min_loss_scale`: the run diverged.
    """

    scale: Array
    hit_minimum: Array
    clean_steps: Array
    steps_since_change: Array
    overflows_since_shrink: Array
    scale_factor: float = struct.field(pytree_node=False)
    backoff_factor: float = struct.field(pytree_node=False)
    scale_window: int = struct.field(pytree_node=False)
    tolerance: float = struct.field(pytree_node=False)
    threshold: float = struct.field(pytree_node=False)
    min_loss_scale: float = struct.field(pytree_node=False)
    max_loss_scale: float = struct.field(pytree_node=False)
    hysteresis: int = struct.field(pytree_node=False, default=1)
    keep_on_bad_loss: bool = struct.field(pytree_node=False, default=False)

    def update(self, finite: bool | Array) -> "LossScale":
        """The loss scale after a step whose gradients were, or were not, finite."""
        finite = jnp.asarray(finite, bool)
        steps = optax.safe_increment(self.steps_since_change)
        clean_steps = jnp.where(finite, optax.safe_increment(self.clean_steps), 0)
        overflows = counted(self.overflows_since_shrink, ~finite)

        grows = clean_steps >= self.scale_window
        ceiling = jnp.maximum(self.scale, self.max_loss_scale)
        grown = jnp.minimum(self.scale * self.scale_factor, ceiling)

        if self.hysteresis > 1:
            # Megatron-LM's counter is `hysteresis - overflows`, and growth alone refills it.
            shrinks = ~finite & (overflows >= self.hysteresis)
            forgets_overflows = grows
        else:
            shrinks = ~finite & (float32(overflows) / float32(steps) >= self.tolerance)
            forgets_overflows = shrinks
        shrunk = jnp.maximum(self.scale * self.backoff_factor, self.threshold)
        too_small = shrinks & (shrunk <= self.min_loss_scale)

        scale = jnp.where(grows & jnp.isfinite(grown), grown, self.scale)
        return self.replace(
            scale=jnp.where(shrinks & ~too_small, shrunk, scale),
            hit_minimum=self.hit_minimum | too_small,
            clean_steps=jnp.where(grows, 0, clean_steps),
            steps_since_change=jnp.where(grows | shrinks, 0, steps),
            overflows_since_shrink=jnp.where(forgets_overflows, 0, overflows),
        )


declare(LossScale, "the loss scale", metrics=lambda loss_scale: {"loss_scale": loss_scale.scale})


def dynamic_loss_scale(
    init_scale: Scalar = 2.0**15,
    *,
    scale_factor: float = 2.0,
    scale_window: int = 2000,
    tolerance: float = 0.0,
    threshold: float | None = None,
    min_loss_scale: float = 1e-4,
    max_loss_scale: float = 2.0**24,
    backoff_factor: float | None = None,
    hysteresis: int = 1,
    keep_on_bad_loss: bool = True,
) -> LossScale:
    """A loss scale that shrinks on overflows and grows while there are none, as in fairseq.

    Small gradients become 0 in fp16. Multiplying the loss by a large number keeps them in range
    ([Micikevicius et al., 2018](https://arxiv.org/abs/1710.03740)). A dynamic scale looks for the
    largest such number under which nothing overflows.

    Args:
        init_scale: The first scale. It may lie above `max_loss_scale`, which only limits growth.
        scale_factor: What the scale is multiplied by when it grows, and divided by when it shrinks.
        scale_window: The scale grows after this many clean batches in a row.
        tolerance: An overflow shrinks the scale only if the overflows since it last shrank are at
            least this share of the steps since it last changed.
        threshold: The scale never shrinks below this, and the run goes on.
        min_loss_scale: If the scale would reach this, it stays and the run is marked diverged.
        max_loss_scale: The scale never grows beyond this. `math.inf` lifts the limit.
        backoff_factor: Shrinks the scale in place of `1 / scale_factor`, as in torch.
        hysteresis: As in Megatron-LM, the first `hysteresis - 1` overflows after the scale last
            grew leave it as it is. It excludes `tolerance`.
        keep_on_bad_loss: Under a guard, an overflow that the scale cannot have caused leaves it
            alone, so that bad batches do not drive it down. That is one whose loss is not finite
            either, or a lone one while the scale times the last gradient norm is below 128.
            `False` gives the exact rule of fairseq and torch.

    Examples:
        >>> loss_scale = gradjax.dynamic_loss_scale(1024.0)
        >>> float(loss_scale.update(finite=False).scale)
        512.0
    """
    checks.positive("init_scale", init_scale)
    fix = "For a fixed scale, use static_loss_scale."
    checks.require("scale_factor", scale_factor, lambda x: 1 < x < math.inf, "above 1", fix)
    checks.count("scale_window", scale_window)
    checks.fraction("tolerance", tolerance)
    checks.count("hysteresis", hysteresis)
    checks.flag("keep_on_bad_loss", keep_on_bad_loss)
    if hysteresis != 1 and tolerance != 0:
        raise ValueError(
            f"hysteresis={hysteresis} and tolerance={tolerance} are two rules for when an overflow "
            "shrinks the scale. Pass only one of them."
        )
    checks.non_negative("min_loss_scale", min_loss_scale)
    check_above_minimum("max_loss_scale", max_loss_scale, min_loss_scale)
    check_above_minimum("init_scale", init_scale, min_loss_scale)
    if threshold is not None:
        checks.positive("threshold", threshold)
        checks.require(
            "init_scale", init_scale, lambda x: x >= threshold, f"at least threshold={threshold}"
        )
    if backoff_factor is not None:
        checks.require("backoff_factor", backoff_factor, lambda x: 0 < x < 1, "between 0 and 1")
    return _start(
        init_scale,
        scale_factor=scale_factor,
        backoff_factor=1 / scale_factor if backoff_factor is None else backoff_factor,
        scale_window=scale_window,
        tolerance=tolerance,
        threshold=0.0 if threshold is None else threshold,
        min_loss_scale=min_loss_scale,
        max_loss_scale=max_loss_scale,
        hysteresis=hysteresis,
        keep_on_bad_loss=keep_on_bad_loss,
    )


def static_loss_scale(scale: Scalar) -> LossScale:
    """A loss scale that never changes. Steps that overflow are still skipped.

    Examples:
        >>> float(gradjax.static_loss_scale(128.0).update(finite=False).scale)
        128.0
    """
    checks.positive("scale", scale)
    return _start(
        scale,
        scale_factor=1.0,
        backoff_factor=1.0,
        scale_window=1,
        tolerance=0.0,
        threshold=0.0,
        min_loss_scale=0.0,
        max_loss_scale=math.inf,
    )


def scale_loss(loss: Scalar, state: Tree) -> Array:
    """The loss in at least float32, times the loss scale. It is for people who call `jax.grad`.

    Args:
        loss: The loss, or a gradient that a `custom_vjp` adds to the backward pass.
        state: Any tree that may hold a `LossScale`. Without one, the scale is 1.

    Examples:
        >>> state = gradjax.static_loss_scale(1024.0)
        >>> grad = jax.grad(lambda w: gradjax.scale_loss(3 * w, state))(1.0)
        >>> float(grad), float(gradjax.unscale(grad, state))
        (3072.0, 3.0)
    """
    scale = scale_in(state)
    return widen(loss) if scale is None else multiply(widen(loss), scale)


def unscale(grads: Tree, state: Tree) -> Tree:
    """The gradients of a loss from `scale_loss`, divided by the scale, in at least float32.

    Args:
        grads: From `jax.grad`. Flax's fp8 state among them is left as it is.
        state: The one that `scale_loss` was given.
    """
    scale = scale_in(state)
    inverse = 1.0 if scale is None else 1 / scale
    return map_gradients(lambda _, leaf: multiply(widen(leaf), inverse), grads)


def scale_in(state: Tree) -> Array | None:
    """The scale of the one `LossScale` in `state`, if there is one."""
    nodes = list(walk(read(state)))
    found = [node for node in nodes if isinstance(node.source, LossScale)]
    if len(found) > 1:
        raise ValueError(
            f"state holds {len(found)} loss scales, and only one can scale the loss. Keep the "
            "outermost, or pass only the state of the optimizer that these gradients are for."
        )
    if not found and any("overflows_since_shrink" in node.fields for node in nodes):
        raise ValueError(
            "state holds a loss scale as plain dicts, as from nnx.state or a checkpoint restored "
            "without a target. Pass the TrainState, optax state or nnx.Optimizer itself."
        )
    if not found and isinstance(state, (int, float, Array)):
        raise ValueError(
            f"state is the number {state!r}. Pass gradjax.static_loss_scale(scale), or None for no "
            "scaling."
        )
    return found[0].state.scale if found else None


def scale_growth(before: LossScale | None, after: LossScale | None) -> Scalar:
    """The factor by which a call has changed the loss scale."""
    return 1.0 if before is None or after is None else after.scale / before.scale


def can_diverge(node: Node) -> bool:
    """Whether the state can mark a run as diverged, as a guard and a loss scale can."""
    return node.kind.stage == "guard" or node.is_a(LossScale)


def check_above_minimum(name: str, scale: Scalar, minimum: float) -> None:
    """Raises unless a scale lies above `min_loss_scale`."""
    checks.require(name, scale, lambda x: x > minimum, f"above min_loss_scale={minimum}")


def _start(scale: Scalar, **settings: Any) -> LossScale:
    for name, value in settings.items():
        checks.concrete(name, value)
    # The settings are static, so they must be plain Python values.
    kinds: Any = {"scale_window": as_count, "hysteresis": as_count, "keep_on_bad_loss": bool}
    return LossScale(
        scale=jnp.array(scale, jnp.float32),
        hit_minimum=jnp.zeros((), bool),
        clean_steps=jnp.zeros((), jnp.int32),
        steps_since_change=jnp.zeros((), jnp.int32),
        overflows_since_shrink=jnp.zeros((), jnp.int32),
        **{name: kinds.get(name, float)(value) for name, value in settings.items()},
    )
