"""A batch size that follows the noise scale."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gradjax.core import checks
from gradjax.core.numerics import LARGEST_COUNT, as_count, at_least_zero, counted, float32
from gradjax.core.registry import declare
from gradjax.core.sharding.layout import Layout
from gradjax.core.states import find
from gradjax.core.trees import Scalar, Tree
from gradjax.pipeline.accumulate import Accumulate, BatchCounts, batch_metrics, resized
from gradjax.pipeline.batch import Batch
from gradjax.pipeline.call import Call
from gradjax.pipeline.pipeline import Pipeline, Stages
from gradjax.transforms.noise.estimate import SteeringNoiseState
from gradjax.transforms.noise.transforms import AdaScaleState, Tracker

# An update closes this share of the gap between the logarithms of the batch and of its target.
_APPROACH = 0.1
_FASTEST_GROWTH = 1.25
_FASTEST_SHRINKING = 0.98
# One batch adds at most this many usual ones to the tracker's averages.
_OUTLIER_LIMIT = 4.0
_LOWEST_RELATIVE_PEAK = 0.05

_TRACK_THEIR_ITERATES = {
    optax.contrib.ScheduleFreeState: "A schedule-free optimizer",
    optax.LookaheadState: "optax.lookahead",
    optax.contrib.ProdigyState: "Prodigy",
}


class AdaptiveBatchState(NamedTuple):
    """The state of `adaptive_batch`.

    Attributes:
        exact_every: The calls for each update before rounding, so that small moves add up.
        accepted_calls: The calls that were added to a batch, which `lr_multiplier` counts.
    """

    batch: Batch
    batch_counts: BatchCounts
    inner_state: Tree
    steering: SteeringNoiseState
    exact_every: Array
    accepted_calls: Array


def _metrics(accumulator: AdaptiveBatchState) -> dict[str, Array]:
    return batch_metrics(accumulator) | {"noise_scale": accumulator.steering.estimate().noise_scale}


declare(
    AdaptiveBatchState,
    "the size of the adaptive batch",
    stage="accumulator",
    wrapper="adaptive_batch",
    parts=("batch", "batch_counts", "steering"),
    metrics=_metrics,
)


def adaptive_batch(
    tx: optax.GradientTransformation,
    *,
    max_every: int,
    min_every: int = 2,
    fraction: Scalar = 1.0,
    power: Scalar = 0.5,
    decay: Scalar = 0.95,
    lr_multiplier: Callable[[Array], Scalar] | None = None,
    sharded_over: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """`accumulate`, with a number of calls for each update that follows the noise scale.

    It tracks the noise scale itself, starts at `min_every`, and after each update moves

        every  toward  fraction * noise_scale / (weight of a call)

    by at most 25% up or 2% down. The updates of `tx` are multiplied by

        (every / min_every) ** power * lr_multiplier(calls)

    A batch that `flush=` cuts short has its own number of calls in place of `every` there. The
    loop, the data loader and the compiled step stay as they are. It reports what `accumulate` does,
    and `noise_scale`.

    Args:
        tx: The optimizer, with a constant learning rate that suits a batch of `min_every` calls.
        max_every: The most calls in a batch.
        min_every: The fewest. A batch needs two samples, so 1 is only for calls that have several.
        fraction: The batch to aim for, as a share of the noise scale.
        power: 0.5 suits Adam and 1 suits SGD. Use 0, and no `lr_multiplier`, with `adascale` and
            with whatever tracks its own iterates or reads `params + updates`. Those are
            refused otherwise.
        decay: The share of the noise averages that an update keeps.
        lr_multiplier: Warm-up and decay, as a schedule with a peak of 1. It counts the accepted
            calls, this one included, because the number of updates is not known in advance.
        sharded_over: As in `skip_nonfinite`.

    Examples:
        >>> tx = gradjax.adaptive_batch(optax.sgd(0.1), max_every=8)
        >>> def call(state, grads):
        ...     return tx.update(grads, state)[1], None
        >>> noisy = 1 + 10 * jax.random.normal(jax.random.key(0), (200, 1000))
        >>> state, _ = jax.lax.scan(call, tx.init(jnp.zeros(1000)), noisy)
        >>> int(gradjax.metrics(state)["calls_per_update"])
        8
    """
    checks.count("min_every", min_every)
    checks.count("max_every", max_every, minimum=1 if checks.is_traced(min_every) else min_every)
    checks.factor("fraction", fraction)
    checks.non_negative("power", power)
    if lr_multiplier is not None and not callable(lr_multiplier):
        raise ValueError(
            f"lr_multiplier must be a function of the number of calls, got {lr_multiplier!r}."
        )
    layout = Layout.of(sharded_over)
    tracker = Tracker(decay, layout, decays_by_update=True, outlier_limit=_OUTLIER_LIMIT)
    accumulator = AdaptiveBatch(
        layout, as_count(min_every), as_count(max_every), fraction, power, lr_multiplier, tracker
    )
    return Pipeline.of(tx).with_stage(accumulator=accumulator).transformation()


@dataclasses.dataclass(frozen=True, eq=False)
class AdaptiveBatch(Accumulate):
    """An accumulator that steers the size of its batches. Its `every` is the least of them."""

    name = "adaptive_batch"
    steers_by_noise = True
    max_every: Any
    fraction: Scalar
    power: Scalar
    lr_multiplier: Callable[[Array], Scalar] | None
    tracker: Tracker

    def start(self, state: Stages, params: Tree) -> Stages:
        """An empty batch of the least size, and no estimate of the noise yet."""
        self._check_scalable(state.optimizer)
        if self.lr_multiplier is not None:
            first = self.lr_multiplier(jnp.ones((), jnp.int32))
            checks.require("lr_multiplier(1)", first, math.isfinite, "a finite number")
            _check_is_relative(self.lr_multiplier)
        elif self._can_grow:
            _check_is_unscheduled(state.optimizer)
        accumulator = AdaptiveBatchState(
            **super().start(state, params).accumulator._asdict(),
            steering=SteeringNoiseState(*self.tracker.init(params)),
            exact_every=jnp.array(self.every, jnp.float32),
            accepted_calls=jnp.zeros((), jnp.int32),
        )
        return state._replace(accumulator=accumulator)

    def calls_per_update(self, accumulator: AdaptiveBatchState) -> Array:
        """The number of calls in a full batch."""
        return jnp.round(self._bounded(accumulator.exact_every)).astype(jnp.int32)

    def after_adding(
        self, accumulator: AdaptiveBatchState, is_added: Array
    ) -> tuple[AdaptiveBatchState, Array | None]:
        """Counts the call, and works out the factor for the updates of a batch of this size."""
        accepted_calls = counted(accumulator.accepted_calls, is_added)
        accumulator = accumulator._replace(accepted_calls=accepted_calls)
        if not self._has_multiplier and not checks.is_traced(self.power) and self.power == 0:
            return accumulator, None
        calls = jnp.minimum(
            accumulator.batch.batch_calls, accumulator.batch_counts.calls_per_update
        )
        multiplier = (float32(calls) / float32(self.every)) ** float32(self.power)
        if self.lr_multiplier is not None:
            multiplier *= at_least_zero(self.lr_multiplier(accepted_calls))
        return accumulator, multiplier

    def scales_updates(self, batch: Call) -> bool:
        """Whether that factor is known to differ from 1 at times."""
        may_resize = self._can_grow or batch.shortfall is not None
        has_power = not checks.is_traced(self.power) and self.power != 0
        return self._has_multiplier or bool(may_resize and has_power)

    def record(self, state: Stages, batch: Call, is_full: Array, is_applied: Array) -> Stages:
        """Also moves the size toward the noise scale, after an update on a full batch."""
        accumulator = state.accumulator
        steers = is_applied if batch.shortfall is None else is_applied & (batch.shortfall <= 1)
        steering, exact_every = optax.tree.where(
            steers,
            self._steered(accumulator, batch),
            (accumulator.steering, accumulator.exact_every),
        )
        accumulator = accumulator._replace(steering=steering, exact_every=exact_every)
        state = super().record(state._replace(accumulator=accumulator), batch, is_full, is_applied)
        return resized(state, self.calls_per_update(accumulator), may_swing=False)

    def _steered(
        self, accumulator: AdaptiveBatchState, batch: Call
    ) -> tuple[SteeringNoiseState, Array]:
        """The tracker and `exact_every` after an update."""
        stats = batch.batch_stats
        if min(stats.spread.most_samples, default=2) < 2:
            raise ValueError(
                "With min_every=1 a batch holds one sample, from which no noise scale follows. "
                "Use min_every=2, or pass stats= from gradjax.value_and_grad(microbatches=2)."
            )
        steering = self.tracker.advance(batch.grads, accumulator.steering, {"stats": stats})[0]

        weight_of_call = float32(stats.weight) / float32(accumulator.batch.batch_calls)
        target = at_least_zero(self.fraction) * steering.estimate().noise_scale / weight_of_call
        step = _APPROACH * jnp.log(target / accumulator.exact_every)
        step = jnp.clip(step, math.log(_FASTEST_SHRINKING), math.log(_FASTEST_GROWTH))
        # Without an estimate the noise scale is NaN, and the batch holds its size.
        exact_every = accumulator.exact_every * jnp.exp(jnp.where(jnp.isnan(step), 0.0, step))
        return SteeringNoiseState(*steering), self._bounded(exact_every)

    @property
    def _has_multiplier(self) -> bool:
        """One that ignores the calls and gives 1 only says that a schedule in tx is meant."""
        first = self.lr_multiplier(jnp.ones((), jnp.int32)) if self.lr_multiplier else 1
        return not (isinstance(first, (int, float)) and first == 1)

    @property
    def _can_grow(self) -> bool:
        is_known = not checks.is_traced(self.every) and not checks.is_traced(self.max_every)
        return is_known and bool(self.max_every > self.every)

    def _bounded(self, every: Array) -> Array:
        return jnp.clip(every, float32(self.every), float32(self.max_every))

    def _check_scalable(self, optimizer: Tree) -> None:
        if any(map(checks.is_traced, (self.power, self.every, self.max_every))):
            return
        if self.power != 0 and find(optimizer, AdaScaleState):
            raise ValueError(
                f"adascale and power={self.power} would both raise the learning rate with the "
                "batch. Pass power=0 to adaptive_batch, or leave adascale out."
            )
        grows = self.power != 0 and self._can_grow
        for kind, name in _TRACK_THEIR_ITERATES.items():
            if (grows or self._has_multiplier) and find(optimizer, kind):
                raise ValueError(
                    f"{name} tracks its own iterates, so its updates must be applied as they are. "
                    "Pass power=0 and no lr_multiplier to adaptive_batch."
                )


def _check_is_relative(lr_multiplier: Callable[[Array], Scalar]) -> None:
    """A schedule of learning rates, given in place of a relative one, would stall the run."""
    calls = np.geomspace(1, LARGEST_COUNT, 200).astype(np.int32)
    with jax.ensure_compile_time_eval():
        peak = jnp.max(jax.vmap(lr_multiplier)(jnp.asarray(calls)))
    if not checks.is_traced(peak) and 0 < float(peak) < _LOWEST_RELATIVE_PEAK:
        raise ValueError(
            f"lr_multiplier peaks at about {float(peak):.2g}, and it multiplies the learning rate "
            "that tx already has. Give it a peak of 1, and keep the rate itself in tx."
        )


def _check_is_unscheduled(optimizer: Tree) -> None:
    """A schedule inside counts updates, and nobody knows how many of them there will be."""
    injected = find(optimizer, optax.InjectStatefulHyperparamsState)
    injects_a_schedule = any(state.hyperparams_states for state in injected)
    if injects_a_schedule or find(optimizer, optax.ScaleByScheduleState):
        raise ValueError(
            "tx has a schedule, which counts updates. They become rarer as the batch grows, so it "
            "would not reach its end. Give tx a constant rate, and pass the schedule to "
            "adaptive_batch as lr_multiplier, with a peak of 1. If it is meant to count updates, "
            "pass lr_multiplier=lambda calls: 1.0."
        )
