"""How far the saved run has come: its counts of calls and of updates, and its open batch.

The batch that was open at the checkpoint goes on whole or not at all.
"""

import dataclasses
from typing import Any

import numpy as np
import optax

from gradjax.core.optax_states import MULTI_STEPS
from gradjax.core.registry import Kind
from gradjax.core.sharding.types import on_host
from gradjax.core.states import walk
from gradjax.core.trees import FP8_COLLECTION, Path, name_of
from gradjax.pipeline.accumulate import BATCH_COUNTS, BatchCounts
from gradjax.pipeline.adaptive_batch import AdaptiveBatchState
from gradjax.pipeline.batch import BATCH
from gradjax.pipeline.guard import GuardState
from gradjax.pipeline.stochastic_rounding import StochasticRoundingState
from gradjax.training.adoption.matching import merged
from gradjax.training.adoption.parts import Leaf, Part
from gradjax.training.adoption.plan import Plan, are_equal, misfit
from gradjax.training.adoption.weights import change_of_loss_scale
from gradjax.training.fp8_state import PENDING_FP8
from gradjax.transforms.noise.estimate import NoiseScaleState

_COUNTS_CALLS = {AdaptiveBatchState: "accepted_calls", GuardState: "attempted_steps"}
_COUNTS_UPDATES = {
    BatchCounts: "batch_updates",
    optax.MultiStepsState: "gradient_step",
    StochasticRoundingState: "rounding_steps",
}
# Where the fields of `optax.MultiSteps` lie in the two parts of `accumulate`.
_AS_BATCH = {"acc_grads": "batch_mean", "mini_step": "batch_calls"}
_AS_BATCH_COUNTS = {"gradient_step": "batch_updates"}


def work_out_count(plan: Plan, part: Part, source: Part | None) -> None:
    """Sets the counter of a fresh part, if it cannot simply be taken from its source."""
    saved = [other for other in plan.saved if other.is_near(part)]
    field = "step" if part.is_train_state else (_COUNTS_CALLS | _COUNTS_UPDATES).get(part.kind.cls)
    if part.is_schedule and _changes_unit(plan, part, source, saved):
        field = "count"
    elif field is None or part.get(field) is None or (source and source.get(field) is not None):
        return
    leaf = part.leaves[field,]
    name = name_of(leaf.path)
    is_scheduled = part.is_schedule or part.kind.cls is AdaptiveBatchState
    count, unit = _updates(saved), "updates"
    if count is None:
        if is_scheduled:
            note = f"{name} starts at 0, because the saved state has no 'step' or count."
            plan.notes.append(note)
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
        return any(part.kind.cls is AdaptiveBatchState for part in saved)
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
    counts = _values(saved, *_COUNTS_UPDATES.values())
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


def _values(parts: list[Part], *fields: str) -> list[np.ndarray]:
    """The values of these fields, in those of the parts that have them."""
    found = [part.get(field) for part in parts for field in fields]
    return [on_host(value) for value in found if value is not None]


def with_fresh_accumulators(plan: Plan) -> list[Part]:
    """The saved parts, with their batches in the form that a fresh accumulator has.

    There is no way back to `MultiSteps`. It loses a batch that has more calls than it waits for,
    and its state does not tell how many those are.
    """
    parts = [part for part in plan.saved if not _has_its_stage_inside(part)]
    for labels in {part.labels for part in plan.fresh if part.kind is BATCH}:
        kept = {part.labels for part in plan.fresh if part.kind is MULTI_STEPS}
        for part in [own for own in parts if own.kind is MULTI_STEPS and own.labels not in kept]:
            has_batch = any(own.kind is BATCH and own.labels == part.labels for own in parts)
            if part.labels[: len(labels)] == labels and not has_batch:
                parts.remove(part)
                parts.append(_renamed(part, BATCH, _AS_BATCH))
                parts.append(_renamed(part, BATCH_COUNTS, _AS_BATCH_COUNTS))
        # The groups of a partition, each with its own accumulator, may now share one.
        for kind, count in [(BATCH, "batch_calls"), (BATCH_COUNTS, "batch_updates")]:
            groups = [p for p in parts if p.kind is kind and p.labels[: len(labels)] == labels]
            agree = all(are_equal(part.get(count), groups[0].get(count)) for part in groups)
            if groups and agree and all(part.labels != labels for part in groups):
                parts = [part for part in parts if part not in groups]
                parts.append(dataclasses.replace(merged(groups), labels=labels))
    return parts


