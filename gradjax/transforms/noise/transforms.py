"""The transforms that track the gradient noise scale and act on it, by AdaptDL's estimator."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gradjax.core import checks
from gradjax.core.gradient_stats import GradientStats, Spread, preconditioning, stats_in
from gradjax.core.norms.samples import Samples, leaf_squares, wide_zeros
from gradjax.core.numerics import all_finite, divide, float32, forgotten, multiply, widen
from gradjax.core.optax_states import normalized_leaves, with_extra_args
from gradjax.core.prefix import Prefix, group_name, is_function, per_leaf
from gradjax.core.registry import declare
from gradjax.core.sharding.layout import Layout
from gradjax.core.states import read, walk
from gradjax.core.trees import Path, Scalar, Tree, differentiated, gradients, map_gradients
from gradjax.transforms import context
from gradjax.transforms.arrangement import check_optimizer
from gradjax.transforms.noise.estimate import NoiseScaleState

_NO_SAMPLES = """The noise scale needs two or more samples of the gradient, and {reason}. Either
- take them within a step: pass stats= from gradjax.value_and_grad(loss_fn, microbatches=2) \
(replicas= and axis_name= give samples too, except of leaves that are split over devices),
- take them from several calls: gradjax.accumulate(tx, every=2), or
- pair each step with the one before: give track_noise_scale or adascale the options \
consecutive=True and batch_size=."""

# Adam's divisor is out of date for a weight that has long had no gradient, and can make its next
# one look 1e12 times too noisy. So a preconditioned batch counts for at most this many usual ones.
_PRECONDITIONED_OUTLIER = 100.0
# The first batches have no usual ones to be limited by. They were outliers if one of the next few
# has samples whose squared norms are this many times smaller.
_EARLY_BATCHES = 3
_EARLY_OUTLIER = 100.0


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
    """Estimates the gradient noise scale. The updates pass through unchanged.

    The noise scale is the batch size at which a gradient's noise is as large as its signal. Larger
    batches gain little ([McCandlish et al., 2018](https://arxiv.org/abs/1812.06162)).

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
    """Raises the step size by as much as a larger batch has lowered the gradient's noise.

    The gain is the number of steps at `base_batch_size` that one step at the present size is worth,
    and each group's update is multiplied by `gain ** power`. A learning rate that was tuned at the
    base size then serves at larger ones. The method is AdaScale
    ([Johnson et al., 2020](https://arxiv.org/abs/2007.05105)). It reports `gain` and `noise_scale`.
    The other arguments are those of `track_noise_scale`.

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
            if path not in labels:
                return update
            return multiply(update, factor(labels[path], path in normalized))

        updates, inner_state = inner.update(updates, state.inner_state, params, **extra_args)
        updates = map_gradients(scaled, updates)
        return updates, AdaScaleState(noise, noise.estimate().gain(scale), inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


@dataclasses.dataclass(frozen=True)
class Tracker:
    """The settings of `track_noise_scale`, and its update.

    Attributes:
        decays_by_update: Whether the averages keep `decay` at each batch, whatever its size.
        outlier_limit: The most that one batch counts for, in usual batches.
    """

    decay: Scalar
    layout: Layout
    groups: Tree = None
    base_batch_size: Scalar | None = None
    consecutive: bool = False
    batch_size: Scalar | None = None
    min_variance: Scalar = 1e-6
    decays_by_update: bool = False
    outlier_limit: float | None = None

    def __post_init__(self) -> None:
        checks.decay(self.decay)
        checks.flag("consecutive", self.consecutive)
        checks.positive("min_variance", self.min_variance)
        for name in ("base_batch_size", "batch_size"):
            if getattr(self, name) is not None:
                checks.positive(name, getattr(self, name))

    def init(self, params: Tree) -> NoiseScaleState:
        """The state before any estimate."""
        params = differentiated(params)
        labels = self.groups(params) if is_function(self.groups) else self.groups
        names = sorted({group_name(label) for _, label in Prefix.of("groups", labels).entries})
        base_batch_size = 0 if self.base_batch_size is None else self.base_batch_size
        return NoiseScaleState(
            noise_sqr_norm={name: jnp.zeros((), jnp.float32) for name in names},
            noise_variance={name: jnp.zeros((), jnp.float32) for name in names},
            noise_weight=jnp.zeros((), jnp.float32),
            noise_biased=jnp.zeros((), bool),
            noise_progress=jnp.zeros((), jnp.float32),
            noise_base_batch_size=jnp.array(base_batch_size, jnp.float32),
            noise_min_variance=jnp.array(self.min_variance, jnp.float32),
            noise_previous_size=jnp.zeros((), jnp.float32),
            noise_previous=wide_zeros(params) if self.consecutive else None,
        )

    def labels(self, updates: Tree) -> dict[Path, str]:
        """Each gradient's group."""
        labels = per_leaf("groups", self.groups, updates)
        return {path: group_name(labels[path]) for path in gradients(updates)}

    def advance(
        self, updates: Tree, state: NoiseScaleState, extra_args: dict[str, Any]
    ) -> tuple[NoiseScaleState, Array]:
        """The state after this batch, and the batch's size in units of the base batch size."""
        checks.same_as_saved("consecutive", self.consecutive, state.noise_previous is not None)
        labels = self.labels(updates)
        if not labels:
            return state, jnp.ones((), jnp.float32)
        stats = stats_in(extra_args)
        spread = None if stats is None else stats.spread.of_leaves(list(labels))
        paired = spread is None or min(spread.most_samples) < 2
        if paired and not self.consecutive:
            reason = "there is no stats=" if stats is None else "stats= holds one"
            raise ValueError(_NO_SAMPLES.format(reason=reason))
        size = self._batch_size(stats, paired)
        total = size
        if spread is None or paired:
            spread = self._pair(updates, size, state, extra_args)
            total = size + state.noise_previous_size

        samples = jnp.min(spread.samples)
        base = divide(total, samples) if self.base_batch_size is None else self.base_batch_size
        base = float32(base)
        scale = jnp.where(size > 0, divide(size, base), 1.0)
        rate = forgotten(self.decay, 1.0 if self.decays_by_update else divide(total, base))

        # The copy of the gradients stays out of the selections below.
        before = state._replace(noise_previous=None)
        averaged = self._averaged(before, spread, labels, total, rate, paired)
        after = optax.tree.where(samples >= 2, averaged, before)._replace(
            noise_base_batch_size=base,
            noise_min_variance=float32(self.min_variance),
            noise_previous_size=size if paired else jnp.zeros_like(size),
        )
        gain = after.estimate().gain(scale)
        after = after._replace(noise_min_variance=before.noise_min_variance)
        after = after.with_progress(gain, self.min_variance)

        # A lone sample counts only as the first of a pair.
        is_used = (size > 0) & ((samples >= 2) | paired) & all_finite((spread, after))
        previous = state.noise_previous
        if paired:
            previous = _remember(updates, previous, is_used)
        return optax.tree.where(is_used, after, before)._replace(noise_previous=previous), scale

    def _batch_size(self, stats: GradientStats | None, paired: bool) -> Array:
        size: Scalar | None = self.batch_size
        if stats is not None and (size is None or not (paired or stats.counts_calls)):
            size = stats.weight
        if size is None:
            raise ValueError(
                "The noise scale is in examples, and the batch size is unknown. With "
                "consecutive=True pass batch_size= or stats=. If the batch's leaves differ in "
                "length, give gradjax.value_and_grad a weight_fn."
            )
        return float32(size)

    def _pair(
        self, updates: Tree, size: Array, state: NoiseScaleState, extra_args: Mapping[str, Any]
    ) -> Spread:
        """The spread of this step's gradient and the previous one, weighted by batch size."""
        leaves = gradients(updates)
        previous = gradients(state.noise_previous)
        share = divide(state.noise_previous_size, size + state.noise_previous_size)
        then = Samples.around([previous[path] for path in leaves], share)
        now = Samples.around([widen(leaf) for leaf in leaves.values()], 1 - share)

        preconditioner = extra_args.get("preconditioner")
        axes = context.layout_for(self.layout).axes(updates)
        squares = leaf_squares(list(leaves), preconditioning(preconditioner, updates), axes)
        both = then.merge(now, squares)
        return Spread(
            mean_square=squares(both.leaves),
            deviation=both.scatter,
            samples=jnp.full(len(leaves), jnp.where(share > 0, 2, 1), jnp.float32),
            paths=tuple(leaves),
            most_samples=(2,) * len(leaves),
            preconditioned=preconditioner is not None,
        )

    def _averaged(
        self,
        state: NoiseScaleState,
        spread: Spread,
        labels: Mapping[Path, str],
        total: Array,
        rate: Array,
        paired: bool,
    ) -> NoiseScaleState:
        """The bias-corrected averages, with this batch's two estimates blended in."""
        # The noise of the batch's mean adds `variance / total` to its squared norm.
        noise_of_mean = divide(spread.deviation, spread.samples - 1)
        leaf_sqr_norms = spread.mean_square - noise_of_mean
        leaf_variances = noise_of_mean * total

        # Real samples replace a biased history rather than blend into it.
        old_weight = jnp.where(state.noise_biased & (not paired), 0.0, state.noise_weight)
        if self.outlier_limit is not None:
            old_weight = jnp.where(self._began_with_outlier(state, spread, total), 0.0, old_weight)
        weight = optax.incremental_update(1.0, old_weight, rate)
        limit = self.outlier_limit or (_PRECONDITIONED_OUTLIER if spread.preconditioned else None)
        leaf_groups = np.array([labels[path] for path in spread.paths])
        sqr_norms = {}
        variances = {}
        for name, usual_variance in state.noise_variance.items():
            sqr_norm = jnp.sum(leaf_sqr_norms, where=leaf_groups == name)
            variance = jnp.sum(leaf_variances, where=leaf_groups == name)
            if limit is not None:
                usual_square = abs(state.noise_sqr_norm[name]) + divide(usual_variance, total)
                sqr_norm = _bounded(sqr_norm, limit * usual_square, old_weight)
                variance = _bounded(variance, limit * usual_variance, old_weight)
            sqr_norms[name] = sqr_norm
            variances[name] = variance

        step = divide(rate, weight)
        return state._replace(
            noise_sqr_norm=optax.incremental_update(sqr_norms, state.noise_sqr_norm, step),
            noise_variance=optax.incremental_update(variances, state.noise_variance, step),
            noise_weight=weight,
            noise_biased=jnp.asarray(paired),
        )

    def _began_with_outlier(self, state: NoiseScaleState, spread: Spread, total: Array) -> Array:
        """Whether the averages are of only a few batches, and are far above this one."""
        is_early = state.noise_weight < forgotten(self.decay, _EARLY_BATCHES + 0.5)
        sample_variance = divide(sum(state.noise_variance.values()) * spread.samples.min(), total)
        usual = sum(state.noise_sqr_norm.values()) + sample_variance
        return is_early & (usual > _EARLY_OUTLIER * jnp.sum(spread.mean_square + spread.deviation))


def _bounded(value: Array, bound: Array, history_weight: Array) -> Array:
    """The value within `±bound`. Without a history, or after only zeros, there is no bound."""
    return jnp.where((history_weight > 0) & (bound > 0), jnp.clip(value, -bound, bound), value)


def _remember(updates: Tree, previous: Tree, accept: Array) -> Tree:
    now = gradients(updates)
    return map_gradients(
        lambda path, old: jnp.where(accept, now.get(path, old).astype(old.dtype), old), previous
    )
