"""The guard: it skips steps that overflow, moves the loss scale and marks a run as diverged."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from gradjax.core import checks, fp8
from gradjax.core.decision import Decision, decision_of
from gradjax.core.gradient_stats import has_no_weight
from gradjax.core.loss_scale import LossScale
from gradjax.core.norms.measurement import measure
from gradjax.core.norms.rows import whole_leaves
from gradjax.core.numerics import as_count, counted
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.layout import Layout
from gradjax.core.sharding.types import Axes
from gradjax.core.states import find, input_norm, read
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
from gradjax.transforms.guard_state import (
    LOSS_FINITE,
    LOSS_NOT_FINITE,
    LOSS_UNKNOWN,
    GuardState,
    Overflow,
    SkipNonfiniteState,
)
from gradjax.transforms.rounding.unprotected import warn_if_unprotected
from gradjax.transforms.wrapping import context
from gradjax.transforms.wrapping.agreement import agreed_finite, agreed_norm, given_losses
from gradjax.transforms.wrapping.branching import branch
from gradjax.transforms.wrapping.call import Call, Steps
from gradjax.transforms.wrapping.wrapper import Wrapper


class Guard(NamedTuple):
    """The guard's settings, as a `TrainState` keeps them."""

    max_consecutive_skips: int
    layout: Layout


