"""Gathering several calls into one update."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from gradjax.core import checks, fp8
from gradjax.core.decision import decision_of
from gradjax.core.gradient_stats import GradientStats, preconditioning
from gradjax.core.norms import measurement
from gradjax.core.norms.measurement import Measurement
from gradjax.core.norms.rows import Rows, whole_leaves
from gradjax.core.norms.samples import Squares, leaf_squares
from gradjax.core.numerics import as_count, counted
from gradjax.core.optax_states import GATHERS_CALLS
from gradjax.core.registry import Incident, declare
from gradjax.core.sharding import types
from gradjax.core.sharding.layout import Layout
from gradjax.core.sharding.types import Axes
from gradjax.core.states import Node, find, followers, walk
from gradjax.core.trees import Path, Tree, differentiated, gradients, with_leaves
from gradjax.transforms.batching.batch import Addition, Batch, BatchCounts
from gradjax.transforms.noise.estimate import NoiseScaleState
from gradjax.transforms.wrapping import context
from gradjax.transforms.wrapping.agreement import agreed_norm
from gradjax.transforms.wrapping.branching import branch, zeros
from gradjax.transforms.wrapping.call import Call, Steps
from gradjax.transforms.wrapping.wrapper import Wrapper


class AccumulateState(NamedTuple):
    """The state of `accumulate`."""

    batch: Batch
    batch_counts: BatchCounts
    inner_state: Tree


def _metrics(state: AccumulateState) -> dict[str, Array]:
    counts = state.batch_counts
    return {"batch_size": counts.last_batch_weight, "calls_per_update": counts.calls_per_update}


def _dropped_calls(node: Node) -> Incident | None:
    count = int(node.state.batch_counts.dropped_calls)
    text = (
        f"accumulate has left out {count} of the calls, because their loss or gradients were not "
        "finite. Look at the data and the forward pass."
    )
    return Incident(0, text) if count else None


def _optimizer_follows(node: Node) -> str | None:
    later = walk(followers(node))
    if not any(set(other.kind.moments) & set(other.kind.mirrors) for other in later):
        return None
    return (
        "An optimizer follows accumulate or adaptive_batch in an optax.chain. It will take a "
        "step on every call, mostly with zero gradients. Put the optimizer inside: "
        "gradjax.accumulate(optax.chain(clip, optimizer), every)."
    )


ACCUMULATE = declare(
    AccumulateState,
    "accumulate",
    inner=("inner_state",),
    parts=("batch", "batch_counts"),
    order=GATHERS_CALLS._replace(name="accumulate"),
    warning=_optimizer_follows,
    metrics=_metrics,
    decision=lambda state: state.batch_counts.decision(),
    gathered=lambda state: (state.batch.batch_calls, state.batch.batch_loss),
    incident=_dropped_calls,
)


def accumulate(
    tx: optax.GradientTransformation, every: int | optax.Schedule, *, sharded_over: Tree = None
) -> optax.GradientTransformationExtraArgs:
    """Runs `tx` once for every `every` calls, on the weighted mean of their gradients.

    A call weighs `stats.weight`, or 1 without `stats`. Beside the mean, `tx` gets a `stats` that
    describes all the samples of all the calls, the weighted mean of `value=`, and the last call's
    other arguments. So the step and the noise scale are the same however a batch is cut into
    calls, microbatches and replicas. The other calls give zero updates, and do not run `tx`.

    A call that is not finite, or has the weight 0, adds nothing and does not count. A batch that
    `skip_spikes` drops inside is discarded whole. It keeps one copy of the gradients in at least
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
    return _Accumulate(tx, Layout.of(sharded_over), every).transformation()


