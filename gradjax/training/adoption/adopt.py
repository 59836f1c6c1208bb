"""`adopt`: its checks, and putting each saved array where the fresh state has its own."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gradjax.core import checks
from gradjax.core.optax_states import SCHEDULE, TRAIN_STATE
from gradjax.core.registry import kind_of
from gradjax.core.sharding.types import is_readable, on_host
from gradjax.core.states import fields_of, is_chain, with_arrays
from gradjax.core.trees import Path, Tree, is_key, name_of
from gradjax.training.adoption import carrying, remainders
from gradjax.training.adoption.matching import match
from gradjax.training.adoption.parts import Leaf, Part, parts_of
from gradjax.training.adoption.report import AdoptionReport, Entry

_MOST_PATHS = 5


def adopt(
    fresh: Tree, saved: Tree, *, allow_dropped: bool | str | Sequence[str] = False
) -> tuple[Tree, AdoptionReport]:
    """Fills a freshly built state from a saved one of another shape. Returns it, and a report.

    The states of single transforms match by their field names, parameter paths and partition
    labels, and not by their place in a chain. Adam, Adamax and Yogi save alike, so one of them is
    taken for another without a word.

    Parameters, `step`, moments, schedule counts, dynamic loss scales, histories and the diverged
    mark carry over. Between float32 and `master_weights`, parameters lose no bit. Settings, dtypes
    and shardings come from `fresh`. A new count of calls starts at the saved `step`. An array that
    already has the right dtype and sharding is not copied, so the result shares it with `saved`.

    Args:
        fresh: A Flax or gradjax `TrainState`, an optax state, or `nnx.state(optimizer)`.
        saved: Any of those, or the plain dicts and lists that Orbax or `flax.serialization`
            restore without a target. A dict of your own needs the keys of a train state:
            `"params"`, `"opt_state"` or both, and `"step"` if you have it.
        allow_dropped: Dropping parameters, moments or a schedule's count is an error, unless this
            is true or lists prefixes of their saved paths. The prefix of a parameter covers its
            moments. Only a listed prefix lets an array go whose shape has changed, or settles an
            ambiguous match.

    Returns:
        The state, and a report with the lists of paths `kept`, `started` and `dropped`.

    Examples:
        >>> old = optax.adam(0.1)
        >>> _, saved = old.update(jnp.ones(2), old.init(jnp.ones(2)))
        >>> new = gradjax.skip_nonfinite(optax.chain(gradjax.clip_by_global_norm(1.0), old))
        >>> state, report = gradjax.adopt(new.init(jnp.ones(2)), saved)
        >>> report.kept
        ['inner_state/1/0/count', 'inner_state/1/0/mu', 'inner_state/1/0/nu']
    """
    checks.on_host("adopt", (fresh, saved), "Call it outside jit.")
    _check_is_fresh(fresh, saved)
    given_up = _GivenUp(allow_dropped)
    fresh_parts = parts_of(fresh)
    saved_parts = parts_of(saved, like=fresh_parts)
    _check_is_state(saved_parts)

    sources: dict[Path, Leaf] = {}
    used: set[Path] = set()
    candidates = carrying.translated(saved_parts, fresh_parts)
    for part, source in match(fresh_parts, candidates, given_up.lists_all_of):
        for path, leaf in carrying.carried(part, source).items():
            if _fits(leaf, part.leaves[path], may_go=given_up.lists(source, path, leaf)):
                sources[part.leaves[path].path] = leaf
                used.add(leaf.path)

    better = dict(remainders.converted(fresh_parts, saved_parts, sources))
    sources |= better
    used |= {leaf.path for leaf in better.values()}

    dropped = [
        (part, path) for part, path in _paths(saved_parts) if part.leaves[path].path not in used
    ]
    lost = given_up.lost_among(dropped)
    if lost:
        raise ValueError(_complaint(lost, fresh_parts, saved))
    leaves = {}
    kept = []
    started = []
    for part in fresh_parts:
        counts = carrying.started_counts(saved_parts, part)
        for path, leaf in part.leaves.items():
            if leaf.path in sources:
                kept.append(name_of(leaf.path))
                leaves[leaf.path] = _like(sources[leaf.path].value, leaf.value)
            else:
                started.append(_entry(part, path))
                leaves[leaf.path] = _started(leaf, counts.get(path))
    report = AdoptionReport(kept, started, [_entry(part, path) for part, path in dropped])
    return with_arrays(fresh, leaves), report


class _GivenUp:
    """The argument `allow_dropped`."""

    def __init__(self, allow_dropped: Any) -> None:
        self.allows_all = allow_dropped is True
        listed = [] if isinstance(allow_dropped, bool) else allow_dropped
        listed = [listed] if isinstance(listed, str) else listed
        is_collection = isinstance(listed, (list, tuple, set))
        if not is_collection or not all(isinstance(prefix, str) for prefix in listed):
            raise ValueError(
                "allow_dropped must be True, False or a list of path prefixes such as "
                f"['params/head'], got {allow_dropped!r}."
            )
        self.prefixes = tuple(f"{prefix.strip('/')}/" for prefix in listed)

    def lists(self, part: Part, path: Path, leaf: Leaf) -> bool:
        """Whether a prefix covers the leaf, or the parameter whose moment it is."""
        paths = [leaf.path]
        if not part.is_like(TRAIN_STATE) and path[1:]:
            paths.append(("params", *path[1:]))
        return any(f"{name_of(own)}/".startswith(self.prefixes) for own in paths)

    def lists_all_of(self, part: Part) -> bool:
        """Whether prefixes cover the whole part."""
        return all(self.lists(part, path, leaf) for path, leaf in part.leaves.items())

    def lost_among(self, dropped: list[tuple[Part, Path]]) -> list[tuple[Part, Path]]:
        """The essential arrays that would be dropped although `allow_dropped` does not allow it."""
        if self.allows_all:
            return []
        return [
            (part, path)
            for part, path in dropped
            if part.is_essential(path) and not self.lists(part, path, part.leaves[path])
        ]


def _complaint(lost: list[tuple[Part, Path]], fresh_parts: list[Part], saved: Tree) -> str:
    """Names what would be lost, and the likeliest cause."""
    names = [name_of(part.leaves[path].path) for part, path in lost]
    more = f" and {len(names) - _MOST_PATHS} more" * (len(names) > _MOST_PATHS)
    fault = (
        "The fresh state has no place for these saved parameters, moments or schedule counts: "
        f"{', '.join(names[:_MOST_PATHS])}{more}."
    )
    has_adaptive_batch = any(("accepted_calls",) in part.leaves for part in fresh_parts)
    if has_adaptive_batch and all(part.is_like(SCHEDULE) for part, _ in lost):
        return (
            f"{fault} If the lr_multiplier of adaptive_batch takes over from that schedule, it "
            f"goes on from the saved step, and nothing is lost: pass allow_dropped={names}."
        )
    advice = "Check that it has the same model, optimizer and partition labels."
    if _has_foreign_keys(saved):
        advice = (
            f"saved has the keys {list(saved)[:_MOST_PATHS]}, unlike a train state. "
            "Pass the part that fresh stands for, or a dict with the keys 'params', 'opt_state' "
            "and 'step'."
        )
    return (
        f"{fault} {advice} To go on without them, list prefixes of their paths in allow_dropped, "
        "or pass allow_dropped=True."
    )


def _has_foreign_keys(saved: Tree) -> bool:
    """Whether it is a dict whose keys fit no train state, wrapper or chain."""
    fields = fields_of(saved) or {}
    is_known = (
        kind_of(saved, fields) or is_chain(saved, fields) or {"params", "opt_state"} & {*fields}
    )
    return isinstance(saved, Mapping) and not is_known


def _check_is_fresh(fresh: Tree, saved: Tree) -> None:
    if fresh is None or saved is None:
        raise ValueError(
            "adopt needs two states, but was given None. If there is no checkpoint yet, go on with "
            "the fresh state itself."
        )
    if isinstance(fresh, optax.GradientTransformation):
        raise ValueError("fresh must be a state, but is a transform. Pass tx.init(params).")
    is_restored = isinstance(fresh, dict) and type(fresh.get("opt_state")) in (dict, list)
    if is_restored and dataclasses.is_dataclass(saved):
        raise ValueError(
            "fresh is a restored checkpoint and saved is a live state, so the arguments seem to "
            "be swapped. Call adopt(fresh, saved)."
        )


def _check_is_state(parts: list[Part]) -> None:
    values = [part.leaves[path].value for part, path in _paths(parts)]
    odd = [
        value
        for value in values
        if not isinstance(value, (Array, np.ndarray, np.generic, int, float))
    ]
    if odd:
        raise ValueError(
            f"saved must hold arrays, but has a {type(odd[0]).__name__}. Pass a state, or what "
            "Orbax or flax.serialization.msgpack_restore returns."
        )


def _paths(parts: list[Part]) -> list[tuple[Part, Path]]:
    return [(part, path) for part in parts for path in part.leaves]


def _fits(saved: Leaf, fresh: Leaf, may_go: bool) -> bool:
    """Whether the shapes agree. If not, the user must have given the saved array up."""
    saved_shape = np.shape(_with_key_type(saved.value, fresh.value))
    fresh_shape = np.shape(fresh.value)
    if saved_shape != fresh_shape and not may_go:
        raise ValueError(
            f"'{name_of(saved.path)}' was saved with the shape {saved_shape}, but the fresh state "
            f"has {fresh_shape}. Build the fresh state for the same model. To start this array "
            "again, list a prefix of its path in allow_dropped."
        )
    return saved_shape == fresh_shape


def _with_key_type(saved: Any, fresh: Any) -> Any:
    """A random key may have been saved as its plain numbers."""
    if is_key(fresh) and not is_key(saved):
        return jax.random.wrap_key_data(saved, impl=jax.random.key_impl(fresh))
    return saved


def _like(saved: Any, fresh: Any) -> Array:
    """The saved array, with the dtype of the fresh one and on its devices."""
    array = _with_key_type(saved, fresh)
    sharding = getattr(fresh, "sharding", None)
    # An array that nobody placed stays free to follow the other arguments of a step.
    is_free = not getattr(fresh, "committed", True) and not getattr(array, "committed", False)
    array = jax.device_put(array, None if is_free else sharding)
    dtype = fresh.dtype if hasattr(fresh, "dtype") else jnp.result_type(fresh)
    return array if is_key(array) else jnp.asarray(array, dtype)


def _started(leaf: Leaf, count: Any) -> Any:
    if count is not None:
        # Several counts may start from one, and a donated state must not hold an array twice.
        return _like(np.array(on_host(count)), leaf.value)
    if not is_readable(leaf.value):
        raise ValueError(
            f"'{name_of(leaf.path)}' has to start afresh, but the fresh state holds only its "
            "shape. Pass a state with real arrays."
        )
    return leaf.value


def _entry(part: Part, path: Path) -> Entry:
    """Essential arrays and a train state's fields get a line for each, other parts one in all."""
    name = name_of(part.leaves[path].path)
    if part.is_essential(path):
        return Entry(name, True, name)
    field = name_of((*part.place, *path[:1]))
    if part.is_like(TRAIN_STATE):
        return Entry(name, False, field)
    if path in part.settings:
        return Entry(name, False, f"{field}: a setting")
    return Entry(name, False, f"{name_of(part.place)}: {part.kind.title}")