def skip_nonfinite(
    tx: optax.GradientTransformation,
    *,
    loss_scale: LossScale | None = None,
    max_consecutive_skips: int = 100,
    sharded_over: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """`TrainState`'s guard for plain optax and `nnx.Optimizer`. It goes outermost.

    When the float32 sum of squared gradients is not finite, the updates are zero and the state of
    `tx` stays as it is. It reports `grad_norm`, `skipped`, `skipped_steps`, `dropped` and
    `diverged`.

    Args:
        tx: The whole optimizer, with any other wrappers.
        loss_scale: Kept in the state, where `value_and_grad` finds it. `update` takes unscaled
            gradients, as `value_and_grad` returns them.
        max_consecutive_skips: This many dropped steps in a row, overflows or spikes, mark the run
            as diverged.
        sharded_over: As in `global_norm`, and the default for the transforms in `tx`. All devices
            skip together, unless it is a bare `P()`, which says that they hold independent models.

    Examples:
        >>> tx = gradjax.skip_nonfinite(optax.adam(0.1))
        >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(jnp.ones(2)))
        >>> updates.tolist(), bool(gradjax.metrics(state)["skipped"])
        ([0.0, 0.0], True)
    """
    guard = SkipNonfinite(tx, Layout.of(sharded_over), max_consecutive_skips, loss_scale)
    return guard.transformation()


@dataclasses.dataclass(frozen=True, eq=False)
class SkipNonfinite(Wrapper):
    """The guard's rule.

    Attributes:
        first_scale: The loss scale that `init` starts from.
        fp8_paths: In a `TrainState`, the leaves of the fp8 state, which `init` is not given.
    """

    max_consecutive_skips: int
    first_scale: LossScale | None = None
    fp8_paths: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.count("max_consecutive_skips", self.max_consecutive_skips)
        if self.first_scale is not None and not isinstance(self.first_scale, LossScale):
            raise ValueError(
                "loss_scale must be gradjax.dynamic_loss_scale(), gradjax.static_loss_scale(scale) "
                f"or None, got {self.first_scale!r}."
            )

    def start(self, params: Tree) -> SkipNonfiniteState:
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
        inner_state = self.tx.init(params)
        warn_if_unprotected(inner_state, differentiated(params))
        return SkipNonfiniteState(guard, jax.tree.map(jnp.array, self.first_scale), inner_state)

    def run(self, call: Call, state: SkipNonfiniteState) -> tuple[Tree, SkipNonfiniteState]:
        """Lets the call through if its gradients are finite, and counts what became of it."""
        self._check_fit(call, state)
        guard, loss_scale, inner_state = state
        layout = context.layout_for(self.layout)
        peers = layout.peers(call.grads)
        measured = self.measure(call, state)
        norm = agreed_norm(measured, peers)
        loss = next(iter(given_losses(call.extra_args, inner_state).values()), None)
        loss = getattr(call.extra_args.get("stats"), "loss", loss)
        loss_status = _loss_status(loss, peers)
        spares_scale = _spares_scale(loss_scale, loss, loss_status)
        finite = jnp.isfinite(norm) & agreed_finite(call.fp8_state, peers) & ~spares_scale

        number = optax.safe_increment(guard.attempted_steps)
        inner_call = call.only_if(finite).replace(steps=Steps(number, number, number))
        output, new_inner_state = self.pass_on(inner_call, inner_state, measured)

        if not layout.is_given and not all(map(types.is_typed, peers)):
            # Where types say nothing, a clip that was given `sharded_over` knows the norm better.
            reported = input_norm(read(new_inner_state))
            norm = norm if reported is None else jnp.where(finite, reported, norm)
        last = guard.last_overflow
        # Once the count of steps has stopped at its limit, this keeps an old overflow in the past.
        last = last._replace(overflow_step=jnp.minimum(last.overflow_step, number - 1))
        overflow = Overflow(
            overflow_step=number,
            overflow_scale=last.overflow_scale if loss_scale is None else loss_scale.scale,
            overflow_loss=loss_status,
            overflow_leaves=branch(
                finite,
                lambda: last.overflow_leaves,
                lambda _: _overflowed_leaves(call, peers, last.overflow_leaves.size),
            ),
        )
        inner = decision_of(new_inner_state, inner_state)
        has_no_data = has_no_weight(call.extra_args.get("stats"))
        streak = _streak(guard.consecutive_skips, finite, inner, has_no_data)
        diverged = guard.diverged | (streak >= as_count(self.max_consecutive_skips))
        if loss_scale is not None:
            loss_scale = optax.tree.where(spares_scale, loss_scale, loss_scale.update(finite))
            diverged |= loss_scale.hit_minimum
        guard = guard._replace(
            guard_grad_norm=norm,
            attempted_steps=number,
            skipped_steps=counted(guard.skipped_steps, ~finite),
            consecutive_skips=streak,
            diverged=diverged,
            last_overflow=optax.tree.where(finite, last, overflow),
        )
        guard, loss_scale = call.if_it_arrived((guard, loss_scale), state[:2])
        return output, SkipNonfiniteState(guard, loss_scale, new_inner_state)

    def _check_fit(self, call: Call, state: SkipNonfiniteState) -> None:
        if state.loss_scale is not None and not isinstance(state.loss_scale, LossScale):
            raise ValueError(
                "The state holds a loss scale as plain dicts, so it was restored into a program "
                "that has none. Use gradjax.adopt(fresh_state, saved_state)."
            )
        if find(state.inner_state, LossScale):
            raise ValueError(
                "tx holds a loss scale inside another guard, where it would never see an overflow. "
                "Remove the inner skip_nonfinite, and give loss_scale to the TrainState or the "
                "outer one."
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


def _overflowed_leaves(call: Call, peers: Axes, count: int) -> Array:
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
    if not peers:
        return flags
    # A loop, so that the guard's collectives are scalars whatever the number of leaves.
    return lax.map(lambda flag: collectives.pmax(flag, peers), flags.astype(jnp.int32)) > 0


def _streak(streak: Array, finite: Array, inner: Decision, has_no_data: Any) -> Array:
    """The drops in a row after this call.

    An update ends a streak. A call that is only kept ends one of overflows, but not one of spikes:
    under `accumulate`, most calls between two spikes are kept. One without data ends neither.
    """
    held = jnp.where(inner.kept & (inner.after_spike | has_no_data), streak, 0)
    return jnp.where(~finite | inner.dropped, optax.safe_increment(streak), held)


def _loss_status(loss: Any, peers: Axes) -> Array:
    if not is_inexact(loss):
        return jnp.full((), LOSS_UNKNOWN, jnp.int32)
    worst = collectives.worst(jnp.sum(jnp.abs(loss), dtype=jnp.float32), peers)
    return jnp.where(jnp.isfinite(worst), LOSS_FINITE, LOSS_NOT_FINITE).astype(jnp.int32)


def _spares_scale(loss_scale: LossScale | None, loss: Any, loss_status: Array) -> Array:
    """Whether `keep_on_bad_loss` applies: the step is skipped, and the scale stays as it is."""
    if loss_scale is None or not loss_scale.keep_on_bad_loss:
        return jnp.zeros((), bool)
    if loss is None:
        raise ValueError(
            "keep_on_bad_loss=True needs the loss. Pass stats= from gradjax.value_and_grad with "
            "the gradients, or the loss as the extra argument value=."
        )
    return loss_status == LOSS_NOT_FINITE