class Gathered(NamedTuple):
    """The result of `Gathering.gather`.

    Attributes:
        whole_batch: The call that `tx` gets if the batch is full.
        stats: Those of the whole batch, even if the calls had none.
        accepted: Whether this call was added to the batch.
        updated: Whether it completed a batch that was not dropped.
    """

    output: Tree
    state: Any
    whole_batch: Call
    stats: GradientStats
    accepted: Array
    updated: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Gathering(Wrapper):
    """A wrapper whose state has the fields of `AccumulateState`."""

    def without_calls(self, params: Tree, every: Any) -> AccumulateState:
        """The state before the first call."""
        fp8.refuse(params, "accumulate")
        batch = Batch.empty(differentiated(params))
        return AccumulateState(batch, BatchCounts.start(every), self.tx.init(params))

    def rows_wanted(self, grads: Tree, state: Any, outer: Layout) -> None:
        """Of a single call only the total is needed: the transforms inside see the mean."""

    def gather(self, call: Call, state: Any, every: Array, fewest_calls: int) -> Gathered:
        """Adds the call to the batch, and passes the batch on once it has `every` calls.

        `fewest_calls` is the least that `every` can be, as far as that is known when tracing.
        """
        layout = context.layout_for(self.layout)
        peers = layout.peers(call.grads)
        addition = Addition.of(call, peers)
        norm = agreed_norm(self.measure(call, state), peers)
        finite = jnp.isfinite(norm) & addition.has_finite_losses
        accepted = call.proceeds & finite & (addition.weight > 0)

        squares = None
        if find(state, NoiseScaleState):
            precondition = preconditioning(call.extra_args.get("preconditioner"), call.grads)
            squares = leaf_squares(
                list(addition.leaves), precondition, _split_axes(layout, call, addition)
            )
        batch = state.batch.add(addition, accepted, squares)
        batch = batch.with_steps(call.steps, addition.weight * norm, accepted)
        is_full = accepted & (batch.batch_calls >= every)

        means = gradients(batch.batch_mean)
        grads = with_leaves(call.grads, {path: means[path] for path in addition.leaves})
        measured, mean_square = self._measure_if(is_full, grads, state.inner_state, squares)
        stats = _stats_of(batch, call, addition, mean_square, fewest_calls)
        extra_args = _extra_args(call.extra_args, batch, stats, state.inner_state)
        steps = Steps(batch.batch_first_step, call.steps.last, batch.batch_largest_step)
        whole_batch = call.replace(grads=grads, extra_args=extra_args, steps=steps).only_if(is_full)
        output, inner_state = self.pass_on(whole_batch, state.inner_state, measured)

        updated = is_full & ~jnp.asarray(decision_of(inner_state, state.inner_state).dropped)
        old = state.batch_counts
        counts = old._replace(
            batch_was_full=is_full,
            call_was_dropped=~finite,
            dropped_calls=counted(old.dropped_calls, ~finite),
            batch_updates=counted(old.batch_updates, updated),
            last_batch_weight=jnp.where(updated, batch.batch_weight, old.last_batch_weight),
        )
        state = state._replace(
            batch=batch.emptied(is_full),
            batch_counts=call.if_it_arrived(counts, old),
            inner_state=inner_state,
        )
        return Gathered(output, state, whole_batch, stats, accepted, updated)

    def _measure_if(
        self, is_full: Array, grads: Tree, inner_state: Tree, squares: Squares | None
    ) -> tuple[Measurement, Array]:
        """The mean's measurement and its leaves' `squares`, or zeros until the batch is full."""
        layout = context.layout_for(self.layout)
        leaves = gradients(grads)
        rows: Mapping[Path, Rows] | None = self.rows_wanted_inside(grads, inner_state, layout)
        if rows is None and squares is not None:
            # The compiler then finds the same sums in `squares`, and reads the mean only once.
            rows = whole_leaves(leaves)
        unread = measurement.unread(leaves, layout.axes(grads), rows)

        def read() -> tuple[list[Array], Array, Array]:
            measured = unread.read()
            if squares is None:
                return measured.sums, measured.norm(), jnp.zeros(len(leaves), jnp.float32)
            return measured.sums, measured.norm(), squares(list(leaves.values()))

        sums, norm, mean_square = branch(is_full, read, zeros)
        return dataclasses.replace(unread, sums=sums, known_norm=norm), mean_square


@dataclasses.dataclass(frozen=True, eq=False)
class _Accumulate(Gathering):
    every: Any

    def start(self, params: Tree) -> AccumulateState:
        no_updates = jnp.zeros((), jnp.int32)
        if callable(self.every):
            checks.require(
                "every(0)", self.every(no_updates), lambda x: not math.isnan(x), "a number of calls"
            )
        return self.without_calls(params, self._every_after(no_updates))

    def run(self, call: Call, state: AccumulateState) -> tuple[Tree, AccumulateState]:
        every = self._every_after(state.batch_counts.batch_updates)
        # A schedule may reach 2 at any time, so a tracker inside must be ready for samples.
        is_fixed = not callable(self.every) and not checks.is_traced(self.every)
        gathered = self.gather(call, state, every, as_count(self.every) if is_fixed else 2)
        counts = gathered.state.batch_counts
        counts = counts._replace(calls_per_update=self._every_after(counts.batch_updates))
        return gathered.output, gathered.state._replace(batch_counts=counts)

    def _every_after(self, updates: Array) -> Array:
        every = self.every(updates) if callable(self.every) else as_count(self.every)
        return jnp.maximum(jnp.round(jnp.asarray(every)).astype(jnp.int32), 1)


def _split_axes(layout: Layout, call: Call, addition: Addition) -> dict[Path, Axes]:
    """The axes over which the leaves are split. Without a layout, `stats` may know them."""
    axes = layout.axes(call.grads)
    if not layout.is_given:
        for path, known in addition.spread.split:
            axes[path] = types.union(axes.get(path, ()), filter(types.is_bound, known))
    return axes


def _stats_of(
    batch: Batch, call: Call, addition: Addition, mean_square: Array, fewest_calls: int
) -> GradientStats:
    """The `stats` that one call with all the batch's samples would have had."""
    places = batch.places_of(list(addition.leaves))
    spread = addition.spread.replace(
        mean_square=mean_square,
        deviation=batch.batch_deviation[places],
        samples=batch.batch_samples[places],
        most_samples=tuple(fewest_calls * count for count in addition.spread.most_samples),
        preconditioned=call.extra_args.get("preconditioner") is not None,
    )
    given = call.extra_args.get("stats")
    if given is None:
        return GradientStats(batch.batch_loss, batch.batch_weight, spread, counts_calls=True)
    return given.replace(loss=batch.batch_loss, weight=batch.batch_weight, spread=spread)


def _extra_args(
    given: dict[str, Any], batch: Batch, stats: GradientStats, inner_state: Tree
) -> dict[str, Any]:
    """The extra arguments for the whole batch. Only a tracker gets `stats` that nobody gave."""
    extra_args = dict(given)
    if given.get("stats") is not None or find(inner_state, NoiseScaleState):
        extra_args["stats"] = stats
    if given.get("value") is not None:
        extra_args["value"] = batch.batch_value
    return extra_args
