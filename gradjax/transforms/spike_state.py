"""What `skip_spikes` remembers, and what it reports."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradjax.core.decision import Decision
from gradjax.core.numerics import divide, float32, shown_threshold
from gradjax.core.registry import Flow, Incident, Order, Rank, declare
from gradjax.core.states import Node, map_nodes
from gradjax.core.trees import Tree, name_of
from gradjax.transforms.window import Window
from gradjax.transforms.wrapping.agreement import LOSS_KEY
from gradjax.transforms.wrapping.order import changer_before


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


def with_loss_key(state: SpikeState, loss_key: str | None) -> SpikeState:
    """The state, in a subclass whose attribute `loss_key` the wrappers around it can read.

    They see the state through any optax combinator. A field would change what is saved.
    """
    base: Any = type(state)
    return state if loss_key == LOSS_KEY else _keyed_class(base, loss_key)(*state)


@functools.cache
def _keyed_class(base: Any, loss_key: str | None) -> type:
    def for_pickle(state: SpikeState) -> tuple[Any, ...]:
        return with_loss_key, (base(*state), loss_key)

    return type(base.__name__, (base,), {"loss_key": loss_key, "__reduce__": for_pickle})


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


def _not_watching(state: SpikeState) -> Incident | None:
    """A norm that it has accepted is in its window, unless its batch was cut short."""
    if state.norm_window.window_length or state.spike_skipped or not state.spike_grad_norm:
        return None
    return Incident(
        0,
        "skip_spikes cannot see a spike yet, because flush= has cut every batch short.\n"
        "Such batches enter no window. Let `every` end the usual batch, and flush only the last "
        "one of an epoch.",
    )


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


def _after_a_changer(node: Node) -> str | None:
    changer = changer_before(node)
    if changer is None:
        return None
    return (
        f"The clip or optimizer whose state is at '{name_of(changer.place)}' comes before "
        "skip_spikes, and hides spikes from it unless it only measures. Put it inside: "
        "gradjax.skip_spikes(optax.chain(clip, optimizer))."
    )


for _cls in SPIKE_STATES:
    declare(
        _cls,
        "the history of skip_spikes",
        inner=("inner_state",),
        # Around an accumulation it judges single calls, which is a sound thing to do.
        order=Order(Rank.SPIKES, "skip_spikes", may_wrap=(Rank.BATCH, Rank.LAYERS)),
        warning=_after_a_changer,
        flow=Flow.WRAPS,
        metrics=_metrics,
        remembers_norms=True,
        decision=_decision,
        incident=lambda node: _last_spike(node) or _not_watching(node.state),
    )


def with_batch_size(state: Tree, size: Array, next_size: Array, may_swing: bool = False) -> Tree:
    """Tells each `skip_spikes` in `state` that its batches change their size.

    A batch's norm rises by at most the root of the factor by which the batch shrinks. From three
    calls to two that is 22%, which would look like a spike however slowly it was approached. So
    the norms in the window rise by as much.

    If the size `may_swing` up and down, those rises would pile up until no spike is seen. The mean
    of the window then rises no further than its latest norm does.
    """
    rise = jnp.sqrt(jnp.maximum(float32(size) / float32(next_size), 1.0))

    def raised(spikes: SpikeState) -> SpikeState:
        window = spikes.norm_window
        factor = rise
        if may_swing:
            latest = window.window_values[window.window_cursor - 1]
            needed = divide(rise * latest, window.mean_and_deviation()[0])
            factor = jnp.where(needed > 1, jnp.minimum(needed, rise), 1.0)
        window = window._replace(window_values=factor * window.window_values)
        return spikes._replace(norm_window=window)

    return map_nodes(raised, state, SPIKE_STATES)
