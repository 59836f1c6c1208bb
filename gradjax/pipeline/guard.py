"""The guard: it skips steps that overflow, moves the loss scale and marks a run as diverged."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from gradjax.core import checks, fp8
from gradjax.core.gradient_stats import has_no_weight
from gradjax.core.loss_scale import LossScale
from gradjax.core.norms.measurement import measure
from gradjax.core.norms.rows import whole_leaves
from gradjax.core.numerics import as_count, counted
from gradjax.core.registry import declare
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.layout import Layout
from gradjax.core.states import read
from gradjax.core.trees import (
    FP8_COLLECTION,
    Path,
    Tree,
    differentiated,
    encode_names,
    is_inexact,
    name_of,
    named_leaves,
    saved_paths,
)
from gradjax.pipeline.branching import branch
from gradjax.pipeline.call import Call, Steps, agreed_finite
from gradjax.pipeline.pipeline import Pipeline, Stages
from gradjax.pipeline.rounding import warn_if_unprotected
from gradjax.transforms.clipping import input_norm

LOSS_UNKNOWN, LOSS_FINITE, LOSS_NOT_FINITE = range(3)


def skip_nonfinite(
    tx: optax.GradientTransformation,
    *,
    loss_scale: LossScale | None = None,
    max_consecutive_skips: int = 100,
    sharded_over: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """`TrainState`'s guard for plain optax and `nnx.Optimizer`.

    When the float32 sum of squared gradients is not finite, the updates are zero and the state of
    `tx` stays as it is. It reports `grad_norm`, `skipped`, `skipped_steps`, `dropped` and
    `diverged`.

    Args:
        tx: The whole optimizer, with any clipping.
        loss_scale: Kept in the state, where `value_and_grad` finds it. `update` takes unscaled
            gradients, as `value_and_grad` returns them.
        max_consecutive_skips: This many dropped steps in a row, overflows or spikes, mark the run
            as diverged.
        sharded_over: As in `global_norm`. It holds for all wrappers, and is the default for the
            transforms in `tx`. All devices skip together, unless it is a bare `P()`, which says
            that they hold independent models.

    Examples:
        >>> tx = gradjax.skip_nonfinite(optax.adam(0.1))
        >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(jnp.ones(2)))
        >>> updates.tolist(), bool(gradjax.metrics(state)["skipped"])
        ([0.0, 0.0], True)
    """
    guard = Guard(max_consecutive_skips, Layout.of(sharded_over), loss_scale).checked()
    return Pipeline.of(tx).with_stage(guard=guard).transformation()


class Overflow(NamedTuple):
    """What the guard remembers of the last overflow.

    Attributes:
        overflow_step: Its number among all attempted steps, from 1. It is 0 if there was none.
        overflow_scale: The loss scale at the time.
        overflow_loss: `LOSS_UNKNOWN`, `LOSS_FINITE` or `LOSS_NOT_FINITE`.
        overflow_leaves: For each leaf, whether its sum of squares was not finite.
    """

    overflow_step: Array
    overflow_scale: Array
    overflow_loss: Array
    overflow_leaves: Array


class GuardState(NamedTuple):
    """The guard's counters.

    Attributes:
        skipped_steps: The overflows so far.
        consecutive_skips: The calls in a row that were dropped, as overflows or as spikes.
        leaf_names: The names that go with `overflow_leaves`, as text. A tree of flags would add a
            buffer for each leaf to every step.
    """

    guard_grad_norm: Array
    attempted_steps: Array
    skipped_steps: Array
    consecutive_skips: Array
    diverged: Array
    last_overflow: Overflow
    leaf_names: Array

    @property
    def overflowed(self) -> Array:
        """Whether the last call was an overflow."""
        step = self.last_overflow.overflow_step
        return (step == self.attempted_steps) & (step > 0)


def _metrics(guard: GuardState) -> dict[str, Array]:
    return {
        "grad_norm": guard.guard_grad_norm,
        "skipped": guard.overflowed,
        "skipped_steps": guard.skipped_steps,
        "diverged": guard.diverged,
    }


declare(Overflow, "the last overflow")
declare(GuardState, "the guard's counters", metrics=_metrics)


class Guard(NamedTuple):
    """The guard's settings and its rule.

    Attributes:
        first_scale: The loss scale that a new state starts from.
        fp8_paths: In a `TrainState`, the leaves of the fp8 state, which `start` is not given.
    """

    max_consecutive_skips: int
    layout: Layout
    first_scale: LossScale | None = None
    fp8_paths: tuple[Path, ...] = ()

    @property
    def name(self) -> str:
        """What errors call this stage."""
        return "skip_nonfinite"

    def checked(self) -> "Guard":
        """The guard, unless a setting is invalid."""
        checks.count("max_consecutive_skips", self.max_consecutive_skips)
        if self.first_scale is not None and not isinstance(self.first_scale, LossScale):
            raise ValueError(
                "loss_scale must be gradjax.dynamic_loss_scale(), gradjax.static_loss_scale(scale) "
                f"or None, got {self.first_scale!r}."
            )
        return self

    def start(self, state: Stages, params: Tree) -> Stages:
        """Fresh counters, and a copy of the loss scale that is safe to donate."""
        fp8.refuse(params, "skip_nonfinite")
        saved = saved_paths(differentiated(params))
        paths = [saved[path] for path in saved if FP8_COLLECTION not in path] + [*self.fp8_paths]
        guard = GuardState(
            guard_grad_norm=jnp.zeros((), jnp.float32),
            attempted_steps=jnp.zeros((), jnp.int32),
            skipped_steps=jnp.zeros((), jnp.int32),
            consecutive_skips=jnp.zeros((), jnp.int32),
            diverged=jnp.zeros((), bool),
            last_overflow=Overflow(
                overflow_step=jnp.zeros((), jnp.int32),
                overflow_scale=jnp.ones((), jnp.float32),
                overflow_loss=jnp.full((), LOSS_UNKNOWN, jnp.int32),
                # Orbax refuses an array of size 0, which an empty partition would give.
                overflow_leaves=jnp.zeros(max(len(paths), 1), bool),
            ),
            leaf_names=encode_names([name_of(path) for path in paths]),
        )
        warn_if_unprotected(state, differentiated(params))
        return state._replace(guard=guard, loss_scale=jax.tree.map(jnp.array, self.first_scale))

    def test(self, state: Stages, call: Call) -> tuple[Call, Array]:
        """Gives the call its number, and tells whether it is finite on all devices."""
        self._check_fit(state, call)
        number = optax.safe_increment(state.guard.attempted_steps)
        call = call.replace(
            steps=Steps(number, number, number), loss_is_finite=_loss_is_finite(call)
        )
        is_finite = jnp.isfinite(call.norm) & agreed_finite(call.fp8_state, call.axes)
        return call, is_finite & ~_keeps_scale(state.loss_scale, call)

    def record(self, state: Stages, call: Call, is_finite: Array) -> Stages:
        """Counts what became of the call, moves the loss scale, and marks a diverged run."""
        guard = state.guard._replace(
            attempted_steps=call.steps.last,
            skipped_steps=counted(state.guard.skipped_steps, ~is_finite),
            last_overflow=_last_overflow(state, call, is_finite),
        )
        state = state._replace(guard=guard)
        streak = _streak(state, call)
        diverged = guard.diverged | (streak >= as_count(self.max_consecutive_skips))
        loss_scale = state.loss_scale
        if loss_scale is not None:
            is_kept = _keeps_scale(loss_scale, call)
            loss_scale = optax.tree.where(is_kept, loss_scale, loss_scale.update(is_finite))
            diverged |= loss_scale.hit_minimum
        guard = guard._replace(
            guard_grad_norm=_reported_norm(state, call), consecutive_skips=streak, diverged=diverged
        )
        return state._replace(guard=guard, loss_scale=loss_scale)

    def _check_fit(self, state: Stages, call: Call) -> None:
        if state.loss_scale is not None and not isinstance(state.loss_scale, LossScale):
            raise ValueError(
                "The state holds a loss scale as plain dicts, so it was restored into a program "
                "that has none. Use gradjax.adopt(fresh_state, saved_state)."
            )
        missed_scale = getattr(call.extra_args.get("stats"), "found_no_scale", False)
        if state.loss_scale is not None and missed_scale:
            raise ValueError(
                "These gradients were taken without the loss scale: the state= that value_and_grad "
                "was given does not hold it. Pass the whole TrainState, optax state or optimizer."
            )
        expected = state.guard.last_overflow.overflow_leaves.shape[-1]
        given = len(named_leaves(call.grads)) + len(self.fp8_paths)
        if max(given, 1) != max(expected, 1):
            raise ValueError(
                f"The gradients have {given} leaves, but the parameters had {expected}. Pass "
                "gradients with the parameters' structure. In NNX, give value_and_grad the "
                "optimizer's wrt=, and use gradjax.nnx.apply_gradients if there is fp8 state."
            )


def _loss_is_finite(call: Call) -> Array | None:
    """Whether the loss is finite on all devices. It is `None` if the call does not tell it."""
    loss: Any = next((call.extra_args[key] for key in call.loss_keys), None)
    loss = getattr(call.extra_args.get("stats"), "loss", loss)
    if not is_inexact(loss):
        return None
    return jnp.isfinite(collectives.worst(jnp.sum(jnp.abs(loss), dtype=jnp.float32), call.axes))


def _keeps_scale(loss_scale: LossScale | None, call: Call) -> Array:
    """Whether `keep_on_bad_loss` applies: the step is skipped, and the scale stays as it is."""
    if loss_scale is None or not loss_scale.keep_on_bad_loss:
        return jnp.zeros((), bool)
    if call.loss_is_finite is None:
        raise ValueError(
            "keep_on_bad_loss=True needs the loss. Pass stats= from gradjax.value_and_grad with "
            "the gradients, or the loss as the extra argument value=."
        )
    return ~call.loss_is_finite


def _last_overflow(state: Stages, call: Call, is_finite: Array) -> Overflow:
    """The record of this call if it has overflowed, and else the earlier record."""
    last = state.guard.last_overflow
    # Once the count of steps has stopped at its limit, this keeps an old overflow in the past.
    last = last._replace(overflow_step=jnp.minimum(last.overflow_step, call.steps.last - 1))
    loss_status: Any = LOSS_UNKNOWN
    if call.loss_is_finite is not None:
        loss_status = jnp.where(call.loss_is_finite, LOSS_FINITE, LOSS_NOT_FINITE)
    overflow = Overflow(
        overflow_step=call.steps.last,
        overflow_scale=last.overflow_scale if state.loss_scale is None else state.loss_scale.scale,
        overflow_loss=jnp.asarray(loss_status, jnp.int32),
        overflow_leaves=branch(
            is_finite,
            lambda: last.overflow_leaves,
            lambda _: _overflowed_leaves(call, last.overflow_leaves.size),
        ),
    )
    return optax.tree.where(is_finite, last, overflow)


def _overflowed_leaves(call: Call, count: int) -> Array:
    """A flag for each of the `count` leaves that the guard has a name for.

    It runs only on an overflow, so a clean step pays nothing.
    """
    named = [*named_leaves(call.grads), *call.fp8_state.items()][:count]
    if not named:
        return jnp.zeros(count, bool)
    leaves = {path: jnp.asarray(leaf if is_inexact(leaf) else 0.0) for path, leaf in named}
    squares = measure(leaves, rows=whole_leaves(leaves)).row_squares()
    # The barrier keeps this a real branch: XLA for GPUs would run both sides of a plain one.
    flags = ~jnp.isfinite(lax.optimization_barrier(squares))
    if not call.axes:
        return flags
    # A loop, so that the guard's collectives are scalars whatever the number of leaves.
    return lax.map(lambda flag: collectives.pmax(flag, call.axes), flags.astype(jnp.int32)) > 0


def _streak(state: Stages, call: Call) -> Array:
    """The number of drops in a row after this call.

    An update ends a streak. A call that is only kept ends one of overflows, but not one of spikes:
    under `accumulate`, most calls between two spikes are kept. One without data ends neither.
    """
    streak = state.guard.consecutive_skips
    follows_a_spike = state.spikes.spike_skipped if state.spikes else False
    goes_on = ~state.applied & (follows_a_spike | has_no_weight(call.extra_args.get("stats")))
    return jnp.where(state.dropped, optax.safe_increment(streak), jnp.where(goes_on, streak, 0))


def _reported_norm(state: Stages, call: Call) -> Array:
    """The call's norm. Under `pmap`, a clip that alone was given `sharded_over` knows it better."""
    if call.layout.is_given or state.accumulator or all(map(types.is_typed, call.axes)):
        return call.norm
    clip_norm = input_norm(read(state.optimizer))
    return call.norm if clip_norm is None else jnp.where(state.applied, clip_norm, call.norm)
