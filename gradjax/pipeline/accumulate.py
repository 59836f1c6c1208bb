"""Gathering several calls into one update."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from gradjax.core import checks, fp8
from gradjax.core.gradient_stats import GradientStats, masked_mean_error, preconditioning
from gradjax.core.norms.measurement import Measurement, unread
from gradjax.core.norms.rows import Rows, whole_leaves
from gradjax.core.norms.samples import Squares, leaf_squares
from gradjax.core.numerics import all_finite, as_count, counted, divide, float32
from gradjax.core.registry import declare
from gradjax.core.sharding import types
from gradjax.core.sharding.layout import Layout
from gradjax.core.states import find
from gradjax.core.trees import (
    Path,
    Tree,
    differentiated,
    gradients,
    is_none,
    named_leaves,
    with_leaves,
)
from gradjax.pipeline.batch import Addition, Batch
from gradjax.pipeline.branching import branch_to_read, zeros
from gradjax.pipeline.call import Call, Steps
from gradjax.pipeline.pipeline import Pipeline, Stages
from gradjax.pipeline.spikes import with_batch_size
from gradjax.transforms.noise.estimate import NoiseScaleState

# Takes gradients, and gives the leaves or layers whose norms are needed, if any.
RowsOf = Callable[[Tree], Mapping[Path, Rows] | None]

# Two full batches may differ in their weight by this factor, as counts of tokens do.
_USUAL_WEIGHT_RATIO = 1.1


def accumulate(
    tx: optax.GradientTransformation, every: int | optax.Schedule, *, sharded_over: Tree = None
) -> optax.GradientTransformationExtraArgs:
    """Runs `tx` once for every `every` calls, on the weighted mean of their gradients.

    A call weighs `stats.weight`, or 1 without `stats`. Beside the mean, `tx` gets a `stats` that
    describes all the samples of all the calls, the weighted mean of `value=`, and the last call's
    other arguments. So the step and the noise scale are the same however a batch is cut into
    calls, microbatches and replicas. The other calls give zero updates, and do not run `tx`.

    The extra argument `flush=True`, which may be traced, makes a call the last of its batch, even
    if the call itself is not finite.

    A call that is not finite, or has the weight 0, adds nothing and does not count. A batch that
    `skip_spikes` drops is discarded whole. It keeps one copy of the gradients in at least
    float32, and reports `updated`, `dropped`, `batch_size`, `batch_loss`, `batch_grad_norm` and
    `calls_per_update`.

    Args:
        tx: The optimizer, with any clipping. Its schedules count updates.
        every: The calls in a batch: a whole number, or a schedule of the updates made so far.
        sharded_over: As in `skip_nonfinite`.

    Examples:
        >>> tx = gradjax.accumulate(optax.sgd(1.0), every=2)
        >>> state = tx.init(jnp.zeros(()))
        >>> for grad in [1.0, jnp.nan, 3.0]:
        ...     update, state = tx.update(jnp.array(grad), state)
        ...     print(update)
        0.0
        0.0
        -2.0
    """
    if not callable(every):
        checks.count("every", every)
    accumulator = Accumulate(Layout.of(sharded_over), every)
    return Pipeline.of(tx).with_stage(accumulator=accumulator).transformation()


class BatchCounts(NamedTuple):
    """What `accumulate` has done so far.

    Attributes:
        batch_was_full: Whether the last call completed a batch.
        call_was_dropped: Whether the last call was not finite.
        last_batch_weight: The weight of the last batch that led to an update.
    """

    batch_was_full: Array
    call_was_dropped: Array
    dropped_calls: Array
    batch_updates: Array
    last_batch_weight: Array
    calls_per_update: Array


class AccumulateState(NamedTuple):
    """The state of `accumulate`."""

    batch: Batch
    batch_counts: BatchCounts
    inner_state: Tree


def batch_metrics(accumulator: Any) -> dict[str, Array]:
    """The metrics of `accumulate`, which `adaptive_batch` has too."""
    return {
        "batch_size": accumulator.batch_counts.last_batch_weight,
        "calls_per_update": accumulator.batch_counts.calls_per_update,
        "batch_loss": accumulator.batch.batch_loss,
    }


BATCH_COUNTS = declare(BatchCounts, "the counts of batches")
declare(
    AccumulateState,
    "accumulate",
    stage="accumulator",
    wrapper="accumulate",
    parts=("batch", "batch_counts"),
    metrics=batch_metrics,
)


@dataclasses.dataclass(frozen=True, eq=False)
class Accumulate:
    """The accumulator's settings and its rule. `adaptive_batch` builds on it."""

    name = "accumulate"
    steers_by_noise = False
    layout: Layout
    every: Any

    def start(self, state: Stages, params: Tree) -> Stages:
        """An empty batch."""
        fp8.refuse(params, self.name)
        no_updates = jnp.zeros((), jnp.int32)
        if callable(self.every):
            first = self.every(no_updates)
            checks.require("every(0)", first, lambda x: not math.isnan(x), "a number of calls")
        counts = BatchCounts(
            batch_was_full=jnp.zeros((), bool),
            call_was_dropped=jnp.zeros((), bool),
            dropped_calls=jnp.zeros((), jnp.int32),
            batch_updates=no_updates,
            last_batch_weight=jnp.zeros((), jnp.float32),
            calls_per_update=self._every_after(no_updates),
        )
        batch = Batch.empty(differentiated(params))
        return state._replace(accumulator=AccumulateState(batch, counts, None))

    def add(
        self, state: Stages, call: Call, is_finite: Any, rows_of: RowsOf
    ) -> tuple[Stages, Call, Array]:
        """Adds a finite call to the batch.

        It returns the state, the batch as one call, and whether that batch is full or flushed.
        """
        # The state may have been saved with another number of calls in a batch.
        every = self.calls_per_update(state.accumulator)
        state = resized(state, every, may_swing=True)
        counts = state.accumulator.batch_counts
        call, missing = _with_every_leaf(call, state.accumulator.batch.batch_mean)
        addition = Addition.of(call, state.accumulator.batch)
        is_single_call = self.name == "accumulate" and self.fewest_calls == 1
        if call.stats and call.stats.is_masked_mean and not is_single_call:
            raise ValueError(masked_mean_error(f"the calls of {self.name}"))
        can_average = all_finite((call.norm, addition.weight, addition.loss, addition.value))
        is_added = is_finite & can_average & (addition.weight > 0)

        # The spread of the samples costs a read of the gradients, so it is taken only if needed.
        tracks_noise = self.steers_by_noise or find(state.optimizer, NoiseScaleState)
        squares = _squares(call, addition) if tracks_noise else None
        batch = state.accumulator.batch.add(addition, is_added, squares, call.is_split)
        batch = batch.with_step(call.steps.last, addition.weight * call.norm, is_added)
        is_full = is_added & (batch.batch_calls >= every)
        shortfall = None
        if (flush := call.flush()) is not None:
            is_full |= flush & (batch.batch_calls > 0)
            shortfall = jnp.where(flush, _shortfall(batch, counts, every), 1.0)

        # The guard counts its own overflows.
        is_left_out = is_finite & ~can_average
        counts = counts._replace(
            batch_was_full=is_full,
            call_was_dropped=is_left_out,
            dropped_calls=counted(counts.dropped_calls, is_left_out),
        )
        accumulator = state.accumulator._replace(batch=batch, batch_counts=counts)
        accumulator, multiplier = self.after_adding(accumulator, is_added)

        means = gradients(batch.batch_mean)
        grads = with_leaves(call.grads, {path: means[path] for path in addition.leaves})
        measured, mean_square = _measure_if(is_full, grads, call, rows_of(grads), squares)
        stats = _stats_of(batch, call, addition, mean_square, self.fewest_calls)
        whole_batch = call.with_measurement(measured).replace(
            grads=grads,
            extra_args=_extra_args(call, batch, stats, state.optimizer),
            steps=Steps(batch.batch_first_step, call.steps.last, batch.batch_largest_step),
            batch_stats=stats,
            multiplier=multiplier,
            shortfall=shortfall,
            missing={path: means[path] for path in missing},
        )
        return state._replace(accumulator=accumulator), whole_batch, is_full

    def record(self, state: Stages, batch: Call, is_full: Array, is_applied: Array) -> Stages:
        """Counts an update, empties a full batch, and sets the size of the next one."""
        accumulator = state.accumulator
        counts = accumulator.batch_counts
        weight = accumulator.batch.batch_weight
        counts = counts._replace(
            batch_updates=counted(counts.batch_updates, is_applied),
            last_batch_weight=jnp.where(is_applied, weight, counts.last_batch_weight),
        )
        accumulator = accumulator._replace(
            batch=accumulator.batch.emptied(is_full), batch_counts=counts
        )
        state = state._replace(accumulator=accumulator)
        if callable(self.every):
            return resized(state, self.calls_per_update(accumulator), may_swing=True)
        return state

    def calls_per_update(self, accumulator: Any) -> Array:
        """The number of calls in a full batch."""
        return self._every_after(accumulator.batch_counts.batch_updates)

    def after_adding(self, accumulator: Any, is_added: Array) -> tuple[Any, Array | None]:
        """The state after a call, and the factor for the batch's updates, if there is one."""
        return accumulator, None

    def scales_updates(self, batch: Call) -> bool:
        """Whether that factor is known to differ from 1 at times."""
        return False

    @property
    def fewest_calls(self) -> int:
        """The least that `every` can be. A schedule may reach 2, so a tracker must be ready."""
        return 2 if callable(self.every) or checks.is_traced(self.every) else as_count(self.every)

    def _every_after(self, updates: Array) -> Array:
        every = self.every(updates) if callable(self.every) else as_count(self.every)
        return jnp.maximum(jnp.round(jnp.asarray(every)).astype(jnp.int32), 1)


