"""Dropping steps whose norm or loss stands out from recent ones."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from gradjax.core import checks
from gradjax.core.numerics import (
    NO_THRESHOLD,
    at_least_zero,
    counted,
    divide,
    float32,
    shown_threshold,
)
from gradjax.core.registry import declare
from gradjax.core.sharding.layout import Layout
from gradjax.core.trees import Scalar, Tree
from gradjax.pipeline.branching import select
from gradjax.pipeline.call import LOSS_KEY, Call
from gradjax.pipeline.pipeline import Pipeline, Stages
from gradjax.transforms.window import Window

_TAKEN_KEYS = ("", "stats", "flush", "preconditioner")
# A streak of spikes is a new level once it has lasted a fifth of the window, or this many steps.
_LONGEST_STREAK = 25
# However steady the window is, a spike may enter it at this share above its mean.
_LEAST_RISE = 0.1


def skip_spikes(
    tx: optax.GradientTransformation,
    *,
    window: int = 128,
    threshold: Scalar = 6.0,
    robust: bool = True,
    max_norm: Scalar | None = None,
    max_loss: Scalar | None = None,
    loss_key: str | None = LOSS_KEY,
    sharded_over: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """Drops a step whose norm or loss is a spike: the updates are zero, and `tx` keeps its state.

    A spike exceeds the mean of the last `window` values by `threshold` standard deviations. The
    loss is watched if it is passed as an extra argument. Watching starts once half the window is
    filled, one step later than in OLMo-core and MaxText. A step that is not finite is always
    dropped. A gradient of zero enters no window, and neither does a batch that `flush=` has cut
    short. It reports `grad_norm`, `skip_threshold`, `loss_threshold`, `spikes` and `dropped`.

    Args:
        tx: The optimizer, with any clipping.
        window: How many of the latest finite values count, up to a million.
        threshold: In sample standard deviations.
        robust: A spike enters the window only as its threshold. So it does not hide the next one,
            while a larger norm that keeps coming back, as from a new task, is soon accepted. A
            streak that lasts a fifth of the window, or 25 steps, is taken as a new level. With
            `False` every spike enters the window as it is, which is the rule of OLMo-core.
        max_norm: A fixed limit on the gradient norm, which holds from the first step on.
        max_loss: The same for the loss.
        loss_key: The name of the extra argument that holds the loss. The other wrappers
            average and check it as they do `value`. With `None`, only the norm is watched.
        sharded_over: As in `skip_nonfinite`.

    Examples:
        >>> tx = gradjax.skip_spikes(optax.sgd(1.0), window=4)
        >>> state = tx.init(jnp.zeros(()))
        >>> for norm in [1.0, 2.0, 100.0]:
        ...     update, state = tx.update(jnp.array(norm), state)
        >>> float(update)
        0.0
    """
    checks.window(window, minimum=2)
    checks.factor("threshold", threshold)
    checks.flag("robust", robust)
    if max_norm is not None:
        checks.limit("max_norm", max_norm)
    if max_loss is not None:
        checks.require("max_loss", max_loss, lambda x: x > -math.inf, "a number")
        if loss_key is None:
            raise ValueError("max_loss needs the loss, which loss_key=None hides. Leave one out.")
    if not isinstance(loss_key, str | None) or loss_key in _TAKEN_KEYS:
        raise ValueError(
            "loss_key must name the extra argument that holds the scalar loss, such as 'loss', or "
            f"be None to watch only the norm. Got {loss_key!r}."
        )
    layout = Layout.of(sharded_over)
    spikes = SkipSpikes(layout, window, threshold, robust, max_norm, max_loss, loss_key)
    return Pipeline.of(tx).with_stage(spikes=spikes).transformation()


class SkipSpikesState(NamedTuple):
    """The state of `skip_spikes(robust=False)`."""

    norm_window: Window
    loss_window: Window
    spike_grad_norm: Array
    spike_threshold: Array
    spike_loss_threshold: Array
    spike_skipped: Array
    spike_skipped_steps: Array
    inner_state: Tree


class RobustSkipSpikesState(NamedTuple):
    """The state of `skip_spikes` by default, which also counts the spikes in a row."""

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


def _metrics(spikes: SpikeState) -> dict[str, Array]:
    return {
        "grad_norm": spikes.spike_grad_norm,
        "skip_threshold": shown_threshold(spikes.spike_threshold),
        "loss_threshold": shown_threshold(spikes.spike_loss_threshold),
        "spikes": spikes.spike_skipped_steps,
    }


for _cls in (SkipSpikesState, RobustSkipSpikesState):
    declare(
        _cls, "the history of skip_spikes", stage="spikes", wrapper="skip_spikes", metrics=_metrics
    )


@dataclasses.dataclass(frozen=True, eq=False)
class SkipSpikes:
    """The spike detector's settings and its rule."""

    name = "skip_spikes"
    layout: Layout
    window: int
    threshold: Scalar
    robust: bool
    max_norm: Scalar | None
    max_loss: Scalar | None
    loss_key: str | None

    def start(self, state: Stages, params: Tree) -> Stages:
        """Empty windows, and no thresholds yet."""
        checks.unscheduled("window", self.window, self.threshold)
        spikes: SpikeState = SkipSpikesState(
            norm_window=Window.empty(self.window),
            loss_window=Window.empty(self.window),
            spike_grad_norm=jnp.zeros((), jnp.float32),
            spike_threshold=jnp.full((), NO_THRESHOLD, jnp.float32),
            spike_loss_threshold=jnp.full((), NO_THRESHOLD, jnp.float32),
            spike_skipped=jnp.zeros((), bool),
            spike_skipped_steps=jnp.zeros((), jnp.int32),
            inner_state=None,
        )
        if self.robust:
            spikes = RobustSkipSpikesState(
                **spikes._asdict(), spike_streak=jnp.zeros((), jnp.int32)
            )
        return state._replace(spikes=spikes)

    def test(self, state: Stages, batch: Call, is_full: Any) -> tuple[Stages, Array]:
        """Tells whether a full batch is a spike or is not finite, and remembers the batch."""
        spikes = state.spikes
        checks.same_as_saved("window", self.window, spikes.norm_window.size)
        checks.same_as_saved("robust", self.robust, isinstance(spikes, RobustSkipSpikesState))
        norm = batch.norm
        loss = batch.loss(self.loss_key)
        if loss is None and (self.loss_key not in (None, LOSS_KEY) or self.max_loss is not None):
            raise ValueError(
                f"skip_spikes is to watch the loss in the extra argument {self.loss_key}=, but "
                f"the extra arguments are {sorted(batch.extra_args)}. Pass the loss under that "
                "name, or watch only the norm, with loss_key=None and no max_loss."
            )

        # The noise of a mean grows with the root of the factor by which its batch falls short.
        rise: Scalar = 1.0 if batch.shortfall is None else jnp.sqrt(batch.shortfall)
        norm_threshold = self._threshold(spikes.norm_window, mean_rise=rise, deviation_rise=rise)
        loss_threshold = self._threshold(spikes.loss_window, mean_rise=1.0, deviation_rise=rise)
        max_norm, max_loss = (_fixed_limit(own) for own in (self.max_norm, self.max_loss))
        is_allowed = jnp.isfinite(norm) & (norm <= max_norm)
        stands_out = norm > norm_threshold
        if loss is not None:
            is_allowed &= jnp.isfinite(loss) & (loss <= max_loss)
            stands_out |= loss > loss_threshold
        is_dropped = (stands_out | ~is_allowed) & batch.has_data

        new = spikes._replace(
            spike_grad_norm=norm,
            spike_threshold=jnp.minimum(norm_threshold, max_norm),
            spike_loss_threshold=jnp.minimum(loss_threshold, max_loss),
            spike_skipped=is_dropped,
            spike_skipped_steps=counted(spikes.spike_skipped_steps, is_dropped),
        )
        is_typical = is_allowed & (rise == 1) & batch.has_data
        entries = jnp.where(is_typical, 1, 0)
        is_clamped: Any = False
        if self.robust:
            streak = jnp.where(stands_out, optax.safe_increment(new.spike_streak), 0)
            new = new._replace(spike_streak=jnp.where(is_typical, streak, new.spike_streak))
            # A streak that proves to be a new level enters with the weight of all its steps.
            lasting = min(max(2, spikes.norm_window.size // 5), _LONGEST_STREAK)
            entries *= jnp.where(streak >= lasting, lasting, 1)
            is_clamped = streak < lasting

        def remembered(window: Window, value: Array, threshold: Array, is_empty: Array) -> Window:
            mean = window.mean_and_deviation()[0]
            limit = jnp.maximum(threshold, mean + _LEAST_RISE * jnp.abs(mean))
            value = jnp.where(is_clamped, jnp.minimum(value, limit), value)
            # Zeros would pull the threshold down until every healthy step looked like a spike.
            return window.push(value, jnp.where(is_empty, 0, entries))

        new = new._replace(norm_window=remembered(new.norm_window, norm, norm_threshold, norm == 0))
        if loss is not None:
            is_empty = (norm == 0) & (loss == 0)
            new = new._replace(
                loss_window=remembered(new.loss_window, loss, loss_threshold, is_empty)
            )
        return state._replace(spikes=select(is_full, new, spikes)), is_full & is_dropped

    def _threshold(self, window: Window, mean_rise: Scalar, deviation_rise: Scalar) -> Array:
        """The value above which a step is a spike, once half the window is filled."""
        mean, deviation = window.mean_and_deviation()
        limit = mean_rise * mean + at_least_zero(self.threshold) * deviation_rise * deviation
        is_watching = window.window_length >= max(window.size // 2, 2)
        return jnp.where(is_watching & jnp.isfinite(limit), limit, NO_THRESHOLD)


def _fixed_limit(limit: Scalar | None) -> Array:
    return jnp.minimum(float32(NO_THRESHOLD if limit is None else limit), NO_THRESHOLD)


def with_batch_size(
    spikes: SpikeState, size: Array, next_size: Array, may_swing: bool = False
) -> SpikeState:
    """The detector's state for batches that change their size.

    A batch's norm rises by at most the root of the factor by which the batch shrinks. From three
    calls to two that is 22%, which would look like a spike however slowly it was approached. So
    the norms in the window rise by as much.

    If the size `may_swing` up and down, those rises would pile up until no spike is seen. The mean
    of the window then rises no further than its latest norm does.
    """
    rise = jnp.sqrt(jnp.maximum(float32(size) / float32(next_size), 1.0))
    window = spikes.norm_window
    if may_swing:
        latest = window.window_values[window.window_cursor - 1]
        needed = divide(rise * latest, window.mean_and_deviation()[0])
        rise = jnp.where(needed > 1, jnp.minimum(needed, rise), 1.0)
    return spikes._replace(norm_window=window._replace(window_values=rise * window.window_values))
