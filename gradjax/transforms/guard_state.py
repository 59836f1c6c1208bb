"""What the guard remembers, and what it reports."""

from typing import NamedTuple

import numpy as np
from jax import Array

from gradjax.core.decision import Decision
from gradjax.core.loss_scale import LossScale
from gradjax.core.registry import Flow, Incident, Order, Rank, declare
from gradjax.core.states import Node
from gradjax.core.trees import Tree, decode_names

LOSS_UNKNOWN, LOSS_FINITE, LOSS_NOT_FINITE = range(3)
_MOST_LEAVES = 20
# A loss scale needs up to this many overflows to come down at first, and this share of the steps
# after that.
_ROUTINE_OVERFLOWS = 30
_ROUTINE_SHARE = 0.02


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


class SkipNonfiniteState(NamedTuple):
    """The state of `skip_nonfinite`."""

    guard: GuardState
    loss_scale: LossScale | None
    inner_state: Tree


def _metrics(state: SkipNonfiniteState) -> dict[str, Array]:
    return {
        "grad_norm": state.guard.guard_grad_norm,
        "skipped": state.guard.overflowed,
        "skipped_steps": state.guard.skipped_steps,
        "diverged": state.guard.diverged,
    }


def _decision(state: SkipNonfiniteState) -> Decision:
    return Decision(
        dropped=state.guard.overflowed,
        overflowed=state.guard.overflowed,
        drops=state.guard.skipped_steps,
        # A drop inside starts a streak. Without one, the flag in there tells of an earlier call.
        inner_may_drop=state.guard.consecutive_skips > 0,
    )


def _last_overflow(node: Node) -> Incident | None:
    guard = node.state.guard
    loss_scale = node.state.loss_scale
    if not guard.skipped_steps:
        return None
    last = guard.last_overflow
    scale = "with no loss scale" if loss_scale is None else f"at loss scale {last.overflow_scale:g}"
    summary = (
        f"The last overflow was at step {last.overflow_step}, {scale}; "
        f"{guard.skipped_steps} of {guard.attempted_steps} steps were skipped."
    )
    if _is_routine(guard, loss_scale):
        text = f"{summary} That is how a dynamic loss scale finds its limit."
        return Incident(int(last.overflow_step), text, is_routine=True)
    step = "that step again" if guard.overflowed else "that step's batch on a state from about then"
    lines = [
        summary,
        _overflowed_leaves(guard),
        _overflow_advice(guard, loss_scale),
        f"To find the line and the layer, run {step}: "
        "print(gradjax.check_numerics(train_step)(state, batch))",
    ]
    return Incident(int(last.overflow_step), "\n".join(lines))


def _is_routine(guard: GuardState, loss_scale: LossScale | None) -> bool:
    """Whether the overflows were few, and a lower scale has ended the last of them."""
    if loss_scale is None or loss_scale.scale_factor == 1 or guard.overflowed or guard.diverged:
        return False
    last = guard.last_overflow
    are_few = guard.skipped_steps <= _ROUTINE_OVERFLOWS + _ROUTINE_SHARE * guard.attempted_steps
    return bool(are_few and last.overflow_loss == LOSS_FINITE and last.overflow_scale > 1)


declare(Overflow, "the last overflow")
declare(
    GuardState,
    "the guard's counters",
    flow=Flow.PASSES,
    reset=lambda guard, scale: {"diverged": False, "consecutive_skips": 0},
    subject="leaf_names",
    about_subject=(("leaf_names",), ("last_overflow", "overflow_leaves")),
    counts_calls=("attempted_steps",),
    overflows="skipped_steps",
    is_interchangeable=True,
)
GUARD = declare(
    SkipNonfiniteState,
    "the guard",
    inner=("inner_state",),
    parts=("guard", "loss_scale"),
    order=Order(
        Rank.GUARD,
        "the guard",
        "It never learns of an overflow there, so its loss scale never shrinks and it never marks "
        "the run as diverged.",
    ),
    flow=Flow.WRAPS,
    metrics=_metrics,
    decision=_decision,
    incident=_last_overflow,
)


def _overflowed_leaves(guard: GuardState) -> str:
    names = decode_names(guard.leaf_names)
    # A saved name leaves out a last attribute `value`, and is then that of another leaf's module.
    modules = {name[:end] for name in names for end in range(len(name)) if name[end] == "/"}
    names = [f"{name}/value" if name in modules else name for name in names]
    flagged = [names[place] for place in np.flatnonzero(guard.last_overflow.overflow_leaves)]
    if not flagged and guard.last_overflow.overflow_loss == LOSS_NOT_FINITE:
        return "Every leaf was finite."
    if not flagged:
        return (
            "Every leaf was finite, but together their squares overflowed float32, "
            "or the new state of an fp8 layer was not finite."
        )
    if len(flagged) == len(names) > _MOST_LEAVES:
        return f"Gradients were not finite, or too large to square, in all {len(names)} leaves."
    listed = "".join(f"\n  {name}" for name in flagged[:_MOST_LEAVES])
    rest = ""
    if len(flagged) > _MOST_LEAVES:
        # A fault spreads towards the input, so the border of the damage is what locates it.
        others = dict.fromkeys(name.rpartition("/")[0] or name for name in flagged[_MOST_LEAVES:])
        rest = f"\n  and {len(flagged) - _MOST_LEAVES} more, in {', '.join(others)}"
    count = f"{len(flagged)} of {len(names)}"
    return f"Gradients were not finite, or too large to square, in {count} leaves:{listed}{rest}"


def _overflow_advice(guard: GuardState, loss_scale: LossScale | None) -> str:
    last = guard.last_overflow
    if last.overflow_loss == LOSS_NOT_FINITE:
        scale = "" if loss_scale is None else " No loss scale could have helped."
        return (
            "The loss itself was not finite, so look at the data, the forward pass and the "
            f"learning rate.{scale} gradjax.example_norms on that batch shows whether one example "
            "is to blame."
        )
    backward = "Look at the backward pass of the listed layer that is nearest to the loss."
    if loss_scale is None:
        advice = (
            backward if last.overflow_loss == LOSS_FINITE else "The cause may be in either pass."
        )
    elif last.overflow_scale > 1 and loss_scale.scale < last.overflow_scale and not guard.diverged:
        advice = (
            "The loss scale has been lowered since. A few overflows are how it finds its limit."
        )
    elif last.overflow_scale > 1:
        advice = (
            "Lowering the loss scale could have helped: use a dynamic one with a lower "
            "init_scale or threshold."
        )
    else:
        advice = (
            "The loss scale was not enlarging the gradients, so lowering it would not help. "
            f"{backward}"
        )
    if last.overflow_loss == LOSS_FINITE:
        return f"The loss was finite. {advice}"
    advice += " To learn whether the loss was finite, pass stats= from gradjax.value_and_grad."
    if loss_scale is None:
        return advice
    return (
        f"{advice} Only that function, or scale_loss with unscale, applies the loss scale. A "
        "trainer that takes its own gradients does not."
    )