def resized(state: Stages, every: Array, may_swing: bool) -> Stages:
    """The state for batches of `every` calls from now on. See `with_batch_size`."""
    counts = state.accumulator.batch_counts
    if state.spikes:
        spikes = with_batch_size(state.spikes, counts.calls_per_update, every, may_swing)
        state = state._replace(spikes=spikes)
    counts = counts._replace(calls_per_update=every)
    return state._replace(accumulator=state.accumulator._replace(batch_counts=counts))


def _with_every_leaf(call: Call, means: Tree) -> tuple[Call, list[Path]]:
    """The call with zeros for the leaves of `means` that it lacks, and the paths of those."""
    given = gradients(call.grads)
    missing = {path: mean for path, mean in gradients(means).items() if path not in given}
    if not missing:
        return call, []
    leaves = dict(named_leaves(call.grads))
    leaves |= {path: types.zeros_like(mean) for path, mean in missing.items()}
    structure = jax.tree.structure(means, is_leaf=is_none)
    grads = jax.tree.unflatten(structure, [leaves.get(path) for path, _ in named_leaves(means)])
    extra_args = dict(call.extra_args)
    if stats := call.stats:
        extra_args["stats"] = stats.replace(spread=stats.spread.with_zeros_for(list(missing)))
    return call.replace(grads=grads, extra_args=extra_args), list(missing)


