"""Which of a saved part's arrays a fresh part takes, and what the report says of its moments."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from gradjax.core.registry import is_from_optax
from gradjax.core.sharding.types import is_readable, on_host
from gradjax.core.trees import Path, name_of, some_of
from gradjax.training.adoption.arrays import are_equal, loses_squares
from gradjax.training.adoption.parts import Leaf, Part, shown_parameters
from gradjax.training.adoption.plan import Plan
from gradjax.transforms.rounding.master_weights import MASTER_WEIGHTS
from gradjax.transforms.window import Window


def carry(plan: Plan, fresh: Part, saved: Part) -> None:
    """Takes all that keeps its meaning in the fresh part, except for an open batch."""
    _check_binding_settings(fresh, saved)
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
    is_new = fresh.kind.age and fresh.parameters and leaves.keys() <= fresh.shared
    if is_new or not leaves:
        return
    for path, leaf in leaves.items():
        plan.take(fresh.leaves[path], leaf)
    if not fresh.weights:
        _warn_of_changed_moments(plan, fresh, saved, leaves)
        _warn_of_new_moments(plan, fresh, leaves)
    if fresh.kind.remembers_norms:
        _note_other_norms(plan, fresh, saved)


def _check_binding_settings(fresh: Part, saved: Part) -> None:
    for field, advice in fresh.kind.binding:
        if not is_readable(fresh.get(field)):
            continue
        ours, theirs = on_host(fresh.get(field)), on_host(saved.get(field))
        # The two may be one number in two precisions.
        dtypes = (ours.dtype, theirs.dtype)
        if not any(are_equal(ours.astype(dtype), theirs.astype(dtype)) for dtype in dtypes):
            raise ValueError(
                f"'{name_of(saved.leaves[field,].path)}' was saved as {theirs!s}, but the fresh "
                f"state has {ours!s}. {advice}"
            )


def _resized_window(place: Path, leaves: dict[Path, Leaf], size: int) -> dict[Path, Leaf]:
    """The leaves of a window of `size` that holds the latest of the saved values."""
    paths = [(*place, field) for field in Window._fields]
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
    """The paths of the saved arrays that are about other leaves or groups than the fresh ones."""
    kind = fresh.kind
    if kind.subject is None:
        return set()
    ours, theirs = (
        {path: np.shape(x.value) for path, x in part.leaves.items() if path[0] == kind.subject}
        for part in (fresh, saved)
    )
    is_same = ours == theirs
    subject = fresh.get(kind.subject)
    if subject is not None and subject.dtype == np.uint8:
        # This is a text with names. Of an abstract state, only its length is known.
        is_same &= not is_readable(subject) or are_equal(subject, saved.get(kind.subject))
        is_same &= plan.keeps_leaves
    elif fresh.has_figures_by_leaf:
        # Figures whose leaves `convert` moves have been refused already.
        new, old = shown_parameters(plan.fresh, plan.saved)
        is_same &= (plan.converts or new == old) and fresh.scope == saved.scope
    return set() if is_same else set(kind.about_subject or saved.leaves)


def _note_other_norms(plan: Plan, fresh: Part, saved: Part) -> None:
    """Says so if a history of norms goes on, although the new norms are of something else."""
    new, old = shown_parameters(plan.fresh, plan.saved)
    # After `convert`, a new path may be an old parameter under another name.
    has_new_paths = not plan.converts and (new - old or fresh.scope != saved.scope)
    if saved.is_gathered and not fresh.is_gathered:
        judged = "single calls by the norms of whole batches"
    elif plan.grown or has_new_paths:
        judged = "the gradients of other parameters than those whose norms it remembers"
    else:
        return
    plan.notes.append(
        f"The transform at {name_of(fresh.place)} now judges {judged}. If the new norms are "
        "larger, it takes healthy gradients for too large until its history has caught up."
    )


def _warn_of_changed_moments(plan: Plan, fresh: Part, saved: Part, taken: dict[Path, Leaf]) -> None:
    flushed = [
        name_of(leaf.path)
        for path, leaf in taken.items()
        if fresh.is_essential(path) and path[0] not in fresh.kind.copies
        if loses_squares(leaf.value, fresh.get(*path))
    ]
    if flushed:
        plan.warn(
            f"Small values of {some_of(flushed)} become 0 in float16, and an optimizer that "
            "divides by them takes huge steps. Under gradjax.master_weights, 16-bit parameters "
            "have float32 moments."
        )
    ours, theirs = type(fresh.node.source), type(saved.node.source)
    if ours is not theirs and is_from_optax(ours) and is_from_optax(theirs) and fresh.parameters:
        plan.warn(
            f"The {ours.__name__} at {name_of(fresh.place)} goes on from a {theirs.__name__}, "
            "which has the same fields but is another optimizer's. To start it afresh, adopt only "
            "the parameters: adopt(fresh, {'params': params})."
        )


def _warn_of_new_moments(plan: Plan, fresh: Part, taken: dict[Path, Leaf]) -> None:
    age = taken.get((fresh.kind.age,)) if fresh.kind.age else None
    if age is None or not (count := on_host(age.value).max()):
        return
    # A moment is whole if it has a source for each saved parameter that went into its own.
    new = {
        path
        for name, tree in fresh.trees.items()
        for path, leaf in tree.items()
        if name[0] not in fresh.kind.copies
        if len(plan.sources.get(leaf.path, ())) < max(len(plan.origins_of(path)), 1)
    }
    if new:
        plan.warn(
            f"The moments of {some_of(map(name_of, sorted(new)))} start afresh in an optimizer "
            f"that has counted {count} steps, so it does not correct them as it would in a new "
            "run. With b2=0.999, Adam's first steps then reach six times the rate. Give these "
            "parameters an optimizer of their own, under a new label of optax.partition."
        )
    if grown := sorted(fresh.parameters & plan.grown - new):
        plan.notes.append(
            f"The new elements of {some_of(map(name_of, grown))} have fresh moments under a count "
            f"of {count}, so their first steps are larger than in a new run."
        )
