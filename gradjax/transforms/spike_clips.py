"""Clipping to a threshold that follows the recent norms."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from gradjax.core import checks
from gradjax.core.numerics import (
    NO_THRESHOLD,
    all_finite,
    as_count,
    at_least_zero,
    divide,
    float32,
    forgotten,
    root,
    shown_threshold,
)
from gradjax.core.registry import declare
from gradjax.core.sharding.layout import Layout
from gradjax.core.trees import Scalar, Tree
from gradjax.transforms import context
from gradjax.transforms.clipping import clip_factor
from gradjax.transforms.window import Window

# ZClip's averages take a spike as its clipped norm, so they cannot follow a large, lasting rise.
# After this many spikes in a row, they start again.
_LASTING_RISE = 100
# Without `max_norm`, the warm-up clips to this many times the mean of the norms so far.
_WARMUP_RATIO = 4.0


class Moments(NamedTuple):
    """The running mean and variance of the norm.

    Attributes:
        norm_count: The warm-up steps so far and, beyond those, the latest spikes in a row.
    """

    norm_mean: Array
    norm_variance: Array
    norm_count: Array

    @classmethod
    def empty(cls) -> "Moments":
        """The moments of no norms."""
        return cls(jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32), jnp.zeros((), jnp.int32))


class SpikeClipState(NamedTuple):
    """A history of norms, and the last step's norm, factor and threshold."""

    norm_history: Moments | Window
    spike_clip_grad_norm: Array
    spike_clip_factor: Array
    clip_threshold: Array


declare(
    SpikeClipState,
    "the history of a spike clip",
    metrics=lambda state: {
        "grad_norm": state.spike_clip_grad_norm,
        "clip_factor": state.spike_clip_factor,
        "clip_threshold": shown_threshold(state.clip_threshold),
    },
)


