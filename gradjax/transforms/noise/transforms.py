"""The transforms that track the gradient noise scale and act on it."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from gradjax.core import checks
from gradjax.core.numerics import float32, multiply
from gradjax.core.optax_states import normalized_leaves, with_extra_args
from gradjax.core.registry import declare
from gradjax.core.sharding.layout import Layout
from gradjax.core.states import read, walk
from gradjax.core.trees import Path, Scalar, Tree, map_gradients
from gradjax.transforms.arrangement import check_optimizer
from gradjax.transforms.noise.estimate import NoiseScaleState
from gradjax.transforms.noise.tracker import Tracker


class AdaScaleState(NamedTuple):
    """The state of `adascale`."""

    tracker: NoiseScaleState
    adascale_gain: Array
    inner_state: Tree


declare(
    AdaScaleState,
    "the gain of adascale",
    inner=("inner_state",),
    parts=("tracker",),
    metrics=lambda state: {"gain": state.adascale_gain},
    keeps_gradients=True,
)


def track_noise_scale(
    decay: Scalar = 0.999,
    *,
    groups: Tree = None,
    base_batch_size: Scalar | None = None,
    consecutive: bool = False,
    batch_size: Scalar | None = None,
    min_variance: Scalar = 1e-6,
    sharded_over: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """Estimates the gradient noise scale (McCandlish et al., 2018). Updates pass through.

    It reads the extra argument `stats` from `value_and_grad`. K samples of total weight N, whose
    mean has the squared norm T and from which they lie a mean squared distance D, give

        sqr_norm = T - D / (K - 1)        variance = D * N / (K - 1)

    and each has a moving average. It reports `noise_scale`, and with groups
    `noise_scale/<group>`. `noise_estimate` reads the rest.

    Args:
        decay: The averages keep `decay ** (N / base_batch_size)` of their value at each step.
        groups: Labels as for `optax.partition`. Each group has its own averages.
        base_batch_size: The batch size whose gain is 1. The default is N / K.
        consecutive: With one sample a step, pairs each gradient with the previous one. That costs
            a copy of the gradients and is biased. `update` then takes `preconditioner=`, and the
            tracker must come before any transform that changes the gradients.
        batch_size: The examples in a step, for `consecutive` without `stats`.
        min_variance: The least variance that a group has at the base batch size, in the gain.
        sharded_over: As in `global_norm`, for `consecutive`.

    Examples:
        >>> tx = gradjax.track_noise_scale()
        >>> batch = jnp.array([1.0, 3.0])
        >>> grad_fn = gradjax.value_and_grad(lambda w, x: jnp.mean(w * x), microbatches=2)
        >>> _, grads, stats = grad_fn(0.0, batch, state=None)
        >>> estimate = gradjax.noise_estimate(tx.update(grads, tx.init(0.0), stats=stats)[1])
        >>> print(f"{estimate.variance:.1f} / {estimate.sqr_norm:.1f}")
        2.0 / 3.0
    """
    layout = Layout.of(sharded_over)
    tracker = Tracker(decay, layout, groups, base_batch_size, consecutive, batch_size, min_variance)

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Tree]:
        return updates, tracker.advance(updates, state, extra_args)[0]

    return optax.GradientTransformationExtraArgs(tracker.init, update)


def adascale(
    tx: optax.GradientTransformation,
    *,
    base_batch_size: Scalar,
    power: Scalar | None = None,
    decay: Scalar = 0.999,
    groups: Tree = None,
    consecutive: bool = False,
    batch_size: Scalar | None = None,
    min_variance: Scalar = 1e-6,
    sharded_over: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """AdaScale (Johnson et al., 2020): multiplies each group's update by its `gain ** power`.

    A learning rate that was tuned at `base_batch_size` then serves at larger batches. It reports
    `gain` and `noise_scale`. Other arguments are those of `track_noise_scale`.

    Args:
        tx: The optimizer, with the learning rate of the base batch size.
        base_batch_size: The batch size that the rate was tuned at.
        power: By default it is 0.5 for the parameters of an optimizer that normalizes its steps,
            such as Adam, RMSProp, Lion or Muon, and 1 for the others, as in AdaptDL. They are
            recognised by the fields of optax's states, so give it for an optimizer of your own.

    Examples:
        >>> tx = gradjax.adascale(optax.sgd(1.0), base_batch_size=1)
        >>> batch = jnp.array([1.0, 3.0])
        >>> grad_fn = gradjax.value_and_grad(lambda w, x: jnp.mean(w * x), microbatches=2)
        >>> _, grads, stats = grad_fn(0.0, batch, state=None)
        >>> print(f"{tx.update(grads, tx.init(0.0), stats=stats)[0]:.2f}")
        -2.50
    """
    checks.transformation(tx)
    checks.positive("base_batch_size", base_batch_size)
    if power is not None:
        checks.non_negative("power", power)
    layout = Layout.of(sharded_over)
    tracker = Tracker(decay, layout, groups, base_batch_size, consecutive, batch_size, min_variance)
    inner = with_extra_args(tx)

    def init(params: Tree) -> AdaScaleState:
        if isinstance(params, optax.LookaheadParams):
            raise ValueError(
                "adascale cannot scale the updates of optax.lookahead. Put adascale around the "
                "fast optimizer instead: optax.lookahead(gradjax.adascale(optimizer, ...), ...)."
            )
        state = AdaScaleState(tracker.init(params), jnp.ones((), jnp.float32), inner.init(params))
        check_optimizer(state)
        return state

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Tree]:
        noise, scale = tracker.advance(updates, state.tracker, extra_args)
        labels = tracker.labels(updates)
        gains = {name: noise.estimate([name]).gain(scale) for name in noise.noise_variance}
        normalized = set().union(*map(normalized_leaves, walk(read(state.inner_state))))

        @functools.cache
        def factor(label: str, is_normalized: bool) -> Array:
            default = 0.5 if is_normalized else 1.0
            return gains[label] ** float32(default if power is None else power)

        def scaled(path: Path, update: Array) -> Array:
            return (
                multiply(update, factor(labels[path], path in normalized))
                if path in labels
                else update
            )

        updates, inner_state = inner.update(updates, state.inner_state, params, **extra_args)
        updates = map_gradients(scaled, updates)
        return updates, AdaScaleState(noise, noise.estimate().gain(scale), inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
