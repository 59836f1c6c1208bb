"""What `track_layers` remembers of the last spike, and how `explain` tells of it."""

from typing import NamedTuple

import numpy as np
from jax import Array

from gradjax.core.numerics import NO_THRESHOLD
from gradjax.core.registry import Incident, declare
from gradjax.transforms.spike_state import spikes_so_far
from gradjax.transforms.wrapping.call import Steps

_MOST_GROUPS = 3
# From this many spikes on, and this share of the batches, the last one is a symptom.
_FEWEST_FREQUENT = 5
_FREQUENT_SHARE = 0.01


class SpikeRecord(NamedTuple):
    """The last spike that was dropped. A figure that was not finite is stored as the largest float.

    Attributes:
        recorded_batch: Its number among the batches that reached `track_layers`, or 0 for none.
        recorded_steps: The three numbers of `Steps`, which say which calls it came from.
    """

    recorded_batch: Array
    recorded_steps: Array
    recorded_norm: Array
    recorded_threshold: Array
    recorded_loss: Array
    recorded_loss_threshold: Array
    recorded_group_norms: Array
    recorded_usual_norms: Array


declare(SpikeRecord, "the last spike")


def recorded_spike(record: SpikeRecord, names: tuple[str, ...], count: int) -> Incident:
    """The paragraph on the last of `count` spikes. `names` are those of the groups."""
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
    if count >= max(_FEWEST_FREQUENT, _FREQUENT_SHARE * int(record.recorded_batch)):
        advice = (
            "So many spikes are seldom bad examples, and more often a run that is going wrong "
            "slowly. gradjax.explain(state, history=history) looks for that."
        )
    return Incident(
        steps.last or int(record.recorded_batch),
        f"{spikes_so_far(count)}, the last {when}: {_spike_cause(record)}.\n"
        f"{_highest_groups(names, record)}\n{advice}",
    )


def _spike_cause(record: SpikeRecord) -> str:
    causes = []
    figures = [
        ("the gradient norm", record.recorded_norm, record.recorded_threshold),
        ("the loss", record.recorded_loss, record.recorded_loss_threshold),
    ]
    for name, value, threshold in figures:
        if value >= NO_THRESHOLD:
            causes.append(f"{name} was not finite")
        elif value > threshold:
            causes.append(f"{name} was {value:.3g}, above its threshold of {threshold:.3g}")
    return " and ".join(causes)


def _highest_groups(names: tuple[str, ...], record: SpikeRecord) -> str:
    norms = np.asarray(record.recorded_group_norms, float)
    usual = np.asarray(record.recorded_usual_norms, float)
    # A group that has had no gradient yet has no usual norm, and comes after those that do.
    ratios = np.divide(norms, usual, out=np.zeros_like(norms), where=usual > 0)
    is_new = (usual == 0) & (norms > 0)
    # If such a group holds most of the gradient, it is the spike.
    ratios[is_new & (norms**2 > np.sum(norms**2) / 2)] = np.inf
    lines = []
    for place in np.argsort(-ratios, kind="stable")[:_MOST_GROUPS]:
        if norms[place] >= NO_THRESHOLD:
            lines.append(f"\n  {names[place]}: not finite")
        elif usual[place] == 0:
            lines.append(f"\n  {names[place]}: {norms[place]:.3g}, with no gradient before")
        else:
            lines.append(
                f"\n  {names[place]}: {norms[place]:.3g}, which is {ratios[place]:.3g} times its "
                f"usual {usual[place]:.3g}"
            )
    return f"These groups stood highest above their usual gradient norm:{''.join(lines)}"
