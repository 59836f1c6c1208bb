"""Dropping steps whose norm or loss stands out from recent ones."""

import dataclasses
import warnings

import jax.numpy as jnp
import optax
from jax import Array

from gradjax.core import checks
from gradjax.core.numerics import NO_THRESHOLD, at_least_zero, counted
from gradjax.core.sharding.layout import Layout
from gradjax.core.trees import Scalar, Tree
from gradjax.transforms.spike_state import (
    RobustSkipSpikesState,
    SkipSpikesState,
    SpikeState,
    with_loss_key,
)
from gradjax.transforms.window import Window
from gradjax.transforms.wrapping import context
from gradjax.transforms.wrapping.agreement import LOSS_KEY, agreed_loss, agreed_norm, loss_key_of
from gradjax.transforms.wrapping.call import Call
from gradjax.transforms.wrapping.wrapper import Wrapper

_TAKEN_KEYS = ("", "stats", "flush", "preconditioner")


def skip_spikes(
    tx: optax.GradientTransformation,
    *,
    window: int = 128,
    threshold: Scalar = 6.0,
    robust: bool = False,
    loss_key: str | None = LOSS_KEY,
    sharded_over: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """Drops a step whose norm or loss is a spike: the updates are zero, and `tx` keeps its state.

    The rule is OLMo-core's. A spike exceeds the mean of the last `window` values by `threshold`
    sample deviations. The loss is watched if it is passed as an extra argument. Watching starts
    once half the window is filled, one step later than in OLMo-core and MaxText. A non-finite step
    is always dropped. A gradient of zero enters no window, and neither does a batch that `flush=`
    has cut short.

    It reports `grad_norm`, `skip_threshold`, `loss_threshold`, `skipped`, `skipped_steps`,
    `spikes` and `dropped`.

    Args:
        tx: The optimizer, with any clipping.
        window: How many of the latest finite values count.
        threshold: In sample standard deviations.
        robust: Keeps spikes out of the window, so that one does not raise the bar for the next.
            A streak of them that lasts a fifth of the window is taken as a new level, and enters
            it. Without `robust` every finite spike enters the window.
        loss_key: The name of the extra argument that holds the loss. The wrappers around this one
            average and check it as they do `value`. With `None`, only the norm is watched.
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
    if not isinstance(loss_key, str | None) or loss_key in _TAKEN_KEYS:
        raise ValueError(
            "loss_key must name the extra argument that holds the scalar loss, such as 'loss', or "
            f"be None to watch only the norm. Got {loss_key!r}."
        )
    layout = Layout.of(sharded_over)
    return _SkipSpikes(tx, layout, window, threshold, robust, loss_key).transformation()


@dataclasses.dataclass(frozen=True, eq=False)
class _SkipSpikes(Wrapper):
    window: int
    threshold: Scalar
    robust: bool
    loss_key: str | None

    def start(self, params: Tree) -> SpikeState:
        checks.unscheduled("window", self.window, self.threshold)
        state: SpikeState = SkipSpikesState(
            norm_window=Window.empty(self.window),
            loss_window=Window.empty(self.window),
            spike_grad_norm=jnp.zeros((), jnp.float32),
            spike_threshold=jnp.full((), NO_THRESHOLD, jnp.float32),
            spike_loss_threshold=jnp.full((), NO_THRESHOLD, jnp.float32),
            spike_skipped=jnp.zeros((), bool),
            spike_skipped_steps=jnp.zeros((), jnp.int32),
            inner_state=self.tx.init(params),
        )
        if self.robust:
            state = RobustSkipSpikesState(**state._asdict(), spike_streak=jnp.zeros((), jnp.int32))
        return with_loss_key(state, self.loss_key)

    def run(self, call: Call, state: SpikeState) -> tuple[Tree, SpikeState]:
        checks.same_as_saved("window", self.window, state.norm_window.size)
        checks.same_as_saved("loss_key", self.loss_key, loss_key_of(state))
        peers = context.layout_for(self.layout).peers(call.grads)
        measured = self.measure(call, state)
        norm = agreed_norm(measured, peers)
        loss = agreed_loss(call.extra_args, self.loss_key, peers)
        if loss is None and self.loss_key not in (None, LOSS_KEY):
            warnings.warn(
                f"skip_spikes got no extra argument {self.loss_key}=, so it does not watch the "
                f"loss. Its extra arguments are {sorted(call.extra_args)}. Correct loss_key, or "
                "set it to None.",
                stacklevel=2,
            )

        # The noise of a mean grows with the root of the factor by which its batch falls short.
        rise: Scalar = 1.0 if call.batch.shortfall is None else jnp.sqrt(call.batch.shortfall)
        norm_bar = self._bar(state.norm_window, mean_rise=rise, deviation_rise=rise)
        loss_bar = self._bar(state.loss_window, mean_rise=1.0, deviation_rise=rise)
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
        is_typical = finite & (rise == 1)
        entries = jnp.where(is_typical, 1, 0)
        if isinstance(new, RobustSkipSpikesState):
            streak = jnp.where(spike, optax.safe_increment(new.spike_streak), 0)
            new = new._replace(spike_streak=jnp.where(is_typical, streak, new.spike_streak))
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

    def _bar(self, window: Window, mean_rise: Scalar, deviation_rise: Scalar) -> Array:
        """The value above which a step is a spike, once half the window is filled."""
        mean, deviation = window.mean_and_deviation()
        bar = mean_rise * mean + at_least_zero(self.threshold) * deviation_rise * deviation
        is_watching = window.window_length >= max(window.size // 2, 2)
        return jnp.where(is_watching & jnp.isfinite(bar), bar, NO_THRESHOLD)
