"""`convert`: bringing the saved parameters, and each tree of their form, into the fresh form.

Calls on two made-up trees show where `convert` takes each element. The weights are then converted
at once. Moments wait for the match, which finds their fresh counterparts.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from gradjax.core.numerics import float32
from gradjax.core.sharding.types import as_axes, is_readable
from gradjax.core.states import arrays_in, fields_of
from gradjax.core.trees import FP8_COLLECTION, Path, Tree, endings, name_of
from gradjax.training.adoption.parts import Leaf, Part, leaves_of
from gradjax.training.adoption.plan import Plan, dtype_of
from gradjax.training.adoption.weights import join_remainders

# An element's mark is its parameter's number plus a random fraction, which float32 holds exactly.
# One made-up tree holds `mark * _HUGE`, and the other `(_LAST_MARK - mark) * _TINY`. A result fits
# both only if nothing was computed, and no element was chosen by its size or by its rank.
_LAST_MARK = 2.0**16
_FRACTIONS = 2**8
_HUGE = 2.0**20
_TINY = 2.0**-50

_CANNOT_CONVERT = (
    "They belong to parameters that convert moves, but do not have the parameters' form, so it "
    "cannot be applied to them."
)


class Conversion:
    """The user's `convert`, between the forms of the saved and the fresh parameters.

    Making one carries the weights over, and leaves in the plan the saved arrays that may match.
    """

    def __init__(self, convert: Callable[[Tree, Tree], Tree], plan: Plan) -> None:
        _check_can_convert(convert, plan)
        self.convert = convert
        self.plan = plan
        self.fresh = _Form("fresh", plan.fresh)
        self.saved = _Form("saved", plan.saved)
        # The fresh parameters that `convert` fills with values of its own.
        self.filled: set[Path] = set()
        changed = self._find_origins()
        join_remainders(plan)
        self.saved = _Form("saved", plan.saved)
        targets: dict[Path, list[Path]] = {path: [] for path in self.saved.arrays}
        for path, origins in plan.origins.items():
            for origin in origins:
                targets[origin].append(path)
        self._set_aside({path for path in targets if not targets[path]}, changed)

        for path, leaf in self._converted(self.saved.weights, self.fresh.weights).items():
            if plan.fits(self.fresh.weights[path], leaf):
                plan.take(self.fresh.weights[path], leaf)
        settled = {*plan.reasons, *(leaf.path for leaf in self.saved.weights.values())}
        plan.saved = [_renamed(part.without(settled), targets) for part in plan.saved]

    def applied(self, fresh: Part, saved: Part) -> Part:
        """The saved part, with its trees in the form that they have in the fresh part."""
        leaves = dict(saved.leaves)
        for name, tree in saved.trees.items():
            if not self.saved.fits(tree):
                continue
            for path in tree:
                del leaves[*name, *path]
            if name not in fresh.trees or not self.fresh.fits(fresh.trees[name]):
                continue
            if filled := self.filled & fresh.trees[name].keys():
                raise ValueError(
                    f"convert fills '{name_of(min(filled))}' with values of its own, which the "
                    "moments would get too. Put them into the fresh parameters, and have convert "
                    "take new elements from its second argument, the fresh tree."
                )
            converted = self._converted(tree, fresh.trees[name])
            leaves |= {(*name, *path): leaf for path, leaf in converted.items()}
        return saved.with_leaves(leaves)

    def _find_origins(self) -> set[Path]:
        """Calls `convert` on marks. Returns the saved parameters that it does not pass on whole."""
        plan = self.plan
        paths = list(self.saved.arrays)
        arrays = [self.fresh.beside(array) for array in self.saved.arrays.values()]
        huge = {path: _marks(arrays[n], n, is_huge=True) for n, path in enumerate(paths)}
        tiny = {path: _marks(arrays[n], n, is_huge=False) for n, path in enumerate(paths)}
        from_huge, from_tiny = self._call(huge, {}), self._call(tiny, {})
        passed_on = {(id(huge[path]), id(tiny[path])): path for path in paths}
        for path, array in from_huge.items():
            if (origin := passed_on.get((id(array), id(from_tiny[path])))) is not None:
                plan.origins[path] = [origin]
                continue
            numbers, is_moved_or_new, has_new, is_filled = _traced_back(array, from_tiny[path])
            if not is_moved_or_new:
                raise ValueError(
                    f"convert computes with the saved values for '{name_of(path)}', casts them or "
                    "chooses among them by value, which would spoil the moments. It may only move, "
                    "copy or drop elements by their position. Work out any indices beforehand. "
                    "adopt itself casts to the fresh dtypes."
                )
            plan.origins[path] = [paths[number] for number in _distinct(numbers)]
            if has_new and plan.origins[path]:
                plan.grown.add(path)
            if is_filled:
                self.filled.add(path)
        if not any(plan.origins.values()):
            raise ValueError(
                "convert passes on no saved parameter, so the run would start from nothing. It is "
                "called as convert(saved_tree, fresh_tree), and must return values of the first."
            )
        changed = {path for path in paths if from_huge.get(path) is not huge[path]}
        grown_in_place = {path for path in plan.grown if plan.origins[path] == [path]}
        plan.keeps_leaves = changed <= grown_in_place and self.fresh.arrays.keys() <= set(paths)
        return changed

    def _set_aside(self, dropped: set[Path], changed: set[Path]) -> None:
        """Gives up what `convert` drops, and refuses what it would have to change but cannot."""
        plan = self.plan
        layers = changed | {path[:-1] for path in changed if path[:-1]}

        def is_affected(path: Path) -> bool:
            """Whether the path is that of a changed parameter, or lies in one or in its layer."""
            parameters = [end for end in endings(path) if end in self.saved.arrays]
            if parameters:
                return parameters[0] in changed
            return not layers.isdisjoint(endings(path[:-1]))

        for part in plan.saved:
            if part.has_values_by_leaf and not plan.keeps_leaves:
                plan.refuse(part.leaves.values(), _CANNOT_CONVERT)
            for tree in part.trees.values():
                if self.saved.fits(tree):
                    plan.given_up |= {leaf.path for path, leaf in tree.items() if path in dropped}
                else:
                    plan.refuse([x for p, x in tree.items() if is_affected(p)], _CANNOT_CONVERT)

    def _converted(self, saved: dict[Path, Leaf], fresh: dict[Path, Leaf]) -> dict[Path, Leaf]:
        """The arrays of the fresh tree that have saved elements. New ones go into the plan."""
        theirs = {path: self.fresh.beside(leaf.value) for path, leaf in saved.items()}
        ours = {path: leaf.value for path, leaf in fresh.items()}
        dtypes = [set(map(dtype_of, tree.values())) for tree in (theirs, ours)]
        has_holes = len(saved) < len(self.saved.arrays) or len(fresh) < len(self.fresh.arrays)
        if has_holes or dtypes[0] != dtypes[1] or np.dtype(np.int16) in dtypes[0]:
            # In float32, `convert` can join any two arrays, and loses no bit of either.
            theirs, ours = _widened(theirs), _widened(ours)
        result = self._call(theirs, ours)
        leaves = {}
        for path, leaf in fresh.items():
            origins = self.plan.origins_of(path)
            used = [saved[origin] for origin in origins if origin in saved]
            if used:
                # The dtype of a remainder says which format it has, so int16 must come back.
                is_bits = any(dtype_of(own.value) == np.int16 for own in used)
                array = result[path].astype(np.int16) if is_bits else result[path]
                leaves[path] = Leaf(used[0].path, array, sum((own.sources for own in used), ()))
            elif not origins:
                self.plan.values[leaf.path] = result[path]
        return leaves

    def _call(self, saved: Mapping[Path, Any], fresh: Mapping[Path, Any]) -> dict[Path, Any]:
        """What `convert` makes of the whole trees with these arrays, after a check of its form."""
        result = dict(arrays_in(self.convert(self.saved.whole(saved), self.fresh.whole(fresh))))
        if fault := self.fresh.fault_of(result):
            raise ValueError(
                f"convert returned {fault}. It must return a tree with the paths and shapes of its "
                "second argument."
            )
        return result


class _Form:
    """The tree of a train state's parameters.

    Attributes:
        weights: The parameters, by their paths within that tree.
        arrays: Their bare arrays.
    """

    def __init__(self, side: str, parts: list[Part]) -> None:
        trees = [
            (part, name)
            for part in parts
            for name in part.trees
            if part.is_train_state and name[0] == "params" and name[1:] != (FP8_COLLECTION,)
        ]
        if not trees:
            raise ValueError(
                f"convert needs the form of the {side} parameters, but that state does not hold "
                "them. Pass a dict with the keys 'params' and 'opt_state'."
            )
        part, name = trees[0]
        tree = part.node.fields["params"]
        tree = (fields_of(tree) or {})[name[1]] if name[1:] else tree
        self.weights = part.trees[name]
        self.arrays = {path: leaf.value for path, leaf in self.weights.items()}
        self._structure = jax.tree.structure(tree, is_leaf=lambda node: fields_of(node) is None)
        shardings = [getattr(array, "sharding", None) for array in self.arrays.values()]
        self._mesh = next((own.mesh for own in shardings if isinstance(own, NamedSharding)), None)

    def fits(self, tree: Mapping[Path, Leaf]) -> bool:
        """Whether each array in the tree has the path and the shape of a parameter."""
        shapes = {path: np.shape(self.arrays[path]) for path in tree if path in self.arrays}
        return shapes == {path: np.shape(leaf.value) for path, leaf in tree.items()}

    def fault_of(self, arrays: Mapping[Path, Any]) -> str | None:
        """The first way in which the arrays differ from a whole tree of this form."""
        for path, array in self.arrays.items():
            if path not in arrays:
                return f"no array at '{name_of(path)}'"
            given, shape = np.shape(arrays[path]), np.shape(array)
            if given != shape:
                return f"the shape {given} at '{name_of(path)}', but the fresh state has {shape}"
        extra = [path for path in arrays if path not in self.arrays]
        if extra:
            return f"an array at '{name_of(extra[0])}', where the fresh parameters have none"
        return None

    def whole(self, arrays: Mapping[Path, Any]) -> Tree:
        """A new tree with these bare arrays, and with zeros for the parameters that have none."""
        leaves = [arrays[p] if p in arrays else _zeros_like(x) for p, x in self.arrays.items()]
        return jax.tree.unflatten(self._structure, leaves)

    def beside(self, array: Any) -> Any:
        """The array on the mesh of these parameters, still split wherever that mesh allows it."""
        mesh = self._mesh
        if mesh is None or not getattr(array, "committed", False):
            return array

        def can_split(axes: Any, size: int) -> bool:
            sizes = [mesh.shape.get(axis) for axis in as_axes(axes)]
            return None not in sizes and size % math.prod(sizes) == 0

        spec = zip(getattr(array.sharding, "spec", ()), array.shape, strict=False)
        kept = [axes if can_split(axes, size) else None for axes, size in spec]
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*kept)))


def _check_can_convert(convert: Any, plan: Plan) -> None:
    if not callable(convert):
        raise ValueError(
            "convert must be a function that takes a saved tree and a fresh one, and returns the "
            f"saved values in the form of the fresh. Got a {type(convert).__name__}."
        )
    if any(sum(part.is_train_state for part in parts) > 1 for parts in (plan.fresh, plan.saved)):
        raise ValueError(
            "convert is for one model, but there are several train states. Adopt each on its own."
        )
    if not all(is_readable(leaf.value) for _, _, leaf in leaves_of(plan.fresh)):
        raise ValueError(
            "convert needs the fresh values, but the fresh state holds only shapes. Pass a state "
            "with real arrays."
        )


def _renamed(part: Part, targets: Mapping[Path, list[Path]]) -> Part:
    """The saved part, which the match can now compare with a fresh one."""

    def renamed(paths: frozenset[Path]) -> frozenset[Path]:
        return frozenset(new for old in paths for new in targets.get(old, [old]))

    scope = None if part.scope is None else renamed(part.scope)
    return dataclasses.replace(part, contents=renamed(part.contents), scope=scope)


def _widened(arrays: Mapping[Path, Any]) -> dict[Path, Any]:
    return {p: x.astype(np.float32) if dtype_of(x).itemsize < 4 else x for p, x in arrays.items()}


def _zeros_like(array: Any) -> Any:
    """Zeros in float32, with the shape of `array` and where that lies."""
    if isinstance(array, jax.Array):
        return jnp.zeros_like(array, jnp.float32)
    return np.broadcast_to(np.float32(0), np.shape(array))


def _marks(array: Any, number: int, is_huge: bool) -> Any:
    """One of the two made-up arrays for the parameter with this number, split as `array` is."""

    def shard(index: Any) -> np.ndarray:
        rng = np.random.default_rng([number, *(part.start or 0 for part in index)])
        shape = np.broadcast_to(0, np.shape(array))[index].shape
        fractions = rng.integers(_FRACTIONS, size=shape, dtype=np.uint8) / np.float32(_FRACTIONS)
        marks = number + 1 + fractions
        return np.asarray(marks * _HUGE if is_huge else (_LAST_MARK - marks) * _TINY, np.float32)

    if getattr(array, "committed", False):
        return jax.make_array_from_callback(array.shape, array.sharding, shard)
    return jnp.asarray(shard(())) if isinstance(array, jax.Array) else shard(())


@jax.jit
def _traced_back(huge: jax.Array, tiny: jax.Array) -> tuple[jax.Array, ...]:
    """Compares what `convert` has made of the two made-up trees.

    It returns the number of each element's saved parameter, or -1 for a new element. Three flags
    follow: whether all elements are either moved or new, whether any is new, and whether any new
    one is not zero.
    """
    huge, tiny = float32(huge), float32(tiny)
    is_new = (huge == tiny) | (jnp.isnan(huge) & jnp.isnan(tiny))
    is_moved = ~is_new & (huge / _HUGE == _LAST_MARK - tiny / _TINY)
    numbers = jnp.where(is_moved, jnp.floor(huge / _HUGE) - 1, -1)
    return numbers, (is_moved | is_new).all(), is_new.any(), (is_new & (huge != 0)).any()


def _distinct(numbers: jax.Array) -> list[int]:
    """The numbers from 0 up that the array holds. Only scalars leave its devices."""
    found = [-1]
    while (number := _least_above(numbers, found[-1])) < np.inf:
        found.append(int(number))
    return found[1:]


@jax.jit
def _least_above(numbers: jax.Array, last: int) -> jax.Array:
    return jnp.min(numbers, where=numbers > last, initial=np.inf)
