"""Which of a saved part's arrays a fresh part takes, where their settings or classes differ."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradjax.core.optax_states import MULTI_STEPS, SCHEDULE, TRAIN_STATE
from gradjax.core.registry import Kind
from gradjax.core.sharding.types import is_readable, on_host
from gradjax.core.trees import Path
from gradjax.training.adoption.parts import Leaf, Part
from gradjax.transforms.batching.batch import BATCH, BATCH_COUNTS
from gradjax.transforms.guard_state import GuardState
from gradjax.transforms.rounding.master_weights import MASTER_WEIGHTS
from gradjax.transforms.window import Window

# Where the fields of `optax.MultiSteps` lie in the two parts of `accumulate`.
_AS_BATCH = {"acc_grads": "batch_mean", "mini_step": "batch_calls"}
_AS_BATCH_COUNTS = {"gradient_step": "batch_updates"}


def translated(saved: list[Part], fresh: list[Part]) -> list[Part]:
    """The saved parts, with `MultiSteps` and `accumulate` in the form that the fresh state uses."""
    wanted = {(part.kind, part.labels) for part in fresh}
    by_place = {part.place: part for part in saved}
    parts = []
    for part in saved:
        uses_multi_steps = (MULTI_STEPS, part.labels) in wanted
        uses_batch = (BATCH, part.labels) in wanted
        if part.kind is MULTI_STEPS and uses_batch and not uses_multi_steps:
            parts.append(_renamed(part, BATCH, _AS_BATCH))
            parts.append(_renamed(part, BATCH_COUNTS, _AS_BATCH_COUNTS))
        elif part.kind is BATCH and uses_multi_steps and not uses_batch:
            parts.append(_as_multi_steps(part, by_place[*part.place[:-1], "batch_counts"]))
        else:
            parts.append(part)
    return parts


def carried(fresh: Part, saved: Part) -> dict[Path, Leaf]:
    """The saved leaves that go into the fresh part, by their paths within it."""
    leaves = {path: leaf for path, leaf in saved.leaves.items() if path in fresh.leaves}
    for path in [path for path in leaves if path[-1:] == ("window_values",)]:
        leaves |= _resized_window(path[:-1], leaves, np.shape(fresh.get(*path))[-1])
    if fresh.is_like(MASTER_WEIGHTS):
        # The remainder of one 16-bit type means nothing to the other.
        leaves = {p: x for p, x in leaves.items() if x.value.dtype == fresh.get(*p).dtype}
    if fresh.kind.subject and not _have_same_subject(fresh, saved):
        stale = fresh.kind.about_subject or leaves
        leaves = {path: leaf for path, leaf in leaves.items() if path not in stale}
    return {
        path: leaf
        for path, leaf in leaves.items()
        if path not in fresh.settings or _is_same_setting(path, fresh.get(*path), leaf.value)
    }


def started_counts(saved: list[Part], fresh: Part) -> dict[Path, Any]:
    """Where the counters in `fresh` start if the saved state has none like them."""
    if fresh.is_like(SCHEDULE):
        # A schedule that takes over from the `lr_multiplier` of `adaptive_batch` goes on from it.
        calls = [part.get("accepted_calls") for part in saved if ("accepted_calls",) in part.leaves]
        return {("count",): calls[0]} if calls else {}
    paths = [(field,) for field in fresh.kind.counts_calls + fresh.kind.counts_updates]
    step = _saved_step(saved) if paths else None
    return {} if step is None else dict.fromkeys(paths, step)


def are_equal(first: Any, second: Any) -> bool:
    """Whether two small arrays are known to hold the same values."""
    are_readable = is_readable(first) and is_readable(second)
    return are_readable and np.array_equal(on_host(first), on_host(second))


def _saved_step(saved: list[Part]) -> Any:
    """The saved `step`. An optax state has none, but its guard or its optimizer has counted."""
    for part in saved:
        if part.is_like(TRAIN_STATE) and ("step",) in part.leaves:
            return part.get("step")
        if part.kind.cls is GuardState:
            return on_host(part.get("attempted_steps")) - on_host(part.get("skipped_steps"))
    counts = [on_host(part.get("count")) for part in saved if ("count",) in part.leaves]
    return np.max(counts, axis=0) if counts else None


def _have_same_subject(fresh: Part, saved: Part) -> bool:
    """Whether their subjects have the same paths and shapes and, if they are text, the same."""
    ours, theirs = (
        {path: leaf.value for path, leaf in part.leaves.items() if path[0] == fresh.kind.subject}
        for part in (fresh, saved)
    )
    if {p: np.shape(x) for p, x in ours.items()} != {p: np.shape(x) for p, x in theirs.items()}:
        return False
    # Of an abstract state, only the length of a text is known.
    texts = [path for path, x in ours.items() if x.dtype == np.uint8 and is_readable(x)]
    return all(are_equal(ours[path], theirs[path]) for path in texts)


def _is_same_setting(path: Path, fresh: Any, saved: Any) -> bool:
    if path == ("noise_min_variance",) and is_readable(fresh):
        # In a long run, its last bits carry the remainder of the tracker's progress.
        return np.allclose(on_host(saved), on_host(fresh), rtol=2.0**-13, atol=0)
    return are_equal(fresh, saved)


def _resized_window(place: Path, leaves: dict[Path, Leaf], size: int) -> dict[Path, Leaf]:
    """The leaves of a window of `size` that holds the latest of the saved values."""
    paths = [(*place, field) for field in Window._fields]
    saved = Window(*(leaves[path].value for path in paths))
    if saved.size == size:
        return {}
    resized = Window(*(jnp.asarray(on_host(array)) for array in saved)).resized(size)
    return {path: leaves[path]._replace(value=x) for path, x in zip(paths, resized, strict=True)}


def _renamed(part: Part, kind: Kind, names: dict[str, str]) -> Part:
    leaves = {(names[p[0]], *p[1:]): leaf for p, leaf in part.leaves.items() if p[0] in names}
    return dataclasses.replace(part, kind=kind, leaves=leaves)


def _as_multi_steps(batch: Part, counts: Part) -> Part:
    names = {ours: theirs for theirs, ours in (_AS_BATCH | _AS_BATCH_COUNTS).items()}
    if not on_host(batch.get("batch_calls")).any():
        # The mean of an empty batch is left over from the one before.
        del names["batch_mean"]
    both = dataclasses.replace(batch, leaves=batch.leaves | counts.leaves)
    return _renamed(both, MULTI_STEPS, names)
