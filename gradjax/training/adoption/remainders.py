"""Moving parameters between float32 and `master_weights` without losing a bit."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gradjax.core.numerics import widen
from gradjax.core.optax_states import TRAIN_STATE
from gradjax.core.trees import Path, shared_depth
from gradjax.training.adoption.parts import Leaf, Part
from gradjax.transforms.rounding import formats
from gradjax.transforms.rounding.master_weights import MASTER_WEIGHTS
from gradjax.transforms.rounding.unprotected import endings


def converted(
    fresh: list[Part], saved: list[Part], sources: dict[Path, Leaf]
) -> Iterator[tuple[Path, Leaf]]:
    """Better sources for the parameters whose dtype changes, and for their remainders.

    `sources` has the saved array for each fresh path so far. The path of each result is that of the
    saved array which it uses up.
    """
    fresh_leaves = {leaf.path: leaf for part in fresh for leaf in part.leaves.values()}
    fresh_remainders = _remainders(fresh)
    saved_remainders = _remainders(saved)
    for path, source in sources.items():
        room = fresh_remainders.get(path)
        remainder = saved_remainders.get(source.path)
        if room is None and remainder is None:
            continue
        dtype = fresh_leaves[path].value.dtype
        if source.value.dtype == dtype:
            continue
        exact = source.value if remainder is None else _joined(source.value, remainder.value)
        if room is None:
            yield path, Leaf((remainder or source).path, exact)
        else:
            weight, rest = _split(exact, dtype)
            yield path, Leaf(source.path, weight)
            yield room.path, Leaf((remainder or source).path, rest)


def _remainders(parts: list[Part]) -> dict[Path, Leaf]:
    """The remainders, by the whole paths of their parameters where the state holds those."""
    masters = [part for part in parts if part.is_like(MASTER_WEIGHTS)]
    candidates: dict[Path, list[Path]] = {}
    for path in _parameters(parts) if masters else ():
        for ending in endings(path):
            candidates.setdefault(ending, []).append(path)
    found = {}
    for part in masters:
        for own, leaf in part.leaves.items():
            # Of several models, the nearest is that of this optimizer.
            nearest = sorted(
                candidates.get(own[1:], []),
                key=lambda path: (-shared_depth(path, part.place), len(path)),
            )
            found.update(dict.fromkeys(nearest[:1], leaf))
    return found


def _parameters(parts: list[Part]) -> Iterator[Path]:
    """The parameters of a train state, and the arrays of any model that lies beside one."""
    for part in parts:
        is_model = part.kind.cls is None and not any(outer.kind.cls for outer in part.node.outer)
        for own, leaf in part.leaves.items():
            if is_model or (part.is_like(TRAIN_STATE) and own[0] == "params"):
                yield leaf.path


@jax.jit
def _joined(weight: Any, remainder: Any) -> jax.Array:
    return formats.join(widen(weight), remainder)


def _split(exact: Any, dtype: Any) -> tuple[jax.Array, jax.Array]:
    weight, remainder = jax.jit(formats.split, static_argnums=1)(jnp.float32(exact), dtype)
    return weight.astype(dtype), remainder
