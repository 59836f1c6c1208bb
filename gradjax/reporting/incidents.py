"""What the stages of a pipeline tell `explain` of the steps that they have dropped."""

import numpy as np

from gradjax.core.loss_scale import LossScale
from gradjax.core.numerics import NO_THRESHOLD
from gradjax.core.trees import decode_names, some_of
from gradjax.pipeline.call import Steps
from gradjax.pipeline.guard import LOSS_FINITE, LOSS_INFINITE_ANYWAY, LOSS_NOT_FINITE, GuardState
from gradjax.pipeline.layer_norms import SpikeRecord
from gradjax.pipeline.pipeline import Stages
from gradjax.reporting.finding import Finding
from gradjax.reporting.history import History

_NOT_FINITE = "Gradients were not finite, or too large to square,"
_MOST_LEAVES = 20
# A loss scale needs up to this many overflows to come down at first. After that it needs one for
# each time that it grows, and this share of the steps.
_ROUTINE_OVERFLOWS = 30
_ROUTINE_SHARE = 0.02
_MOST_GROUPS = 3
# From this many spikes on, and this share of the batches, the last one is a symptom.
_FEWEST_FREQUENT = 5
_FREQUENT_SHARE = 0.01
# The kind of an incident that is a part of every healthy run, and so is no finding.
ROUTINE = "routine"


def incidents_of(state: Stages, history: History | None) -> list[Finding]:
    """The incidents of a pipeline whose small arrays are on the host."""
    found = [
        state.guard and _last_overflow(state.guard, state.loss_scale),
        state.accumulator and _calls_left_out(state),
        state.spikes and (_last_spike(state, history) or _not_watching(state)),
    ]
    return list(filter(None, found))


def _last_overflow(guard: GuardState, loss_scale: LossScale | None) -> Finding | None:
    if not guard.skipped_steps:
        return None
    last = guard.last_overflow
    scale = "with no loss scale" if loss_scale is None else f"at loss scale {last.overflow_scale:g}"
    summary = (
        f"The last overflow was at step {last.overflow_step}, {scale}; "
        f"{guard.skipped_steps} of {guard.attempted_steps} steps were skipped."
    )
    if is_routine(guard, loss_scale) and last.overflow_loss == LOSS_FINITE and not guard.overflowed:
        text = f"{summary} That is how a dynamic loss scale finds its limit."
        return Finding(ROUTINE, int(last.overflow_step), (), text)
    step = "that step again" if guard.overflowed else "that step's batch on a state from about then"
    leaves, on_leaves = _overflowed_leaves(guard)
    lines = [
        summary,
        on_leaves,
        _overflow_advice(guard, loss_scale),
        f"To find the line and the layer, run {step}: "
        "print(gradjax.check_numerics(train_step)(state, batch))",
    ]
    return Finding("overflow", int(last.overflow_step), leaves, "\n".join(lines))


def is_routine(guard: GuardState, loss_scale: LossScale | None) -> bool:
    """Whether the overflows were few, and the last may have been due to a dynamic loss scale."""
    if loss_scale is None or loss_scale.scale_factor == 1 or guard.diverged:
        return False
    last = guard.last_overflow
    share = _ROUTINE_SHARE + 1 / (loss_scale.scale_window or np.inf)
    are_few = guard.skipped_steps <= _ROUTINE_OVERFLOWS + share * guard.attempted_steps
    was_too_high = last.overflow_scale > 1 and not _was_kept(guard, loss_scale)
    return bool(are_few and last.overflow_loss != LOSS_NOT_FINITE and was_too_high)


