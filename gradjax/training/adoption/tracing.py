"""Calling the user's `convert`, and finding out where it takes each parameter."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradjax.core.numerics import float32
from gradjax.core.states import arrays_in
from gradjax.core.trees import Path, Tree, name_of
from gradjax.training.adoption.arrays import dtype_of
from gradjax.training.adoption.forms import HOLE, Form, full_like
from gradjax.transforms.rounding.unprotected import endings

Convert = Callable[[Tree, Tree], Tree]

# Each saved parameter is marked with an odd number above this one. float32 holds those exactly, and
# a sum, a factor or a cast to 16 bits gives a number that is near them and yet no mark.
_FIRST_MARK = 2**20
_NEAR_MARKS = (2.0**12, 2.0**28)

_FROZEN = (
    "An optimizer's state does not show frozen parameters, so convert gets a scalar or nothing in "
    "their place. To give it whole trees, pass adopt dicts with the keys 'params' and 'opt_state'."
)


class Trace:
    """`convert`, and what a call of it on a tree of marks and one of zeros has shown.

    Attributes:
        origins: For each fresh parameter, the saved ones from which it gets elements.
        targets: For each saved parameter, the fresh ones to which it gives elements.
        untouched: The parameters that are passed on as they are, under their own paths.
        grown: The fresh parameters that get saved elements and others too.
        invented: Those that get elements which are neither saved, nor fresh, nor zeros.
    """

    def __init__(self, convert: Convert, saved: Form, fresh: Form) -> None:
        self.convert = convert
        self.saved = saved
        self.fresh = fresh
        marks = {_FIRST_MARK + 2.0 * place + 1: path for place, path in enumerate(saved.arrays)}
        marked = {
            path: full_like(fresh.beside(saved.arrays[path]), mark) for mark, path in marks.items()
        }
        result = self._checked_call(marked, {})
        passed_on = {id(array): [path] for path, array in marked.items()}
        self.origins = {
            path: passed_on.get(id(array)) or _origins_of(path, array, marks)
            for path, array in result.items()
        }
        self.targets: dict[Path, list[Path]] = {path: [] for path in saved.arrays}
        for path, origins in self.origins.items():
            for origin in origins:
                self.targets[origin].append(path)
        if not any(self.targets.values()):
            raise ValueError(
                "convert passes on no saved parameter, so the run would start from nothing. It is "
                "called as convert(saved_tree, fresh_tree), and must return values of the first."
            )
        self.untouched = {path for path, array in result.items() if array is marked.get(path)}
        fillings = {path: _fillings(x) for path, x in result.items() if id(x) not in passed_on}
        self.grown = frozenset(
            p for p, (is_filled, _) in fillings.items() if is_filled and self.origins[p]
        )
        self.invented = [path for path, (_, is_invented) in fillings.items() if is_invented]

    @property
    def has_same_leaves(self) -> bool:
        """Whether each parameter is still in its place, where it may have grown."""
        stay = self.untouched | {path for path in self.grown if self.origins[path] == [path]}
        return stay >= {*self.saved.arrays, *self.fresh.arrays}

    @property
    def has_same_elements(self) -> bool:
        """Whether the fresh parameters are the saved ones, perhaps rearranged."""
        sizes = {sum(map(np.size, form.arrays.values())) for form in (self.saved, self.fresh)}
        return (
            len(sizes) == 1
            and not self.grown
            and all(self.origins.values())
            and all(self.targets.values())
        )

    def touches(self, path: Path) -> bool:
        """Whether the path is that of a changed parameter, or lies in one or in its layer."""
        parameters = [end for end in endings(path) if end in self.saved.arrays]
        if parameters:
            return parameters[0] not in self.untouched
        return not self._changed_places.isdisjoint(endings(path[:-1]))

    def call(self, saved: Mapping[Path, Any], fresh: Mapping[Path, Any]) -> dict[Path, Any]:
        """What `convert` makes of the trees with these arrays, which may leave holes."""
        saved = {path: self.fresh.beside(array) for path, array in saved.items()}
        ours, theirs = ({dtype_of(array) for array in tree.values()} for tree in (fresh, saved))
        has_holes = len(saved) < len(self.saved.arrays) or len(fresh) < len(self.fresh.arrays)
        if has_holes or ours != theirs or np.dtype(np.int16) in ours:
            # In float32, `convert` can join any two arrays, and loses no bit of either.
            saved, fresh = _widened(saved), _widened(fresh)
        return self._checked_call(saved, fresh)

    @functools.cached_property
    def _changed_places(self) -> set[Path]:
        changed = self.saved.arrays.keys() - self.untouched
        return changed | {path[:-1] for path in changed if path[:-1]}

    def _checked_call(
        self, saved: Mapping[Path, Any], fresh: Mapping[Path, Any]
    ) -> dict[Path, Any]:
        try:
            result = dict(arrays_in(self.convert(self.saved.whole(saved), self.fresh.whole(fresh))))
        except Exception as error:
            if self.saved.is_partial or self.fresh.is_partial:
                error.add_note(_FROZEN)
            raise
        rule = "It must return a tree with the paths and shapes of its second argument."
        rule += f" {_FROZEN}" if self.saved.is_partial else ""
        for path, array in self.fresh.arrays.items():
            if array is HOLE:
                continue
            if path not in result:
                raise ValueError(f"convert returned no array at '{name_of(path)}'. {rule}")
            if np.shape(result[path]) != np.shape(array):
                raise ValueError(
                    f"convert returned the shape {np.shape(result[path])} at '{name_of(path)}', "
                    f"but the fresh state has {np.shape(array)}. {rule}"
                )
        extra = [path for path in result if path not in self.fresh.arrays]
        if extra and not self.fresh.is_partial:
            raise ValueError(
                f"convert returned an array at '{name_of(extra[0])}', where the fresh parameters "
                f"have none. {rule}"
            )
        return result


def _widened(arrays: Mapping[Path, Any]) -> dict[Path, Any]:
    return {p: x.astype(np.float32) if dtype_of(x).itemsize < 4 else x for p, x in arrays.items()}


def _origins_of(path: Path, array: Any, marks: Mapping[float, Path]) -> list[Path]:
    """The parameters whose marks the array holds. Only scalars leave its devices."""
    origins = []
    value, is_there = _next_large_value(array, -np.inf)
    while is_there:
        if float(value) not in marks:
            raise ValueError(
                f"convert computes with the saved values for '{name_of(path)}', or casts them, "
                "which would spoil the moments. It may only move, copy, drop or fill elements. "
                "adopt itself casts to the fresh dtypes."
            )
        origins.append(marks[float(value)])
        value, is_there = _next_large_value(array, float(value))
    return origins


@jax.jit
def _next_large_value(array: jax.Array, last: float) -> tuple[jax.Array, jax.Array]:
    array = float32(array)
    is_next = _is_large(array) & (array > last)
    return jnp.min(array, where=is_next, initial=np.inf), is_next.any()


@jax.jit
def _fillings(array: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether some elements are no marks, and whether some of those are not zero."""
    is_filled = ~_is_large(float32(array))
    return is_filled.any(), (is_filled & (array != 0)).any()


def _is_large(array: jax.Array) -> jax.Array:
    low, high = _NEAR_MARKS
    # A cast to float16 makes a mark infinite.
    return ((abs(array) >= low) & (abs(array) <= high)) | (array == np.inf)
