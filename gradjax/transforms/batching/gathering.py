"""What `accumulate` and `adaptive_batch` share: adding a call to the batch, and passing it on."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from gradjax.core import checks, fp8
from gradjax.core.decision import decision_of
from gradjax.core.gradient_stats import GradientStats, preconditioning
from gradjax.core.norms import measurement
from gradjax.core.norms.measurement import Measurement
from gradjax.core.norms.rows import Rows, whole_leaves
from gradjax.core.norms.samples import Squares, leaf_squares
from gradjax.core.numerics import counted, divide, float32
from gradjax.core.sharding import types
from gradjax.core.sharding.layout import Layout
from gradjax.core.sharding.types import Axes
from gradjax.core.states import find
from gradjax.core.trees import (
    Leaves,
    Path,
    Tree,
    differentiated,
    gradients,
    map_named,
    named_leaves,
    with_leaves,
)
from gradjax.transforms.batching.addition import Addition, with_every_leaf
from gradjax.transforms.batching.batch import Batch, BatchCounts
from gradjax.transforms.noise.estimate import NoiseScaleState
from gradjax.transforms.spike_state import with_batch_size
from gradjax.transforms.wrapping import context
from gradjax.transforms.wrapping.agreement import agreed_flag, agreed_norm
from gradjax.transforms.wrapping.branching import branch, zeros
from gradjax.transforms.wrapping.call import BatchFacts, Call, Steps
from gradjax.transforms.wrapping.wrapper import Wrapper

# Two full batches may differ in their weight by this factor, as counts of tokens do.
_USUAL_WEIGHT_RATIO = 1.1


class Gathered(NamedTuple):
    """The result of `Gathering.gather`.

    Attributes:
        whole_batch: The call that `tx` gets if the batch is full.
        stats: Those of the whole batch, even if the calls had none.
        accepted: Whether this call was added to the batch.
        updated: Whether it completed a batch that was not dropped.
        is_short: Whether it flushed a batch that is smaller than the usual one.
        calls: The calls in the batch, this one included if it was accepted.
    """

    output: Tree
    state: Any
    whole_batch: Call
    stats: GradientStats
    accepted: Array
    updated: Array
    is_short: Array
    calls: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Gathering(Wrapper):
    """A wrapper whose state has the fields of `AccumulateState`."""

    def without_calls(self, params: Tree, every: Any) -> tuple[Batch, BatchCounts, Tree]:
        """Those fields before the first call."""
        fp8.refuse(params, "accumulate")
        batch = Batch.empty(differentiated(params))
        return batch, BatchCounts.start(every), self.tx.init(params)

    def rows_wanted(self, grads: Tree, state: Any, outer: Layout) -> None:
        """Of a single call only the total is needed: the transforms inside see the mean."""

    def with_every(self, state: Any, every: Array, may_swing: bool = True) -> Any:
        """The state for batches of `every` calls from now on. See `with_batch_size`."""
        counts = state.batch_counts
        return state._replace(
            batch_counts=counts._replace(calls_per_update=every),
            inner_state=with_batch_size(
                state.inner_state, counts.calls_per_update, every, may_swing
            ),
        )

    def gather(
        self,
        call: Call,
        state: Any,
        every: Array,
        fewest_calls: int,
        multiplier_for: Callable[[Array, Array], Array | None] = lambda calls, accepted: None,
    ) -> Gathered:
        """Adds the call to the batch, and passes the batch on if it is full or flushed.

        Args:
            call: It may have the extra argument `flush`.
            state: The state before it.
            every: The calls in a full batch.
            fewest_calls: The least that `every` can be, as far as that is known when tracing.
            multiplier_for: Takes `calls` and `accepted` as in `Gathered`, and gives the factor for
                the updates, if there is one.
        """
        # The state may have been saved with another number of calls in a batch.
        state = self.with_every(state, every)
        layout = context.layout_for(self.layout)
        peers = layout.peers(call.grads)
        norm = agreed_norm(self.measure(call, state), peers)
        given = dict(named_leaves(call.grads))
        call = with_every_leaf(call, state.batch.batch_mean)
        addition = Addition.of(call, state.inner_state, peers)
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
        facts = BatchFacts(multiplier_for(batch.batch_calls, accepted))
        flush = agreed_flag(call.extra_args, "flush", peers)
        is_short = jnp.zeros((), bool)
        if flush is not None:
            is_full |= flush & call.proceeds & finite & (batch.batch_calls > 0)
            shortfall = jnp.where(flush, _shortfall(batch, state.batch_counts, every), 1.0)
            facts = facts._replace(shortfall=shortfall)
            is_short = shortfall > 1

        means = gradients(batch.batch_mean)
        grads = with_leaves(call.grads, {path: means[path] for path in addition.leaves})
        measured, mean_square = self._measure_if(is_full, grads, state.inner_state, squares)
        stats = _stats_of(batch, call, addition, mean_square, fewest_calls)
        extra_args = _extra_args(call.extra_args, addition, batch, stats, state.inner_state)
        steps = Steps(batch.batch_first_step, call.steps.last, batch.batch_largest_step)
        whole_batch = call.replace(grads=grads, extra_args=extra_args, steps=steps)
        whole_batch = whole_batch.of_batch(facts).only_if(is_full)
        missing = {path: mean for path, mean in means.items() if given.get(path) is None}
        if missing:
            whole_batch = whole_batch.changing(functools.partial(_unless_frozen, missing))
        output, inner_state = self.pass_on(whole_batch, state.inner_state, measured)
        if missing and call.output.given_grads is not None:
            output = map_named(functools.partial(_none_if_frozen, missing), output)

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
        calls = batch.batch_calls
        return Gathered(output, state, whole_batch, stats, accepted, updated, is_short, calls)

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


def _unless_frozen(missing: Leaves, path: Path, update: Array) -> Array:
    """A parameter that had no gradient in any call of the batch stays, even under weight decay.

    `missing` holds the batch's mean for each leaf that this call has no gradient for.
    """
    if path not in missing:
        return update
    return jnp.where(jnp.any(missing[path] != 0), update, jnp.zeros_like(update))


def _none_if_frozen(missing: Leaves, path: Path, update: Array) -> Array | None:
    """Such a parameter's update is `None`, as in optax. Under `jit` that cannot be known."""
    is_known = path in missing and not checks.is_traced(update)
    return None if is_known and not jnp.any(missing[path] != 0) else update


