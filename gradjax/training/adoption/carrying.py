"""Which of a saved part's arrays a fresh part takes, where their settings or subjects differ."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from gradjax.core.sharding.types import is_readable, on_host
from gradjax.core.trees import Path, name_of
from gradjax.training.adoption.arrays import are_equal, misfit
from gradjax.training.adoption.losses import Losses
from gradjax.training.adoption.parts import Leaf, Part
from gradjax.transforms.window import Window


def carried(fresh: Part, saved: Part, has_same_leaves: bool, losses: Losses) -> dict[Path, Leaf]:
    """The saved leaves that go into the fresh part, by their paths within it.

    `has_same_leaves` says whether each parameter of the model has kept its path.
    """
    if not _keeps_binding_settings(fresh, saved, losses):
        return {}
    leaves = {path: leaf for path, leaf in saved.leaves.items() if path in fresh.leaves}
    for path in [path for path in leaves if path[-1:] == ("window_values",)]:
        leaves |= _resized_window(path[:-1], leaves, np.shape(fresh.get(*path))[-1])
    stale = _stale(fresh, saved, has_same_leaves)
    leaves = {
        path: leaf
        for path, leaf in leaves.items()
        if path not in stale
        if path not in fresh.settings or _is_same_setting(path, fresh.get(*path), leaf.value)
        if fits(leaf, fresh.get(*path), losses)
    }
    # An optimizer that gets none of its moments is a new one, so its count starts too.
    is_new = fresh.kind.age and fresh.held and leaves.keys() <= fresh.shared.keys()
    return {} if is_new else leaves


def _keeps_binding_settings(fresh: Part, saved: Part, losses: Losses) -> bool:
    """Whether they are unchanged. If not, the user must have given the saved part up."""
    for field, advice in fresh.kind.binding:
        if not is_readable(fresh.get(field)):
            continue
        ours, theirs = on_host(fresh.get(field)), on_host(saved.get(field))
        # The two may be one number in two precisions.
        if are_equal(ours, theirs.astype(ours.dtype)) or are_equal(
            ours.astype(theirs.dtype), theirs
        ):
            continue
        if all(
            leaf.path in losses.listed for tree in saved.trees.values() for leaf in tree.values()
        ):
            return False
        raise ValueError(
            f"'{name_of(saved.leaves[field,].path)}' was saved as {theirs!s}, but the fresh state "
            f"has {ours!s}. {advice}"
        )
    return True


def _stale(fresh: Part, saved: Part, has_same_leaves: bool) -> set[Path]:
    """The paths of the saved arrays that are about other leaves or groups than the fresh ones."""
    kind = fresh.kind
    if kind.open_batch:
        fields = {path[0] for path in saved.leaves if path[0] in kind.open_batch}
        ours, theirs = _shapes(fresh, fields), _shapes(saved, fields)
        is_whole = ours == theirs and fresh.held == saved.held
        return set() if is_whole else set(theirs)
    if kind.subject is None:
        return set()
    is_same = _shapes(fresh, {kind.subject}) == _shapes(saved, {kind.subject})
    if fresh.names_its_leaves:
        # Of an abstract state, only the length of a text is known.
        text = fresh.get(kind.subject)
        is_same &= not is_readable(text) or are_equal(text, saved.get(kind.subject))
    elif fresh.has_figures_by_leaf:
        is_same &= has_same_leaves and fresh.scope == saved.scope
    return set() if is_same else set(kind.about_subject or saved.leaves)


def _shapes(part: Part, fields: set[str]) -> dict[Path, tuple[int, ...]]:
    return {path: np.shape(leaf.value) for path, leaf in part.leaves.items() if path[0] in fields}


def _is_same_setting(path: Path, fresh: Any, saved: Any) -> bool:
    if path == ("noise_min_variance",) and is_readable(fresh):
        # In a long run, its last bits carry the remainder of the tracker's progress.
        return np.allclose(on_host(saved), on_host(fresh), rtol=2.0**-13, atol=0)
    return are_equal(fresh, saved)


def fits(saved: Leaf, fresh: Any, losses: Losses) -> bool:
    """Whether it can take the fresh array's place. If not, the user must have given it up."""
    fault = misfit(saved.value, fresh)
    if fault and saved.path not in losses.listed:
        raise ValueError(
            f"'{name_of(saved.path)}' {fault} To start this array again, list a prefix of its path "
            "in allow_dropped."
        )
    return not fault


def _resized_window(place: Path, leaves: dict[Path, Leaf], size: int) -> dict[Path, Leaf]:
    """The leaves of a window of `size` that holds the latest of the saved values."""
    paths = [(*place, field) for field in Window._fields]
    saved = Window(*(leaves[path].value for path in paths))
    if saved.size == size:
        return {}
    resized = Window(*(jnp.asarray(on_host(array)) for array in saved)).resized(size)
    return {path: leaves[path]._replace(value=x) for path, x in zip(paths, resized, strict=True)}
