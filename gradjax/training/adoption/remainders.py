"""Moving parameters between float32 and `master_weights` without losing a bit."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gradjax.core.numerics import widen
from gradjax.core.trees import Path
from gradjax.training.adoption.arrays import dtype_of
from gradjax.training.adoption.parts import Leaf, Part, leaves_of, weights_for
from gradjax.transforms.rounding import formats
from gradjax.transforms.rounding.master_weights import MASTER_WEIGHTS
from gradjax.transforms.rounding.unprotected import is_narrow


def converted(
    fresh: list[Part], saved: list[Part], sources: dict[Path, Leaf]
) -> Iterator[tuple[Path, Leaf]]:
    """Better sources for the parameters whose dtype changes, and for their remainders.

    `sources` has the saved array for each fresh path so far.
    """
    arrays = {leaf.path: leaf.value for _, _, leaf in leaves_of(fresh)}
    fresh_remainders = _remainders(fresh)
    saved_remainders = _remainders(saved)
    for path, source in sources.items():
        room = fresh_remainders.get(path)
        remainder = saved_remainders.get(source.path)
        if room is None and remainder is None:
            continue
        dtype = dtype_of(arrays[path])
        if dtype_of(source.value) == dtype:
            continue
        exact = source if remainder is None else _joined(source, remainder)
        if room is None:
            yield path, exact
        else:
            weight, rest = _split(exact.value, dtype)
            yield path, exact._replace(value=weight)
            yield room.path, exact._replace(value=rest)


def merged(saved: list[Part], fresh: list[Part]) -> list[Part]:
    """The saved parts with each remainder inside its parameter, if the fresh state can use that."""
    weights = [leaf.value for part in fresh for leaf in part.weights]
    has_room = any(part.is_like(MASTER_WEIGHTS) for part in fresh) or not any(
        map(is_narrow, weights)
    )
    remainders = _remainders(saved) if weights and has_room else {}

    def joined(leaf: Leaf) -> Leaf:
        return _joined(leaf, remainders[leaf.path]) if leaf.path in remainders else leaf

    parts = [part.with_leaves({own: joined(x) for own, x in part.leaves.items()}) for part in saved]
    return [part.without({leaf.path for leaf in remainders.values()}) for part in parts]


def of_same_format(fresh: Part, saved: Part, origins: Callable[[Path], Iterable[Path]]) -> Part:
    """The saved part without the remainders of one 16-bit type, which mean nothing to the other."""
    if not fresh.is_like(MASTER_WEIGHTS):
        return saved
    pairs = [
        (leaf, saved.leaves.get((path[0], *origin)))
        for path, leaf in fresh.leaves.items()
        for origin in origins(path[1:])
    ]
    return saved.without(
        {old.path for new, old in pairs if old and old.value.dtype != new.value.dtype}
    )


def _remainders(parts: list[Part]) -> dict[Path, Leaf]:
    """The remainders, by the whole paths of their parameters where the state holds those."""
    return {
        weight.path: part.leaves["remainders", *path]
        for part in parts
        if part.is_like(MASTER_WEIGHTS)
        for path, weight in weights_for(part.held, part.place, parts).items()
    }


def _joined(weight: Leaf, remainder: Leaf) -> Leaf:
    exact = jax.jit(formats.join)(widen(weight.value), remainder.value)
    return Leaf(weight.path, exact, (*weight.others, remainder.path))


def _split(exact: Any, dtype: Any) -> tuple[jax.Array, jax.Array]:
    weight, remainder = jax.jit(formats.split, static_argnums=1)(jnp.float32(exact), dtype)
    return weight.astype(dtype), remainder
