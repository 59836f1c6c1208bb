"""Which of a saved part's arrays a fresh part takes, and which would harm the run."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from gradjax.core.registry import is_from_optax
from gradjax.core.sharding.types import is_readable, on_host
from gradjax.core.trees import Path, name_of, some_of
from gradjax.pipeline.guard import GuardState
from gradjax.pipeline.layer_norms import LayerNorms
from gradjax.pipeline.master_weights import MASTER_WEIGHTS
from gradjax.training.adoption.parts import Leaf, Part, shown_parameters
from gradjax.training.adoption.plan import Plan, are_equal, loses_squares
from gradjax.training.adoption.weights import COPIES
from gradjax.transforms.ema_norm import EmaNormState
from gradjax.transforms.leaf_history import LeafHistoryState
from gradjax.transforms.noise.estimate import NoiseScaleState
from gradjax.transforms.spike_clips import SpikeClipState
from gradjax.transforms.window import Window

GUARDS_RECORD_OF_LEAVES = (("leaf_names",), ("last_overflow", "overflow_leaves"))
# The field that tells which leaves or groups a state is about.
_SUBJECTS = {
    GuardState: "leaf_names",
    LayerNorms: "layer_names",
    LeafHistoryState: "history_names",
    EmaNormState: "square_avg",
    NoiseScaleState: "noise_variance",
}
# Like `skip_spikes`, these judge gradients by the norms of earlier ones.
_REMEMBER_NORMS = (LeafHistoryState, EmaNormState, SpikeClipState)


def carry(plan: Plan, fresh: Part, saved: Part) -> None:
    """Takes all that keeps its meaning in the fresh part, except for an open batch."""
    if fresh.node.is_a(optax.contrib.ScheduleFreeState):
        _check_same_b1(fresh, saved)
    ours, theirs = type(fresh.node.source), type(saved.node.source)
    if ours is not theirs and is_from_optax(ours) and is_from_optax(theirs) and fresh.parameters:
        # It is another optimizer with the same fields. Only a live state shows that.
        old, new = theirs.__name__, ours.__name__
        reason = f"They are those of a {old}, and mean something else to a {new}."
        plan.refuse([x for path, x in saved.leaves.items() if saved.is_essential(path)], reason)
        return
    leaves = {path: leaf for path, leaf in saved.leaves.items() if path in fresh.leaves}
    for path in [path for path in leaves if path[-1:] == ("window_values",)]:
        leaves |= _resized_window(path[:-1], leaves, np.shape(fresh.get(*path))[-1])
    left_out = {*fresh.open_batch, *_about_other_subject(plan, fresh, saved)}
    if fresh.kind is MASTER_WEIGHTS:
        # The remainders of one 16-bit type mean nothing to the other.
        left_out |= {path for path, x in leaves.items() if x.value.dtype != fresh.get(*path).dtype}
    leaves = {
        path: leaf
        for path, leaf in leaves.items()
        if path not in left_out
        if path not in fresh.settings or _is_same_setting(path, fresh.get(*path), leaf.value)
        if plan.fits(fresh.leaves[path], leaf)
    }
    # An optimizer that gets none of its moments is a new one, so its count starts too.
    is_new = fresh.age and fresh.parameters and leaves.keys() <= fresh.shared
    if is_new or not leaves:
        return
    for path, leaf in leaves.items():
        plan.take(fresh.leaves[path], leaf)
    if not fresh.weights:
        _check_small_moments(plan, fresh, leaves)
        _check_new_moments(plan, fresh, leaves)
    if fresh.kind.stage == "spikes" or fresh.node.is_a(_REMEMBER_NORMS):
        _note_other_norms(plan, fresh, saved)


def _check_same_b1(fresh: Part, saved: Part) -> None:
    if not is_readable(fresh.get("b1")):
        return
    ours, theirs = on_host(fresh.get("b1")), on_host(saved.get("b1"))
    # The two may be one number in two precisions.
    if not any(are_equal(ours.astype(x.dtype), theirs.astype(x.dtype)) for x in (ours, theirs)):
        raise ValueError(
            f"'{name_of(saved.leaves['b1',].path)}' was saved as {theirs!s}, but the fresh state "
            f"has {ours!s}. The parameters of a schedule-free optimizer are a mix of its iterates "
            "by b1, so another b1 would change the weights that it evaluates. Keep b1, or start a "
            "new optimizer on optax.contrib.schedule_free_eval_params of the saved state."
        )


def _resized_window(start: Path, leaves: dict[Path, Leaf], size: int) -> dict[Path, Leaf]:
    """The leaves of a window of `size` that holds the latest of the saved values."""
    paths = [(*start, field) for field in Window._fields]
    saved = Window(*(leaves[path].value for path in paths))
    if saved.size == size:
        return {}
    resized = Window(*(jnp.asarray(on_host(array)) for array in saved)).resized(size)
    return {path: leaves[path]._replace(value=x) for path, x in zip(paths, resized, strict=True)}


def _is_same_setting(path: Path, fresh: Any, saved: Any) -> bool:
    if path == ("noise_min_variance",) and is_readable(fresh):
        # In a long run, its last bits carry the remainder of the tracker's progress.
        return np.allclose(on_host(saved), on_host(fresh), rtol=2.0**-13, atol=0)
    return are_equal(fresh, saved)


def _about_other_subject(plan: Plan, fresh: Part, saved: Part) -> set[Path]:
    """The paths of the saved arrays that may be about other leaves or groups."""
    field = _SUBJECTS.get(fresh.kind.cls)
    if field is None:
        return set()
    ours, theirs = (
        {path: np.shape(x.value) for path, x in part.leaves.items() if path[0] == field}
        for part in (fresh, saved)
    )
    is_same = ours == theirs
    subject = fresh.get(field)
    if subject is not None and subject.dtype == np.uint8:
        # This is a text with names. Of an abstract state, only its length is known.
        is_same &= not is_readable(subject) or are_equal(subject, saved.get(field))
        is_same &= plan.keeps_leaves
    elif fresh.has_values_by_leaf:
        # Nothing names the leaves here, so the two states must show the same parameters.
        new, old = shown_parameters(plan.fresh, plan.saved)
        is_same &= (plan.converts or (bool(new) and new == old)) and fresh.scope == saved.scope
    if is_same:
        return set()
    return set(GUARDS_RECORD_OF_LEAVES if fresh.node.is_a(GuardState) else saved.leaves)


def _note_other_norms(plan: Plan, fresh: Part, saved: Part) -> None:
    """Says so if a history of norms goes on, although the new norms are of something else."""
    new, old = shown_parameters(plan.fresh, plan.saved)
    # After `convert`, a new path may be an old parameter under another name.
    has_new_paths = not plan.converts and (new - old or fresh.scope != saved.scope)
    if saved.runs_once_a_batch and not fresh.runs_once_a_batch:
        judged = "single calls by the norms of whole batches"
    elif plan.grown or has_new_paths:
        judged = "the gradients of other parameters than those whose norms it remembers"
    else:
        return
    plan.notes.append(
        f"The transform at {name_of(fresh.path)} now judges {judged}. If the new norms are "
        "larger, it takes healthy gradients for too large until its history has caught up."
    )


def _check_small_moments(plan: Plan, fresh: Part, taken: dict[Path, Leaf]) -> None:
    flushed = [
        leaf.path
        for path, leaf in taken.items()
        if fresh.is_essential(path) and COPIES.isdisjoint(path[:1])
        if loses_squares(leaf.value, fresh.get(*path))
    ]
    if flushed:
        plan.tolerate(
            f"Small values of {some_of(map(name_of, flushed))} become 0 in float16, and an "
            "optimizer that divides by them takes huge steps.",
            "Under gradjax.stochastic_rounding, 16-bit parameters have float32 moments.",
            flushed,
        )


def _check_new_moments(plan: Plan, fresh: Part, taken: dict[Path, Leaf]) -> None:
    age = fresh.age and taken.get(fresh.age.path[-1:])
    if age is None or not (count := on_host(age.value).max()):
        return
    # A moment is whole if it has a source for each saved parameter that went into its own.
    new = {
        path
        for name, tree in fresh.trees.items()
        for path, leaf in tree.items()
        if name[0] not in COPIES
        if len(plan.sources.get(leaf.path, ())) < max(len(plan.origins_of(path)), 1)
    }
    # Giving up the saved moments of a parameter is asking for new ones.
    given_up = {
        path
        for part in plan.saved
        for tree in part.trees.values()
        for path, leaf in tree.items()
        if leaf.path in plan.given_up
    }
    if new:
        plan.tolerate(
            f"The moments of {some_of(map(name_of, sorted(new)))} start afresh in an optimizer "
            f"that has counted {count} steps, so it does not correct them as it would in a new "
            "run. With b2=0.999, Adam's first steps then reach six times the rate.",
            "Give these parameters their own optimizer, under a new label of optax.partition.",
            [("params", *path) for path in sorted(new - given_up)],
        )
    if grown := sorted(fresh.parameters & plan.grown - new):
        plan.notes.append(
            f"The new elements of {some_of(map(name_of, grown))} have fresh moments under a count "
            f"of {count}, so their first steps are larger than in a new run."
        )
