"""Dropping steps whose norm or loss stands out from recent ones."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gradjax.core import checks
from gradjax.core.decision import Decision
from gradjax.core.numerics import NO_THRESHOLD, at_least_zero, counted, float32, shown_threshold
from gradjax.core.registry import Flow, Incident, Order, Rank, declare
from gradjax.core.sharding.layout import Layout
from gradjax.core.states import Node, map_nodes
from gradjax.core.trees import Scalar, Tree
from gradjax.transforms.window import Window
from gradjax.transforms.wrapping import context
from gradjax.transforms.wrapping.agreement import agreed_loss, agreed_norm
from gradjax.transforms.wrapping.call import Call
from gradjax.transforms.wrapping.wrapper import Wrapper


class SkipSpikesState(NamedTuple):
    """The state of `skip_spikes`."""

    norm_window: Window
    loss_window: Window
    spike_grad_norm: Array
    spike_threshold: Array
    spike_loss_threshold: Array
    spike_skipped: Array
    spike_skipped_steps: Array
    inner_state: Tree


class RobustSkipSpikesState(NamedTuple):
    """The state of `skip_spikes(robust=True)`, which also counts the spikes in a row."""

    norm_window: Window
    loss_window: Window
    spike_grad_norm: Array
    spike_threshold: Array
    spike_loss_threshold: Array
    spike_skipped: Array
    spike_skipped_steps: Array
    inner_state: Tree
    spike_streak: Array


SpikeState = SkipSpikesState | RobustSkipSpikesState
SPIKE_STATES: tuple[Any, ...] = (SkipSpikesState, RobustSkipSpikesState)


def spikes_so_far(count: int) -> str:
    """How the text of an incident begins."""
    return f"skip_spikes has dropped {count} {'spike' if count == 1 else 'spikes'}"


def _metrics(state: SpikeState) -> dict[str, Array]:
    return {
        "grad_norm": state.spike_grad_norm,
        "skip_threshold": shown_threshold(state.spike_threshold),
        "loss_threshold": shown_threshold(state.spike_loss_threshold),
        "skipped": state.spike_skipped,
        "skipped_steps": state.spike_skipped_steps,
    }


def _decision(state: SpikeState) -> Decision:
    skipped = state.spike_skipped
    return Decision(dropped=skipped, after_spike=skipped, drops=state.spike_skipped_steps)


def _last_spike(node: Node) -> Incident | None:
    """What `skip_spikes` itself knows. A `track_layers` that has recorded the spike knows more."""
    state = node.state
    is_recorded = any(x.rank is Rank.LAYERS and x.incident() for x in node.outer)
    if not state.spike_skipped_steps or is_recorded:
        return None
    cause = ""
    if state.spike_skipped and state.spike_grad_norm > state.spike_threshold:
        cause = "In the last batch, the gradient norm was above its threshold. "
    elif state.spike_skipped and np.isfinite(state.spike_grad_norm):
        cause = "In the last batch, the loss was not finite or was above its threshold. "
    # Without a record, a spike can be dated only while it is the last call.
    guard = next((outer.state.guard for outer in node.outer if outer.rank is Rank.GUARD), None)
    is_now = guard is not None and not guard.overflowed and guard.consecutive_skips > 0
    return Incident(
        int(guard.attempted_steps) if guard is not None and is_now else 0,
        f"{spikes_so_far(int(state.spike_skipped_steps))}.\n{cause}To learn when, and in which "
        "layers, put gradjax.track_layers around skip_spikes, and inside any accumulation.",
    )


for _cls in SPIKE_STATES:
    declare(
        _cls,
        "the history of skip_spikes",
        inner=("inner_state",),
        # Around an accumulation it judges single calls, which is a sound thing to do.
        order=Order(Rank.SPIKES, "skip_spikes", may_wrap=(Rank.BATCH, Rank.LAYERS)),
        flow=Flow.WRAPS,
        metrics=_metrics,
        decision=_decision,
        incident=_last_spike,
    )


def with_batch_size(state: Tree, size: Array, next_size: Array) -> Tree:
    """Tells each `skip_spikes` in `state` that its batches change their size.

    A batch's norm rises by at most the root of the factor by which the batch shrinks. From three
    calls to two that is 22%, which would look like a spike however slowly it was approached. So
    the norms in the window rise by as much.
    """
    rise = jnp.sqrt(jnp.maximum(float32(size) / float32(next_size), 1.0))

    def raised(spikes: SpikeState) -> SpikeState:
        window = spikes.norm_window._replace(window_values=rise * spikes.norm_window.window_values)
        return spikes._replace(norm_window=window)

    return map_nodes(raised, state, SPIKE_STATES)


def skip_spikes(
    tx: optax.GradientTransformation,
    *,
    window: int = 128,
    threshold: Scalar = 6.0,
    robust: bool = False,
    sharded_over: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """Drops a step whose norm or loss is a spike: the updates are zero, and `tx` keeps its state.

    The rule is OLMo-core's. A spike exceeds the mean of the last `window` values by `threshold`
    sample deviations. The loss is watched if it is passed as `value=`. Watching starts once half
    the window is filled, one step later than in OLMo-core and MaxText. A non-finite step is always
    dropped. A gradient of zero enters no window.

    It reports `grad_norm`, `skip_threshold`, `loss_threshold`, `skipped`, `skipped_steps`,
    `spikes` and `dropped`.

    Args:
        tx: The optimizer, with any clipping.
        window: How many of the latest finite values count.
        threshold: In sample standard deviations.
        robust: Keeps spikes out of the window, so that one does not raise the bar for the next.
            A streak of them that lasts a fifth of the window is taken as a new level, and enters
            it. Without `robust` every finite spike enters the window.
        sharded_over: As in `skip_nonfinite`.

    Examples:
        >>> tx = gradjax.skip_spikes(optax.sgd(1.0), window=4, robust=True)
        >>> state = tx.init(jnp.zeros(()))
        >>> for norm in [1.0, 2.0, 100.0]:
        ...     update, state = tx.update(jnp.array(norm), state)
        >>> float(update)
        0.0
    """
    checks.count("window", window, minimum=2)
    checks.factor("threshold", threshold)
    checks.flag("robust", robust)
    return _SkipSpikes(tx, Layout.of(sharded_over), window, threshold, robust).transformation()


@dataclasses.dataclass(frozen=True, eq=False)
class _SkipSpikes(Wrapper):
    window: int
    threshold: Scalar
    robust: bool

    def start(self, params: Tree) -> SpikeState:
        checks.unscheduled("window", self.window, self.threshold)
        state = SkipSpikesState(
            norm_window=Window.empty(self.window),
            loss_window=Window.empty(self.window),
            spike_grad_norm=jnp.zeros((), jnp.float32),
            spike_threshold=jnp.full((), NO_THRESHOLD, jnp.float32),
            spike_loss_threshold=jnp.full((), NO_THRESHOLD, jnp.float32),
            spike_skipped=jnp.zeros((), bool),
            spike_skipped_steps=jnp.zeros((), jnp.int32),
            inner_state=self.tx.init(params),
        )
        return RobustSkipSpikesState(*state, jnp.zeros((), jnp.int32)) if self.robust else state

    def run(self, call: Call, state: SpikeState) -> tuple[Tree, SpikeState]:
        checks.same_as_saved("window", self.window, state.norm_window.size)
        peers = context.layout_for(self.layout).peers(call.grads)
        measured = self.measure(call, state)
        norm = agreed_norm(measured, peers)
        loss = agreed_loss(call.extra_args, peers)

        norm_bar = self._bar(state.norm_window)
        loss_bar = self._bar(state.loss_window)
        finite = jnp.isfinite(norm)
        spike = norm > norm_bar
        if loss is not None:
            finite &= jnp.isfinite(loss)
            spike |= loss > loss_bar
        dropped = spike | ~finite
        output, inner_state = self.pass_on(call.only_if(~dropped), state.inner_state, measured)

        new = state._replace(
            spike_grad_norm=norm,
            spike_threshold=norm_bar,
            spike_loss_threshold=loss_bar,
            spike_skipped=dropped,
            spike_skipped_steps=counted(state.spike_skipped_steps, dropped),
        )
        entries = jnp.where(finite, 1, 0)
        if isinstance(new, RobustSkipSpikesState):
            streak = jnp.where(spike, optax.safe_increment(new.spike_streak), 0)
            new = new._replace(spike_streak=jnp.where(finite, streak, new.spike_streak))
            # A streak that proves to be a new level enters with the weight of all its steps.
            lasting = max(2, state.norm_window.size // 5)
            entries *= jnp.where(spike, jnp.where(streak >= lasting, lasting, 0), 1)
        # Zeros would pull the bar down until every healthy gradient looked like a spike.
        new = new._replace(norm_window=new.norm_window.push(norm, jnp.where(norm > 0, entries, 0)))
        if loss is not None:
            is_empty = (norm == 0) & (loss == 0)
            losses = new.loss_window.push(loss, jnp.where(is_empty, 0, entries))
            new = new._replace(loss_window=losses)
        return output, call.if_it_arrived(new, state)._replace(inner_state=inner_state)

    def _bar(self, window: Window) -> Array:
        """The value above which a step is a spike, once half the window is filled."""
        mean, deviation = window.mean_and_deviation()
        bar = mean + at_least_zero(self.threshold) * deviation
        is_watching = window.window_length >= max(window.size // 2, 2)
        return jnp.where(is_watching & jnp.isfinite(bar), bar, NO_THRESHOLD)