def clip_by_zscore(
    threshold: Scalar = 2.5,
    *,
    decay: Scalar = 0.97,
    warmup_steps: int = 25,
    max_norm: Scalar | None = None,
    eps: Scalar = 1e-6,
    sharded_over: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """Clips a gradient whose norm stands out from recent ones.

    The method is ZClip ([Kumar et al., 2025](https://arxiv.org/abs/2504.02507)). If a norm lies z
    deviations above the moving mean, and z is above `threshold`, it is clipped to
    `mean + deviation * threshold² / z`. That value also enters the averages. A norm of zero does
    not enter them, and after 100 spikes in a row the warm-up starts again. It reports `grad_norm`,
    `clip_factor` and `clip_threshold`, the norm above which this step would be clipped.

    Args:
        threshold: The z-score above which a norm is a spike.
        decay: The factor of the moving mean and variance.
        warmup_steps: The first steps only gather the mean and variance.
        max_norm: A fixed limit that holds as well. 1.0 gives ZClip's exact rule, and `math.inf`
            that rule without a limit. With `None` there is none either, but the warm-up clips to
            four times the mean of the norms so far.
        eps: Added to the deviation in z, and to the norm in the factor.
        sharded_over: As in `global_norm`.

    Examples:
        >>> tx = gradjax.clip_by_zscore(warmup_steps=2)
        >>> state = tx.init(jnp.zeros(()))
        >>> for norm in [1.0, 3.0, 102.0]:
        ...     update, state = tx.update(jnp.array(norm), state)
        >>> print(f"{update:.4f}")
        2.0625
    """
    checks.factor("threshold", threshold)
    checks.decay(decay)
    checks.count("warmup_steps", warmup_steps)
    if max_norm is not None:
        checks.limit("max_norm", max_norm)

    def rule(history: Moments, norm: Array) -> tuple[Moments, Array, Array]:
        mean, variance, count = history
        warmup = as_count(warmup_steps)
        is_warm = count >= warmup

        z_threshold = at_least_zero(threshold)
        deviation = root(variance)
        z_unit = deviation + at_least_zero(eps)
        early_bar = jnp.where((count > 0) & (max_norm is None), _WARMUP_RATIO * mean, jnp.inf)
        bar = jnp.where(is_warm, mean + z_threshold * z_unit, early_bar)
        is_spike = norm > bar
        # z = (norm - mean) / z_unit, which is infinite where the norms so far were all equal.
        one_over_z = divide(z_unit, norm - mean)
        lowered = jnp.where(is_warm, mean + deviation * z_threshold**2 * one_over_z, early_bar)
        clipped = jnp.where(is_spike, lowered, norm)

        # The warm-up is Welford's update: the exact mean and variance of the norms so far.
        rate = jnp.where(is_warm, forgotten(decay), 1 / (float32(count) + 1))
        new_mean = optax.incremental_update(clipped, mean, rate)
        square = (clipped - new_mean) * (clipped - jnp.where(is_warm, new_mean, mean))
        moments = Moments(
            norm_mean=new_mean,
            norm_variance=optax.incremental_update(square, variance, rate),
            norm_count=jnp.where(is_warm & ~is_spike, warmup, count + 1).astype(jnp.int32),
        )
        is_lasting = moments.norm_count - warmup >= _LASTING_RISE
        moments = optax.tree.where(is_lasting, Moments.empty(), moments)
        is_used = (norm > 0) & all_finite((norm, moments))
        moments = optax.tree.where(is_used, moments, history)

        cap = float32(jnp.inf if max_norm is None else max_norm)
        limit = jnp.minimum(jnp.where(is_spike, clipped, jnp.inf), cap)
        return moments, limit, jnp.minimum(bar, cap)

    return _clip_by_history(Moments.empty, rule, eps, sharded_over)


def clip_by_quantile(
    quantile: Scalar = 0.9, window: int = 1000, *, eps: Scalar = 1e-6, sharded_over: Tree = None
) -> optax.GradientTransformationExtraArgs:
    """Clips to a quantile of the earlier, unclipped norms, so that no limit has to be tuned.

    The method is AutoClip ([Seetharaman et al., 2020](https://arxiv.org/abs/2007.14469)). The first
    step is not clipped. It reports `grad_norm`, `clip_factor` and `clip_threshold`.

    Args:
        quantile: From 0 to 1. About `1 - quantile` of the steps are clipped.
        window: How many of the latest norms count, up to a million. Zeros and non-finite ones
            never do.
        eps: Added to the norm in the factor.
        sharded_over: As in `global_norm`.

    Examples:
        >>> tx = gradjax.clip_by_quantile(0.5)
        >>> state = tx.init(jnp.zeros(()))
        >>> for norm in [1.0, 3.0, 100.0]:
        ...     update, state = tx.update(jnp.array(norm), state)
        >>> print(f"{update:.4f}")
        2.0000
    """
    checks.fraction("quantile", quantile)
    checks.window(window, minimum=1)

    def empty() -> Window:
        checks.unscheduled("window", window, eps)
        return Window.empty(window)

    def rule(history: Window, norm: Array) -> tuple[Window, Array, Array]:
        checks.same_as_saved("window", window, history.size)
        limit = history.quantile(jnp.clip(float32(quantile), 0, 1))
        limit = jnp.where(history.window_length > 0, limit, jnp.inf)
        return history.push(norm, jnp.isfinite(norm) & (norm > 0)), limit, limit

    return _clip_by_history(empty, rule, eps, sharded_over)


def _clip_by_history(
    empty: Callable[[], Any], rule: Callable[[Any, Array], Any], eps: Scalar, sharded_over: Tree
) -> optax.GradientTransformationExtraArgs:
    """`rule(history, norm)` gives the next history, the norm to clip to, and the threshold."""
    checks.non_negative("eps", eps)
    layout = Layout.of(sharded_over)

    def init(params: Tree) -> SpikeClipState:
        return SpikeClipState(
            norm_history=empty(),
            spike_clip_grad_norm=jnp.zeros((), jnp.float32),
            spike_clip_factor=jnp.ones((), jnp.float32),
            clip_threshold=jnp.full((), NO_THRESHOLD, jnp.float32),
        )

    def update(updates: Tree, state: Tree, params: Tree = None, **_: Any) -> tuple[Tree, Tree]:
        norm = float32(context.measure(updates, layout).norm())
        history, limit, threshold = rule(state.norm_history, norm)
        factor = clip_factor(limit, norm, eps)
        state = SpikeClipState(history, norm, factor.value, jnp.minimum(threshold, NO_THRESHOLD))
        return factor.apply(updates), state

    return optax.GradientTransformationExtraArgs(init, update)