def _overflowed_leaves(guard: GuardState) -> tuple[tuple[str, ...], str]:
    """The leaves of the last overflow, and the lines on them."""
    names = decode_names(guard.leaf_names)
    # A saved name leaves out a last attribute `value`, and is then that of another leaf's module.
    modules = {name[:end] for name in names for end in range(len(name)) if name[end] == "/"}
    names = [f"{name}/value" if name in modules else name for name in names]
    flagged = tuple(names[i] for i in np.flatnonzero(guard.last_overflow.overflow_leaves))
    if not flagged:
        return (), (
            "Every leaf was finite, but together their squares overflowed float32, "
            "or the new state of an fp8 layer was not finite."
        )
    if len(flagged) == len(names) > _MOST_LEAVES:
        return flagged, f"{_NOT_FINITE} in all {len(names)} leaves."
    listed = "".join(f"\n  {name}" for name in flagged[:_MOST_LEAVES])
    rest = ""
    if len(flagged) > _MOST_LEAVES:
        # A fault spreads towards the input, so the border of the damage is what locates it.
        others = dict.fromkeys(name.rpartition("/")[0] or name for name in flagged[_MOST_LEAVES:])
        rest = f"\n  and {len(flagged) - _MOST_LEAVES} more, in {', '.join(others)}"
    return flagged, f"{_NOT_FINITE} in {len(flagged)} of {len(names)} leaves:{listed}{rest}"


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
    elif _was_kept(guard, loss_scale):
        advice = (
            "The loss scale was kept, because the gradients before were far from overflowing. "
            f"Look at that step's data. {backward}"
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
    if last.overflow_loss == LOSS_INFINITE_ANYWAY:
        return f"The loss is infinite even on good steps, so take it in float32. {advice}"
    advice += " To learn whether the loss was finite, pass stats= from gradjax.value_and_grad."
    if loss_scale is None:
        return advice
    return (
        f"{advice} Only that function, or scale_loss with unscale, applies the loss scale. A "
        "trainer that takes its own gradients does not."
    )


def _was_kept(guard: GuardState, loss_scale: LossScale) -> bool:
    """Whether `keep_on_bad_loss` is known to have kept the scale at the last overflow."""
    last = guard.last_overflow
    if not loss_scale.keep_on_bad_loss or loss_scale.hysteresis > 1 or loss_scale.tolerance:
        return False
    could_shrink = loss_scale.scale > loss_scale.threshold and not loss_scale.hit_minimum
    could_regrow = guard.attempted_steps - last.overflow_step >= loss_scale.scale_window
    return bool(loss_scale.scale == last.overflow_scale and could_shrink and not could_regrow)


def _calls_left_out(state: Stages) -> Finding | None:
    count = int(state.accumulator.batch_counts.dropped_calls)
    text = (
        f"accumulate has left out {count} of the calls, because their loss or gradients were not "
        "finite. Look at the data and the forward pass."
    )
    return Finding("overflow", None, (), text) if count else None


def _not_watching(state: Stages) -> Finding | None:
    """Reports that spike detection never started, because every batch was flushed early."""
    spikes = state.spikes
    if spikes.norm_window.window_length or spikes.spike_skipped or not spikes.spike_grad_norm:
        return None
    text = (
        "skip_spikes cannot see a spike yet, because flush= has cut every batch short.\n"
        "Such batches enter no window. Let `every` end the usual batch, and flush only the last "
        "one of an epoch."
    )
    return Finding("spikes_unseen", None, (), text)


def _last_spike(state: Stages, history: History | None) -> Finding | None:
    spikes = state.spikes
    count = int(spikes.spike_skipped_steps)
    if not count:
        return None
    summary = f"skip_spikes has dropped {count} {'spike' if count == 1 else 'spikes'}"
    layers = state.layers.layers if state.layers and state.layers.has_groups else None
    if layers and layers.last_spike.recorded_batch:
        return _recorded_spike(summary, count, layers.last_spike, layers.group_names, history)
    cause = ""
    if spikes.spike_skipped and spikes.spike_grad_norm > spikes.spike_threshold:
        cause = "In the last batch, the gradient norm was above its threshold. "
    elif spikes.spike_skipped and np.isfinite(spikes.spike_grad_norm):
        cause = "In the last batch, the loss was not finite or was above its threshold. "
    # Without a record, a spike can be dated only while it is the last call.
    is_now = state.guard and state.completed_batch and spikes.spike_skipped
    text = f"{summary}.\n{cause}To learn when, and in which layers, add gradjax.track_layers."
    return Finding("spike", int(state.guard.attempted_steps) if is_now else None, (), text)


def _recorded_spike(
    summary: str, count: int, record: SpikeRecord, names: tuple[str, ...], history: History | None
) -> Finding:
    """The finding on a spike that `track_layers` has recorded. `names` are its groups."""
    steps = Steps(*map(int, record.recorded_steps))
    when = f"at step {steps.last}"
    search = "Run gradjax.example_norms on that batch"
    if not steps.last:
        when = f"in batch {record.recorded_batch} of those that reached track_layers"
    elif steps.first != steps.last:
        when = f"in the batch of steps {steps.first} to {steps.last}"
        search = (
            f"Step {steps.largest} added the most to that batch's gradient. Run "
            "gradjax.example_norms on that step's data"
        )
    advice = f"{search} to find the example behind it."
    are_many = count >= max(_FEWEST_FREQUENT, _FREQUENT_SHARE * int(record.recorded_batch))
    if are_many and history is None:
        advice = (
            "So many spikes are seldom bad examples, and more often a run that is going wrong "
            "slowly. gradjax.explain(state, history=history) looks for that."
        )
    elif are_many and history is not None:
        # With slow trouble, only the first line of this text is shown.
        dated = some_of(history.when(row) for row in np.flatnonzero(history.spikes))
        on_spikes = f", and spikes at {dated}" if dated else ""
        advice = f"The history shows no slow trouble{on_spikes}. {advice}"
    groups, on_groups = _highest_groups(names, record)
    text = f"{summary}, the last {when}: {_spike_cause(record)}.\n{on_groups}\n{advice}"
    return Finding("spike", steps.last or None, groups, text)


def _spike_cause(record: SpikeRecord) -> str:
    causes = []
    watched = [
        ("the gradient norm", record.recorded_norm, record.recorded_threshold),
        ("the loss", record.recorded_loss, record.recorded_loss_threshold),
    ]
    for name, value, threshold in watched:
        if value >= NO_THRESHOLD:
            causes.append(f"{name} was not finite")
        elif value > threshold:
            causes.append(f"{name} was {value:.3g}, above its threshold of {threshold:.3g}")
    return " and ".join(causes)


def _highest_groups(names: tuple[str, ...], record: SpikeRecord) -> tuple[tuple[str, ...], str]:
    norms = np.asarray(record.recorded_group_norms, float)
    usual = np.asarray(record.recorded_usual_norms, float)
    # A group that has had no gradient yet has no usual norm, and comes after those that do.
    ratios = np.divide(norms, usual, out=np.zeros_like(norms), where=usual > 0)
    is_new = (usual == 0) & (norms > 0)
    # If such a group holds most of the gradient, it is the spike.
    ratios[is_new & (norms**2 > np.sum(norms**2) / 2)] = np.inf
    text = "These groups stood highest above their usual gradient norm:"
    highest = np.argsort(-ratios, kind="stable")[:_MOST_GROUPS]
    for index in highest:
        text += f"\n  {names[index]}: "
        if norms[index] >= NO_THRESHOLD:
            text += "not finite"
        elif usual[index] == 0:
            text += f"{norms[index]:.3g}, with no gradient before"
        else:
            comparison = f"{ratios[index]:.3g} times its usual {usual[index]:.3g}"
            text += f"{norms[index]:.3g}, which is {comparison}"
    return tuple(names[index] for index in highest), text