def _has_its_stage_inside(part: Part) -> bool:
    """Whether the part belongs to the outer of two like stages, of which the inner one goes on."""
    node = part.node
    if node.outer and part.path[-1] in node.outer[-1].kind.parts:
        node = node.outer[-1]
    stage = node.kind.stage
    return stage not in (None, "guard") and any(x.kind.stage == stage for x in walk(node.inside))


def carry_open_batches(plan: Plan, sources: dict[Part, Part]) -> None:
    """Takes the open batches of one run if every one of them can go on, or else refuses them."""
    holders = [part for part in plan.fresh if part.open_batch]
    batches = {part: _offered(plan, part, sources.get(part)) for part in holders}
    has_pending_fp8 = any(part.kind is PENDING_FP8 for part in holders)
    if all(batches.values()) and not (has_pending_fp8 and _has_other_fp8_state(plan)):
        for part, batch in batches.items():
            for path, leaf in batch.items():
                plan.take(part.leaves[path], leaf)
    for part in plan.saved:
        if part.kind in (BATCH, MULTI_STEPS) and part.accumulators:
            _note_outcome(plan, part)


def _offered(plan: Plan, fresh: Part, saved: Part | None) -> dict[Path, Leaf]:
    """The saved batch if all of it fits the fresh part, and else nothing."""
    if saved is None or saved.parameters != fresh.parameters:
        return {}
    batch = saved.open_batch | _new_spread(plan, fresh, saved)
    fields = {path[0] for path in batch}
    if batch.keys() != {path for path in fresh.leaves if path[0] in fields}:
        return {}
    return {} if any(misfit(x.value, fresh.get(*path)) for path, x in batch.items()) else batch


def _new_spread(plan: Plan, fresh: Part, saved: Part) -> dict[Path, Leaf]:
    """Lets the mean of the calls so far stand as one sample, if their spread is not known."""
    samples = saved.leaves.get(("batch_samples",))
    shape = np.shape(fresh.get("batch_samples"))
    # Without a tracker, a batch counts its samples but does not follow their spread.
    is_followed = _has_tracker(saved) or not _has_tracker(fresh)
    if samples is None or (is_followed and plan.keeps_leaves and np.shape(samples.value) == shape):
        return {}
    counts = np.minimum(on_host(samples.value).max(-1, keepdims=True), 1).repeat(shape[-1], -1)
    deviation = saved.leaves["batch_deviation",]
    return {
        ("batch_samples",): samples._replace(value=counts),
        ("batch_deviation",): deviation._replace(value=np.zeros_like(counts)),
    }


def _has_other_fp8_state(plan: Plan) -> bool:
    """Whether the fp8 state has changed, to which pending values belong by their places."""
    weights = plan.fresh_weights().keys()
    started = weights - plan.sources.keys()
    has_new_layers = started != weights and any(FP8_COLLECTION in path for path in started)
    return has_new_layers or change_of_loss_scale(plan) is not None


def _note_outcome(plan: Plan, saved: Part) -> None:
    """Refuses to drop an open batch unasked, and says what that of `MultiSteps` relies on."""
    calls = np.max(on_host(saved.get("batch_calls" if saved.kind is BATCH else "mini_step")))
    where = name_of(saved.accumulators[-1].path)
    batch = f"The open batch of {calls} {'calls' if calls > 1 else 'call'} at {where}"
    if calls and plan.used().isdisjoint(leaf.path for leaf in saved.open_batch.values()):
        plan.tolerate(
            f"{batch} was dropped, so its gradients are not applied.",
            "It can go on only under accumulate or adaptive_batch, with the same parameters.",
            [saved.path],
        )
    elif calls and saved.kind is MULTI_STEPS:
        plan.notes.append(
            f"{batch} goes on. That is right if both runs keep the mean (use_grad_mean) or both "
            f"the sum, and if a fresh optax.MultiSteps waits for more than {calls}."
        )


def _has_tracker(part: Part) -> bool:
    return any(node.is_a(NoiseScaleState) for node in walk(part.accumulators[-1:]))


def _renamed(part: Part, kind: Kind, names: dict[str, str]) -> Part:
    leaves = {(names[p[0]], *p[1:]): leaf for p, leaf in part.leaves.items() if p[0] in names}
    return dataclasses.replace(part, kind=kind, leaves=leaves)
