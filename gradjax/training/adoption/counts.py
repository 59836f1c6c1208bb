"""How far the saved run has come, in calls and in updates, and where fresh counters go on."""

from typing import Any

import numpy as np
import optax

from gradjax.core.sharding.types import on_host
from gradjax.core.trees import name_of
from gradjax.pipeline.accumulate import BatchCounts
from gradjax.pipeline.adaptive_batch import AdaptiveBatchState
from gradjax.pipeline.guard import GuardState
from gradjax.pipeline.stochastic_rounding import StochasticRoundingState
from gradjax.training.adoption.parts import Part
from gradjax.training.adoption.plan import Plan

_COUNTS_CALLS = {AdaptiveBatchState: "accepted_calls", GuardState: "attempted_steps"}
_COUNTS_UPDATES = {
    BatchCounts: "batch_updates",
    optax.MultiStepsState: "gradient_step",
    StochasticRoundingState: "rounding_steps",
}


def has_lr_multiplier(part: Part) -> bool:
    """Whether the part holds the count that the `lr_multiplier` of `adaptive_batch` reads."""
    return part.kind.cls is AdaptiveBatchState


def work_out(plan: Plan, part: Part, source: Part | None) -> None:
    """Sets the counter of a fresh part, if it cannot simply be taken from its source."""
    saved = [other for other in plan.saved if other.is_near(part)]
    field = "step" if part.is_train_state else (_COUNTS_CALLS | _COUNTS_UPDATES).get(part.kind.cls)
    if part.is_schedule and _changes_unit(plan, part, source, saved):
        field = "count"
    elif field is None or part.get(field) is None or (source and source.get(field) is not None):
        return
    leaf = part.leaves[field,]
    name = name_of(leaf.path)
    is_scheduled = part.is_schedule or has_lr_multiplier(part)
    count, unit = _updates(saved), "updates"
    if count is None:
        if is_scheduled:
            plan.notes.append(
                f"{name} starts at 0, because the saved state has no 'step' or count."
            )
        return
    is_estimate = False
    if not part.runs_once_a_batch and part.kind.cls not in _COUNTS_UPDATES:
        count, unit = _counted_calls(saved), "calls"
        is_estimate = count is None and any(other.accumulators for other in saved)
        count = _estimated_calls(saved) if count is None else count
        if not is_scheduled:
            # `step` and the guard count overflows too.
            count = next(iter(_values(saved, "attempted_steps")), count)
    if count is None and (is_scheduled or field == "step"):
        raise ValueError(
            f"'{name}' counts calls, and the saved optax.MultiSteps does not tell how many it has "
            "had. Pass {'opt_state': saved, 'step': calls} as the saved state."
        )
    if count is not None:
        plan.values[leaf.path] = np.array(np.broadcast_to(count, np.shape(leaf.value)))
    if is_scheduled or (is_estimate and field == "step"):
        doubt = " That holds if all its batches were of one size." if is_estimate else ""
        plan.notes.append(f"{name} goes on from the saved run's {count} {unit}.{doubt}")


def _changes_unit(plan: Plan, schedule: Part, source: Part | None, saved: list[Part]) -> bool:
    """Whether a schedule takes over from `lr_multiplier`, or has crossed an accumulator."""
    if source is None:
        return any(map(has_lr_multiplier, saved))
    # In a run that gathers no calls, each call is an update.
    fresh = [part for part in plan.fresh if part.is_near(schedule)]
    both_gather = all(any(part.accumulators for part in parts) for parts in (fresh, saved))
    return both_gather and schedule.runs_once_a_batch != source.runs_once_a_batch


def _counted_calls(saved: list[Part]) -> Any:
    """The calls that did not overflow, if a counter tells them."""
    parts = [part for part in saved if not part.runs_once_a_batch]
    overflows = _values(parts, "skipped_steps")
    counts = [
        *_values(parts, "accepted_calls"),
        *(x - y for x, y in zip(_values(parts, "attempted_steps"), overflows, strict=True)),
        *_values([part for part in parts if part.is_train_state], "step"),
    ]
    return counts[0] if counts else None


def _updates(saved: list[Part]) -> Any:
    """The optimizer's steps, if anything tells them. The innermost counter knows best."""
    counts = [
        x for part in saved for field in _COUNTS_UPDATES.values() for x in _values([part], field)
    ]
    if counts:
        return counts[-1]
    if (calls := _counted_calls(saved)) is not None:
        return calls - _spikes(saved)
    ages = [on_host(part.age.value) for part in saved if part.age] + _values(saved, "count")
    return np.max(ages, axis=0) if ages else None


def _estimated_calls(saved: list[Part]) -> Any:
    """The calls as they follow from the batches, whose size `optax.MultiSteps` does not tell."""
    if _values(saved, "mini_step"):
        return None
    calls = _updates(saved) + _spikes(saved)
    batches = zip(_values(saved, "calls_per_update"), _values(saved, "batch_calls"), strict=True)
    return next((calls * size + open_calls for size, open_calls in batches), calls)


def _spikes(saved: list[Part]) -> Any:
    """How many batches were dropped as spikes."""
    return np.max(_values(saved, "spike_skipped_steps") or [np.zeros((), np.int32)], axis=0)


def _values(parts: list[Part], field: str) -> list[np.ndarray]:
    """The values in those of the parts that have this field."""
    return [on_host(part.get(field)) for part in parts if part.get(field) is not None]
