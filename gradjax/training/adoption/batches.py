"""The batch that was open at the checkpoint, which goes on whole or not at all."""

import dataclasses

import numpy as np

from gradjax.core.optax_states import MULTI_STEPS
from gradjax.core.registry import Kind
from gradjax.core.sharding.types import on_host
from gradjax.core.states import walk
from gradjax.core.trees import FP8_COLLECTION, Path, name_of
from gradjax.pipeline.accumulate import BATCH_COUNTS
from gradjax.pipeline.batch import BATCH
from gradjax.training.adoption.arrays import are_equal, misfit
from gradjax.training.adoption.matching import merged
from gradjax.training.adoption.parts import Leaf, Part
from gradjax.training.adoption.plan import Plan
from gradjax.training.adoption.weights import change_of_loss_scale
from gradjax.training.fp8_state import PENDING_FP8
from gradjax.transforms.noise.estimate import NoiseScaleState

# Where the fields of `optax.MultiSteps` lie in the two parts of `accumulate`.
_AS_BATCH = {"acc_grads": "batch_mean", "mini_step": "batch_calls"}
_AS_BATCH_COUNTS = {"gradient_step": "batch_updates"}


def translated(plan: Plan) -> list[Part]:
    """The saved parts, with their batches in the form that a fresh accumulator has.

    There is no way back to `MultiSteps`. It loses a batch that has more calls than it waits for,
    and its state does not tell how many those are.
    """
    parts = [part for part in plan.saved if not _has_its_stage_inside(part)]
    for labels in {part.labels for part in plan.fresh if part.kind is BATCH}:
        kept = {part.labels for part in plan.fresh if part.kind is MULTI_STEPS}
        for part in [own for own in parts if own.kind is MULTI_STEPS and own.labels not in kept]:
            if part.labels[: len(labels)] == labels and not _has_accumulator(parts, part.labels):
                parts.remove(part)
                parts.append(_renamed(part, BATCH, _AS_BATCH))
                parts.append(_renamed(part, BATCH_COUNTS, _AS_BATCH_COUNTS))
        # The groups of a partition, each with its own accumulator, may now share one.
        for kind, count in [(BATCH, "batch_calls"), (BATCH_COUNTS, "batch_updates")]:
            groups = [p for p in parts if p.kind is kind and p.labels[: len(labels)] == labels]
            agree = all(are_equal(part.get(count), groups[0].get(count)) for part in groups)
            if groups and agree and not _has_accumulator(groups, labels, kind):
                parts = [part for part in parts if part not in groups]
                parts.append(dataclasses.replace(merged(groups), labels=labels))
    return parts


def _has_accumulator(parts: list[Part], labels: Path, kind: Kind = BATCH) -> bool:
    return any(part.kind is kind and part.labels == labels for part in parts)


def _has_its_stage_inside(part: Part) -> bool:
    """Whether the part belongs to the outer of two like stages, of which the inner one goes on."""
    node = part.node
    if node.outer and part.path[-1] in node.outer[-1].kind.parts:
        node = node.outer[-1]
    stage = node.kind.stage
    return stage not in (None, "guard") and any(x.kind.stage == stage for x in walk(node.inside))


def carry(plan: Plan, sources: dict[Part, Part]) -> None:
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
    batch = f"The open batch of {calls} call{'s' * int(calls > 1)} at {where}"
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
