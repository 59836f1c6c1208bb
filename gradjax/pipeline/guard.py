"""The guard: it skips steps that overflow, moves the loss scale and marks a run as diverged."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from gradjax.core import checks, fp8
from gradjax.core.loss_scale import LossScale
from gradjax.core.numerics import all_finite, as_count, counted, float32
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
from gradjax.pipeline.branching import branch, zeros
from gradjax.pipeline.call import Call, Steps, agreed_finite
from gradjax.pipeline.formats import leaves_in_16_bits
from gradjax.pipeline.pipeline import Pipeline, Stages
from gradjax.pipeline.stochastic_rounding import StochasticRounding
from gradjax.transforms.clipping import input_norm

LOSS_UNKNOWN, LOSS_FINITE, LOSS_NOT_FINITE, LOSS_INFINITE_ANYWAY = range(4)
_FINITE, _INFINITE, _NAN = range(3)
# fp16 ends at 65,504. A scaled gradient norm below this lies too far from there to be a cause.
_HARMLESS_NORM = 128.0
# A good step takes back this many drops, so a run that drops more than six in seven is marked.
_DROPS_FORGIVEN = 6


def skip_nonfinite(
    tx: optax.GradientTransformation,
    *,
    loss_scale: LossScale | None = None,
    max_consecutive_skips: int = 100,
    sharded_over: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """Skips each step whose gradients are not finite, so that one bad batch cannot ruin a run.

    This is the guard of `TrainState`, for plain optax and `nnx.Optimizer`. When the float32 sum of
    squared gradients is not finite, the updates are zero and the state of `tx` stays as it is.
    16-bit parameters are trained as under `stochastic_rounding`, unless a rounding stage is given,
    so `update` needs `params` for them. It reports `grad_norm`, `skipped`, `skipped_steps`,
    `dropped` and `diverged`.

    Args:
        tx: The whole optimizer, with any clipping.
        loss_scale: Kept in the state, where `value_and_grad` finds it. `update` takes unscaled
            gradients, as `value_and_grad` returns them.
        max_consecutive_skips: This many dropped steps in a row, overflows or spikes, mark the run
            as diverged. A good step takes back only six, so a run that keeps dropping nine steps in
            ten is marked too.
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
        overflow_loss: `LOSS_UNKNOWN`, `LOSS_FINITE` or `LOSS_NOT_FINITE`. It becomes
            `LOSS_INFINITE_ANYWAY` once finite gradients have come with an infinite loss.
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
        consecutive_skips: The recent drops, overflows and spikes alike. See `_streak`.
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
        return state._replace(guard=guard, loss_scale=jax.tree.map(jnp.array, self.first_scale))

    def rounding_for(self, params: Tree) -> StochasticRounding | None:
        """What keeps the small steps of 16-bit parameters if no stage was given for that."""
        return StochasticRounding(has_state=False) if leaves_in_16_bits(params) else None

    def test(self, state: Stages, call: Call) -> tuple[Call, Array]:
        """Gives the call its number, and tells whether it is finite on all devices."""
        self._check_fit(state, call)
        number = optax.safe_increment(state.guard.attempted_steps)
        is_finite = jnp.isfinite(call.norm) & agreed_finite(call.fp8_state, call.axes)
        return call.replace(steps=Steps(number, number, number)), is_finite

    def record(self, state: Stages, call: Call, is_finite: Array) -> Stages:
        """Counts what became of the call, moves the loss scale, and marks a diverged run."""
        before = state.guard
        loss = _worst_loss(call)
        guard = before._replace(
            attempted_steps=call.steps.last,
            skipped_steps=counted(before.skipped_steps, ~is_finite),
            last_overflow=_last_overflow(state, call, is_finite, loss),
        )
        state = state._replace(guard=guard)
        streak = _streak(state, call)
        diverged = guard.diverged | (streak >= as_count(self.max_consecutive_skips))
        loss_scale = state.loss_scale
        if loss_scale is not None:
            is_blameless = loss_scale.keep_on_bad_loss and _is_blameless(loss_scale, before, loss)
            moves = jnp.where(is_finite, _ends_a_batch(state), jnp.logical_not(is_blameless))
            loss_scale = optax.tree.where(moves, loss_scale.update(is_finite), loss_scale)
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


def _worst_loss(call: Call) -> Array | None:
    """The worst of `_FINITE`, `_INFINITE` and `_NAN` that the loss is on any device."""
    loss: Any = next((call.extra_args[key] for key in call.loss_keys), None)
    loss = getattr(call.extra_args.get("stats"), "loss", loss)
    if not is_inexact(loss):
        return None
    size = jnp.sum(jnp.abs(loss), dtype=jnp.float32)
    return collectives.worst(jnp.where(jnp.isnan(size), _NAN, float32(jnp.isinf(size))), call.axes)


