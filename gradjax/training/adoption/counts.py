"""How far the saved run has come, in calls and in updates, and where fresh counters go on."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from gradjax.core.optax_states import SCHEDULE
from gradjax.core.registry import Kind, Rank
from gradjax.core.sharding.types import on_host
from gradjax.core.states import Node
from gradjax.core.trees import Path, name_of
from gradjax.training.adoption.parts import Part
from gradjax.training.adoption.report import Notes

_ESTIMATED_CALLS = "That holds if all its batches were of one size."
_UNKNOWN_CALLS = (
    "That is too few, because the state of optax.MultiSteps does not tell the size of its batches. "
    "Pass {'opt_state': saved, 'step': calls} as the saved state."
)


class _Progress(NamedTuple):
    """The calls and the updates of a run.

    Attributes:
        doubt: If no counter tells the calls, a sentence on how they were worked out.
    """

    calls: Any
    updates: Any
    doubt: str = ""


def continued_counts(
    part: Part, source: Part | None, fresh: list[Part], saved: list[Part], notes: Notes
) -> dict[Path, np.ndarray]:
    """The values for those counters in `part` that cannot simply be taken from `source`."""
    kind = part.kind
    if not (kind.counts_calls or kind.counts_updates or kind.schedule_count):
        return {}
    fresh, saved = ([other for other in parts if other.is_near(part)] for parts in (fresh, saved))
    missing = part.leaves.keys() - (source.leaves if source else ())
    fields = [field for field in kind.counts_calls + kind.counts_updates if (field,) in missing]
    if part.is_like(SCHEDULE) and _changes_unit(part, source, fresh, saved):
        fields = ["count"]
    progress = _progress(saved) if fields else None
    if progress is None:
        if kind.schedule_count in fields:
            name = name_of((*part.place, kind.schedule_count))
            notes.add(f"{name} starts at 0, because the saved state has no 'step' or other count.")
        return {}
    counts: dict[Path, np.ndarray] = {}
    for field in fields:
        counts_updates = part.is_gathered or field in kind.counts_updates
        count = progress.updates if counts_updates else progress.calls
        counts[field,] = np.array(np.broadcast_to(count, np.shape(part.get(field))))
        unit, doubt = ("updates", "") if counts_updates else ("calls", progress.doubt)
        if field == kind.schedule_count or (doubt and field == "step"):
            text = f"{name_of((*part.place, field))} goes on from the saved run's {count} {unit}."
            notes.add(f"{text} {doubt}".strip(), warns=doubt == _UNKNOWN_CALLS)
    return counts


def _changes_unit(
    schedule: Part, source: Part | None, fresh: list[Part], saved: list[Part]
) -> bool:
    """Whether a schedule takes over from `lr_multiplier`, or has crossed a gathering wrapper."""
    if source is None:
        return any(p.kind.schedule_count and not p.is_like(SCHEDULE) for p in saved)
    # In a run that gathers no calls, each call is an update.
    both_gather = _gatherers(fresh) and _gatherers(saved)
    return bool(both_gather) and schedule.is_gathered != source.is_gathered


def _progress(saved: list[Part]) -> _Progress | None:
    """Reads the run's counters, if it has any, and works out what they do not tell."""
    counters = [part for part in saved if not part.is_gathered]
    # The counter that a schedule has read comes first, and then the outermost one.
    counters.sort(key=lambda part: not part.kind.schedule_count)
    calls = [
        count - sum(_values([part], lambda kind: [kind.overflows]))
        for part in counters
        for count in _values([part], lambda kind: kind.counts_calls)
    ]
    # The last counter of updates is the innermost one.
    updates = _values(saved, lambda kind: kind.counts_updates)[-1:]
    gatherers = _gatherers(saved)
    spikes = _spikes([part for part in saved if part.is_gathered or not gatherers])
    if calls:
        return _Progress(calls[0], updates[0] if updates else calls[0] - spikes)

    updates = updates or _values(saved, lambda kind: [kind.age or "count"])
    if not updates:
        return None
    done = np.max(updates, axis=0)
    estimate = done + spikes
    for node in reversed(gatherers):
        state = node.seen_as(on_host).state
        size = node.kind.metrics(state).get("calls_per_update")
        if size is None or node.kind.gathered is None:
            return _Progress(done, done, _UNKNOWN_CALLS)
        estimate = estimate * size + node.kind.gathered(state)[0]
    return _Progress(estimate, done, _ESTIMATED_CALLS if gatherers else "")


def _values(parts: list[Part], fields: Callable[[Kind], Iterable[Any]]) -> list[np.ndarray]:
    """The values in those of the parts that have these fields."""
    found = [part.get(field) for part in parts for field in fields(part.kind)]
    return [on_host(value) for value in found if value is not None]


def _spikes(parts: list[Part]) -> Any:
    """How many batches were dropped as spikes."""
    judges = [part.node for part in parts if part.node.rank is Rank.SPIKES]
    drops = [node.kind.decision(node.state).drops for node in judges if node.kind.decision]
    counts = [on_host(count) for count in drops if count is not None]
    return np.max(counts, axis=0) if counts else 0


def _gatherers(parts: list[Part]) -> list[Node]:
    """The wrappers that gather calls, outermost first."""
    nodes = dict.fromkeys(node for part in parts for node in (*part.node.outer, part.node))
    return [node for node in nodes if node.kind.gathered]
