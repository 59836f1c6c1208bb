"""The batch that was open at the checkpoint, which goes on whole or not at all."""

import dataclasses

import numpy as np

from gradjax.core.optax_states import MULTI_STEPS
from gradjax.core.prefix import UNGROUPED
from gradjax.core.registry import Kind
from gradjax.core.sharding.types import on_host
from gradjax.core.states import walk
from gradjax.core.trees import FP8_COLLECTION, Path, name_of
from gradjax.training.adoption.arrays import misfit
from gradjax.training.adoption.parts import Leaf, Part
from gradjax.training.adoption.plan import Plan
from gradjax.training.adoption.weights import change_of_loss_scale
from gradjax.training.fp8_state import PENDING_FP8
from gradjax.transforms.batching.batch import BATCH, BATCH_COUNTS
from gradjax.transforms.noise.estimate import NoiseScaleState

# Where the fields of `optax.MultiSteps` lie in the two parts of `accumulate`.
_AS_BATCH = {"acc_grads": "batch_mean", "mini_step": "batch_calls"}
_AS_BATCH_COUNTS = {"gradient_step": "batch_updates"}


def translated(plan: Plan) -> list[Part]:
    """The saved parts, with those of `MultiSteps` in the form of `accumulate` if that takes over.

    There is no way back: `MultiSteps` loses a batch that has more calls than it waits for, and its
    state does not tell how many those are.
    """
    wanted = {(part.kind, part.labels) for part in plan.fresh}
    parts = []
    for part in plan.saved:
        is_replaced = (BATCH, part.labels) in wanted and (MULTI_STEPS, part.labels) not in wanted
        if part.kind is MULTI_STEPS and is_replaced:
            parts.append(_renamed(part, BATCH, _AS_BATCH))
            parts.append(_renamed(part, BATCH_COUNTS, _AS_BATCH_COUNTS))
        else:
            parts.append(part)
    return parts


def carry(plan: Plan, sources: dict[Part, Part]) -> None:
    """Takes the open batches of one run if every one of them can go on, and notes the outcome."""
    holders = [part for part in plan.fresh if part.open_batch]
    batches = {part: _offered(plan, part, sources.get(part)) for part in holders}
    has_pending_fp8 = any(part.kind is PENDING_FP8 for part in holders)
    if all(batches.values()) and not (has_pending_fp8 and _has_other_fp8_state(plan)):
        for part, batch in batches.items():
            for path, leaf in batch.items():
                plan.take(part.leaves[path], leaf)
    for part in plan.saved:
        if part.kind in (BATCH, MULTI_STEPS) and part.gatherers:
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
    """A spread of the samples in place of the saved one, if that would spoil the noise scale."""
    samples = saved.leaves.get(("batch_samples",))
    trackers = _trackers(fresh)
    # Without a tracker, a batch counts its samples but does not follow their spread.
    is_followed = bool(_trackers(saved)) or not trackers
    if samples is None or (is_followed and plan.keeps_leaves):
        return {}
    deviation = saved.leaves["batch_deviation",]
    leaves = np.shape(fresh.get("batch_samples"))[-1]
    counts = on_host(samples.value)
    has_groups = any(list(tracker.noise_variance) != [UNGROUPED] for tracker in trackers)
    is_alike = not has_groups and (counts == counts[..., :1]).all()
    if is_followed and plan.keeps_elements and is_alike:
        # Only the sum over the leaves counts then, so each new leaf can take an equal share.
        counts = counts[..., :1]
        shares = on_host(deviation.value).sum(-1, keepdims=True) / leaves
    else:
        # The mean of the calls so far stands as one sample.
        counts = np.minimum(counts.max(-1, keepdims=True), 1)
        shares = np.zeros_like(counts)
    return {
        ("batch_samples",): samples._replace(value=np.repeat(counts, leaves, -1)),
        ("batch_deviation",): deviation._replace(value=np.repeat(shares, leaves, -1)),
    }


def _has_other_fp8_state(plan: Plan) -> bool:
    """Whether the fp8 state has changed, to which pending values belong by their places."""
    weights = plan.fresh_weights().keys()
    started = weights - plan.sources.keys()
    has_new_layers = started != weights and any(FP8_COLLECTION in path for path in started)
    return has_new_layers or change_of_loss_scale(plan) is not None


def _note_outcome(plan: Plan, saved: Part) -> None:
    """Says that an open batch was dropped, or what that of `MultiSteps` relies on."""
    place = name_of(saved.gatherers[-1].place)
    calls = np.max(on_host(saved.get("batch_calls" if saved.kind is BATCH else "mini_step")))
    batch = f"The open batch of {calls} call{'s' * int(calls > 1)} at {place}"
    if calls and plan.used().isdisjoint(leaf.path for leaf in saved.open_batch.values()):
        plan.notes.append(f"{batch} was dropped, so its gradients are not applied.")
    elif calls and saved.kind is MULTI_STEPS:
        plan.notes.append(
            f"{batch} goes on. That is right if both runs keep the mean (use_grad_mean) or both "
            f"the sum, and if a fresh optax.MultiSteps waits for more than {calls}."
        )


def _trackers(part: Part) -> list[NoiseScaleState]:
    return [node.state for node in walk(part.gatherers[-1:]) if node.is_a(NoiseScaleState)]


def _renamed(part: Part, kind: Kind, names: dict[str, str]) -> Part:
    leaves = {(names[p[0]], *p[1:]): leaf for p, leaf in part.leaves.items() if p[0] in names}
    return dataclasses.replace(part, kind=kind, leaves=leaves)