def _is_blameless(loss_scale: LossScale, before: GuardState, loss: Array | None) -> Array:
    """Whether something other than the loss scale must have caused this call's overflow."""
    # After an overflow the last norm is not finite, so this holds only for a lone one.
    scaled_norm = loss_scale.scale * before.guard_grad_norm
    was_far_from_overflow = (scaled_norm > 0) & (scaled_norm < _HARMLESS_NORM)
    if loss is None:
        return was_far_from_overflow
    # A loss in fp16 can be infinite on every step, and must not hide a scale that is too high.
    has_always_overflowed = before.overflowed & (before.skipped_steps == before.attempted_steps)
    is_usual = has_always_overflowed | (before.last_overflow.overflow_loss == LOSS_INFINITE_ANYWAY)
    return was_far_from_overflow | (loss == _NAN) | ((loss == _INFINITE) & ~is_usual)


def _ends_a_batch(state: Stages) -> Any:
    """Whether a finite call has completed a batch, which is what `scale_window` counts."""
    if state.accumulator or not state.open_calls:
        return state.completed_batch
    return state.open_calls[0] == 0


def _last_overflow(state: Stages, call: Call, is_finite: Array, loss: Array | None) -> Overflow:
    """The record of this call if it has overflowed, and else the earlier record."""
    last = state.guard.last_overflow
    # Once the count of steps has stopped at its limit, this keeps an old overflow in the past.
    last = last._replace(overflow_step=jnp.minimum(last.overflow_step, call.steps.last - 1))
    loss_status = LOSS_UNKNOWN if loss is None else jnp.where(loss, LOSS_NOT_FINITE, LOSS_FINITE)
    overflow = Overflow(
        overflow_step=call.steps.last,
        overflow_scale=last.overflow_scale if state.loss_scale is None else state.loss_scale.scale,
        overflow_loss=jnp.asarray(loss_status, jnp.int32),
        overflow_leaves=_overflowed_leaves(call, is_finite, last.overflow_leaves.size),
    )
    overflow = optax.tree.where(is_finite, last, overflow)
    if loss is None:
        return overflow
    is_usual = (loss == _INFINITE) & (is_finite | (last.overflow_loss == LOSS_INFINITE_ANYWAY))
    status = jnp.where(is_usual, LOSS_INFINITE_ANYWAY, overflow.overflow_loss)
    return overflow._replace(overflow_loss=status)


def _overflowed_leaves(call: Call, is_finite: Array, count: int) -> Array:
    """A flag for each of the `count` leaves that the guard has a name for."""
    if call.measured.rows is not None:
        of_gradients = call.measured.overflowed_leaves()
    else:
        # Only an overflow pays this read. Without the barrier, XLA for GPUs would run both sides.
        of_gradients = branch(
            ~is_finite, lambda: lax.optimization_barrier(call.measured.overflowed_leaves()), zeros
        )
    # The last flag is for the leaves that are no gradients.
    others = [*(~all_finite(leaf) for leaf in call.fp8_state.values()), False]
    flags = jnp.concatenate([of_gradients, types.on_mesh(float32(others))])
    places = {path: place for place, path in enumerate([*call.measured.leaves, *call.fp8_state])}
    paths = [*dict(named_leaves(call.grads)), *call.fp8_state, ()][:count]
    return (
        collectives.worst(flags, call.axes)[np.array([places.get(path, -1) for path in paths])] > 0
    )


def _streak(state: Stages, call: Call) -> Array:
    """The count of recent drops after this call. A drop adds one, and a good call takes some back.

    A call that is only kept takes back overflows, but not spikes: under `accumulate`, most calls
    between two spikes are kept. One without data takes back neither.
    """
    streak = state.guard.consecutive_skips
    follows_a_spike = state.spikes.spike_skipped if state.spikes else False
    stays = (~state.applied & follows_a_spike) | ~call.has_data
    lowered = jnp.where(stays, streak, jnp.maximum(streak - _DROPS_FORGIVEN, 0))
    return jnp.where(state.dropped, optax.safe_increment(streak), lowered)


def _reported_norm(state: Stages, call: Call) -> Array:
    """The call's norm. Under `pmap`, a clip that alone was given `sharded_over` knows it better."""
    if call.layout.is_given or state.accumulator or all(map(types.is_typed, call.axes)):
        return call.norm
    clip_norm = input_norm(read(state.optimizer))
    return call.norm if clip_norm is None else jnp.where(state.applied, clip_norm, call.norm)