def _squares(call: Call, addition: Addition) -> Squares:
    """A function that gives each leaf's squared norm, as the noise scale measures it."""
    axes = call.layout.axes(call.grads)
    if not call.layout.is_given:
        # `stats` may know over which axes the leaves are split.
        for path, known in addition.spread.split:
            axes[path] = types.union(axes.get(path, ()), filter(types.is_bound, known))
    precondition = preconditioning(call.extra_args.get("preconditioner"), call.grads)
    return leaf_squares(list(addition.leaves), precondition, axes)


def _measure_if(
    is_full: Array,
    grads: Tree,
    call: Call,
    rows: Mapping[Path, Rows] | None,
    squares: Squares | None,
) -> tuple[Measurement, Array]:
    """The mean's measurement and its leaves' `squares`, or zeros until the batch is full."""
    leaves = gradients(grads)
    if rows is None and squares is not None:
        # The compiler then finds the same sums in `squares`, and reads the mean only once.
        rows = whole_leaves(leaves)
    pending = unread(leaves, call.layout.axes(grads), rows)

    def read() -> tuple[list[Array], Array, Array]:
        measured = pending.read()
        if squares is None:
            return measured.sums, measured.norm(), jnp.zeros(len(leaves), jnp.float32)
        return measured.sums, measured.norm(), squares(list(leaves.values()))

    sums, norm, mean_square = branch_to_read(is_full, read, zeros, call.is_split)
    return dataclasses.replace(pending, sums=sums, known_norm=norm), mean_square


def _shortfall(batch: Batch, counts: BatchCounts, every: Array) -> Array:
    """How many times larger a full batch would be. The last call of an epoch is often small too."""
    in_calls = divide(float32(every), float32(batch.batch_calls))
    in_weight = divide(counts.last_batch_weight, batch.batch_weight)
    is_short = (in_calls > 1) | (in_weight > _USUAL_WEIGHT_RATIO)
    return jnp.where(is_short, jnp.maximum(in_calls, in_weight), 1.0)


def _stats_of(
    batch: Batch, call: Call, addition: Addition, mean_square: Array, fewest_calls: int
) -> GradientStats:
    """The `stats` that one call with all the batch's samples would have had."""
    spread = addition.spread.replace(
        mean_square=mean_square,
        deviation=batch.batch_deviation[addition.indices],
        samples=batch.batch_samples[addition.indices],
        most_samples=tuple(fewest_calls * count for count in addition.spread.most_samples),
        preconditioned=call.extra_args.get("preconditioner") is not None,
    )
    given = call.extra_args.get("stats")
    if given is None:
        return GradientStats(batch.batch_loss, batch.batch_weight, spread, counts_calls=True)
    return given.replace(loss=batch.batch_loss, weight=batch.batch_weight, spread=spread)


def _extra_args(call: Call, batch: Batch, stats: GradientStats, optimizer: Tree) -> dict[str, Any]:
    """The extra arguments for the whole batch. Only a tracker gets `stats` that nobody gave."""
    extra_args = dict(call.extra_args)
    if call.stats or find(optimizer, NoiseScaleState):
        extra_args["stats"] = stats
    # A single loss is in `batch_value`, since `batch_loss` may be that of `stats`.
    means = [batch.batch_value, batch.batch_loss]
    extra_args.update(zip(reversed(call.loss_keys), means, strict=False))
    for name in ("value_fn", "grad_fn"):
        if extra_args.get(name) is not None:
            extra_args[name] = functools.partial(_refuse, name)
    return extra_args


def _refuse(name: str, /, *args: Any, **keywords: Any) -> Any:
    """Stands in for a function of one call's data. Some trainers pass one to every optimizer."""
    raise ValueError(
        f"accumulate cannot pass {name}= on, because it sees only one call's data. Give "
        "the whole batch to one call, with gradjax.value_and_grad(microbatches=...)."
    )