def _shortfall(batch: Batch, counts: BatchCounts, every: Array) -> Array:
    """How many times larger a full batch would be. The last call of an epoch is often small too."""
    in_calls = divide(float32(every), float32(batch.batch_calls))
    in_weight = divide(counts.last_batch_weight, batch.batch_weight)
    is_short = (in_calls > 1) | (in_weight > _USUAL_WEIGHT_RATIO)
    return jnp.where(is_short, jnp.maximum(in_calls, in_weight), 1.0)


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
    given: dict[str, Any], addition: Addition, batch: Batch, stats: GradientStats, inner_state: Tree
) -> dict[str, Any]:
    """The extra arguments for the whole batch. Only a tracker gets `stats` that nobody gave."""
    extra_args = dict(given)
    if given.get("stats") is not None or find(inner_state, NoiseScaleState):
        extra_args["stats"] = stats
    # A single loss is in `batch_value`, since `batch_loss` may be that of `stats`.
    means = [batch.batch_value, batch.batch_loss]
    extra_args.update(zip(reversed(addition.loss_keys), means, strict=False))
    for name in ("value_fn", "grad_fn"):
        if given.get(name) is not None:
            extra_args[name] = _refusal(name)
    return extra_args


def _refusal(name: str) -> Callable[..., Any]:
    """Stands in for a function of one call's data. Some trainers pass one to every optimizer."""

    def refuse(*args: Any, **keywords: Any) -> Any:
        raise ValueError(
            f"accumulate cannot pass {name}= on, because it sees only one call's data. Give "
            "the whole batch to one call, with gradjax.value_and_grad(microbatches=...)."
        )

    return refuse
