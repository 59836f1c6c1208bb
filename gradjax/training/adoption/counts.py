"""How far the saved run has come, in calls and in updates, and where fresh counters go on."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from gradjax.core.registry import Kind, Rank
from gradjax.core.sharding.types import on_host
from gradjax.core.states import Node
from gradjax.core.trees import name_of
from gradjax.training.adoption.parts import Part
from gradjax.training.adoption.plan import Plan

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


def work_out(plan: Plan, part: Part, source: Part | None) -> None:
    """Sets those counters of a fresh part that cannot simply be taken from its source."""
    kind = part.kind
    missing = part.leaves.keys() - (source.leaves if source else ())
    fields = [field for field in kind.counts_calls + kind.counts_updates if (field,) in missing]
    if part.is_schedule and _changes_unit(plan, part, source):
        fields = ["count"]
    progress = _progress(_near(part, plan.saved)) if fields else None
    for field in fields:
        leaf = part.leaves[field,]
        name = name_of(leaf.path)
        if progress is None:
            if field == kind.schedule_count:
                plan.notes.append(
                    f"{name} starts at 0, because the saved state has no 'step' or other count."
                )
            continue
        count, unit, doubt = progress.calls, "calls", progress.doubt
        if part.is_gathered or field in kind.counts_updates:
            count, unit, doubt = progress.updates, "updates", ""
        plan.values[leaf.path] = np.array(np.broadcast_to(count, np.shape(leaf.value)))
        if field == kind.schedule_count or (doubt and field == "step"):
            tell = plan.warn if doubt == _UNKNOWN_CALLS else plan.notes.append
            tell(f"{name} goes on from the saved run's {count} {unit}. {doubt}".strip())


def _changes_unit(plan: Plan, schedule: Part, source: Part | None) -> bool:
    """Whether a schedule takes over from `lr_multiplier`, or has crossed a gathering wrapper."""
    fresh, saved = _near(schedule, plan.fresh), _near(schedule, plan.saved)
    if source is None:
        return any(part.kind.schedule_count and not part.is_schedule for part in saved)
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
    return list(dict.fromkeys(node for part in parts for node in part.gatherers))


def _near(part: Part, parts: list[Part]) -> list[Part]:
    return [other for other in parts if other.is_near(part)]
