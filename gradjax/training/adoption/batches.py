"""The batch that was open at the checkpoint, which goes on whole or not at all."""

import dataclasses
from collections.abc import Collection

import numpy as np
import optax

from gradjax.core.optax_states import MULTI_STEPS
from gradjax.core.prefix import UNGROUPED
from gradjax.core.registry import Kind
from gradjax.core.sharding.types import on_host
from gradjax.core.states import Node, walk
from gradjax.core.trees import FP8_COLLECTION, Path, name_of
from gradjax.training.adoption.conversion import Unconverted
from gradjax.training.adoption.parts import Leaf, Part
from gradjax.training.adoption.report import Notes
from gradjax.training.fp8_state import PENDING_FP8
from gradjax.transforms.batching.batch import BATCH, BATCH_COUNTS
from gradjax.transforms.noise.estimate import NoiseScaleState

# Where the fields of `optax.MultiSteps` lie in the two parts of `accumulate`.
_AS_BATCH = {"acc_grads": "batch_mean", "mini_step": "batch_calls"}
_AS_BATCH_COUNTS = {"gradient_step": "batch_updates"}


def translated(saved: list[Part], fresh: list[Part]) -> list[Part]:
    """The saved parts, with those of `MultiSteps` in the form of `accumulate` if that takes over.

    There is no way back: `MultiSteps` loses a batch that has more calls than it waits for, and its
    state does not tell how many those are.
    """
    wanted = {(part.kind, part.labels) for part in fresh}
    parts = []
    for part in saved:
        is_replaced = (BATCH, part.labels) in wanted and (MULTI_STEPS, part.labels) not in wanted
        if part.kind is MULTI_STEPS and is_replaced:
            parts.append(_renamed(part, BATCH, _AS_BATCH))
            parts.append(_renamed(part, BATCH_COUNTS, _AS_BATCH_COUNTS))
        else:
            parts.append(part)
    return parts


def with_spread(fresh: Part, saved: Part, conversion: Unconverted) -> Part:
    """The saved part, with a spread of the samples from which the noise scale comes out right."""
    samples = saved.leaves.get(("batch_samples",))
    deviation = saved.leaves.get(("batch_deviation",))
    if fresh.kind is not BATCH or samples is None or deviation is None:
        return saved
    trackers = _trackers(fresh)
    # Without a tracker, a batch counts its samples but does not follow their spread.
    is_followed = bool(_trackers(saved)) or not trackers
    if is_followed and conversion.has_same_leaves:
        return saved
    shape = np.shape(fresh.get("batch_samples"))
    counts = on_host(samples.value)
    has_groups = any(list(tracker.noise_variance) != [UNGROUPED] for tracker in trackers)
    is_alike = not has_groups and (counts == counts[..., :1]).all()
    if is_followed and conversion.has_same_elements and is_alike:
        # Only the sum over the leaves counts then, so each new leaf can take an equal share.
        counts = counts[..., :1]
        shares = on_host(deviation.value).sum(-1, keepdims=True) / shape[-1]
    else:
        # The mean of the calls so far stands as one sample.
        counts = np.minimum(counts.max(-1, keepdims=True), 1)
        shares = np.zeros_like(counts)
    spread = {
        ("batch_samples",): samples._replace(value=np.repeat(counts, shape[-1], -1)),
        ("batch_deviation",): deviation._replace(value=np.repeat(shares, shape[-1], -1)),
    }
    return saved.with_leaves(saved.leaves | spread)


def broken(
    fresh: list[Part], saved: list[Part], sources: dict[Path, Leaf], rescaled: Collection[Path]
) -> set[Path]:
    """The paths of the open batches in the fresh state, for each run that cannot continue all.

    `rescaled` has the paths of the fp8 state that has moved into another loss scale.
    """

    def is_whole(part: Part) -> bool:
        if part.kind is PENDING_FP8:
            # Its values go by their place among the fp8 state.
            ours, theirs = _fp8_paths(part, fresh), _fp8_paths(part, saved)
            is_same = len(ours) == len(theirs) and all(path in sources for path in ours)
            if rescaled or (theirs and not is_same):
                return False
        return any(path in sources for path in _open_batch(part))

    holders = [part for part in fresh if part.kind.open_batch]
    runs = {part.run for part in holders if not is_whole(part)}
    return {path for part in holders if part.run in runs for path in _open_batch(part)}


def add_notes(saved: list[Part], used: Collection[Path], notes: Notes) -> None:
    """Says which open batches were dropped, and what those of `MultiSteps` rely on."""
    for part in saved:
        holder = _gatherer(part) if part.kind in (BATCH, MULTI_STEPS) else None
        if holder is None or holder.kind.gathered is None:
            continue
        calls = np.max(on_host(holder.kind.gathered(holder.state)[0]))
        batch = f"The open batch of {calls} call{'s' * int(calls > 1)} at {name_of(holder.place)}"
        if calls and not any(path in used for path in _open_batch(part)):
            notes.add(f"{batch} was dropped, so its gradients are not applied.")
        elif calls and holder.is_a(optax.MultiStepsState):
            notes.add(
                f"{batch} goes on. That is right if both runs keep the mean (use_grad_mean) or "
                f"both the sum, and if a fresh optax.MultiSteps waits for more than {calls}."
            )


def _open_batch(part: Part) -> list[Path]:
    return [leaf.path for path, leaf in part.leaves.items() if path[0] in part.kind.open_batch]


def _gatherer(part: Part) -> Node:
    """The wrapper whose batch the part holds."""
    return part.node if part.node.kind.gathered or not part.node.outer else part.node.outer[-1]


def _trackers(part: Part) -> list[NoiseScaleState]:
    return [node.state for node in walk([_gatherer(part)]) if node.is_a(NoiseScaleState)]


def _fp8_paths(near: Part, parts: list[Part]) -> list[Path]:
    weights = [leaf for part in parts if part.is_near(near) for leaf in part.weights]
    return [leaf.path for leaf in weights if FP8_COLLECTION in leaf.path]


def _renamed(part: Part, kind: Kind, names: dict[str, str]) -> Part:
    leaves = {(names[p[0]], *p[1:]): leaf for p, leaf in part.leaves.items() if p[0] in names}
    return dataclasses.replace(part, kind=kind, leaves=leaves)
