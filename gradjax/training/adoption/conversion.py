"""`convert`: bringing the saved parameters, and each tree of their form, into the fresh form.

A call on a tree of marks shows where `convert` takes each parameter, and one on zeros whether it
adds anything. The weights are then converted at once. Moments wait for the match, which finds their
fresh counterparts.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradjax.core.numerics import float32
from gradjax.core.sharding.types import is_readable
from gradjax.core.states import arrays_in
from gradjax.core.trees import Path, Tree, name_of, some_of
from gradjax.training.adoption.arrays import dtype_of
from gradjax.training.adoption.forms import Form, full_like
from gradjax.training.adoption.parts import Leaf, Part, leaves_of
from gradjax.training.adoption.plan import Plan
from gradjax.training.adoption.weights import join_remainders
from gradjax.transforms.rounding.unprotected import endings

# Each saved parameter is marked with an odd number above this one. float32 holds those exactly, and
# a sum, a factor or a cast to 16 bits gives a number that is near them and yet no mark.
_FIRST_MARK = 2**20
_NEAR_MARKS = (2.0**12, 2.0**28)
# This stands for all values that are neither near the marks nor zero.
_INVENTED = 1.0

_CANNOT_CONVERT = (
    "They belong to parameters that convert moves, but do not have the parameters' form, so it "
    "cannot be applied to them."
)
_FROZEN = (
    "An optimizer's state does not show frozen parameters, so convert gets a scalar or nothing in "
    "their place. To give it whole trees, pass adopt dicts with the keys 'params' and 'opt_state'."
)


class Conversion:
    """The user's `convert`, between the forms of the saved and the fresh parameters."""

    def __init__(self, convert: Callable[[Tree, Tree], Tree], plan: Plan) -> None:
        _check_can_convert(convert, plan)
        self.convert = convert
        self.plan = plan
        self.fresh = Form("fresh", plan.fresh)
        self.saved = Form("saved", plan.saved)

    def prepare(self) -> None:
        """Carries the weights over, and leaves in the plan the saved arrays that may match."""
        plan = self.plan
        changed, filled = self._find_origins()
        self._check_adds_nothing(filled)
        join_remainders(plan)
        self.saved = Form("saved", plan.saved)
        targets: dict[Path, list[Path]] = {path: [] for path in self.saved.arrays}
        for path, origins in plan.origins.items():
            for origin in origins:
                targets[origin].append(path)
        dropped = {path for path in targets if not targets[path]}
        has_new_elements = plan.grown or not all(plan.origins.values())
        sizes = {sum(map(np.size, form.arrays.values())) for form in (self.saved, self.fresh)}
        plan.keeps_elements = len(sizes) == 1 and not (dropped or has_new_elements)
        self._set_aside(dropped, changed)

        settled = set(plan.reasons)
        if self.saved.weights and self.fresh.weights:
            for path, leaf in self._converted(self.saved.weights, self.fresh.weights).items():
                if plan.fits(self.fresh.weights[path], leaf):
                    plan.take(self.fresh.weights[path], leaf)
            settled |= {leaf.path for leaf in self.saved.weights.values()}
        plan.saved = [_renamed(part.without(settled), targets) for part in plan.saved]

    def applied(self, fresh: Part, saved: Part) -> Part:
        """The saved part, with its trees in the form that they have in the fresh part."""
        leaves = dict(saved.leaves)
        for name, tree in saved.trees.items():
            if self.saved.fits(tree):
                for path in tree:
                    del leaves[*name, *path]
                if name in fresh.trees and self.fresh.fits(fresh.trees[name]):
                    converted = self._converted(tree, fresh.trees[name])
                    leaves |= {(*name, *path): leaf for path, leaf in converted.items()}
        return saved.with_leaves(leaves)

    def _find_origins(self) -> tuple[set[Path], list[Path]]:
        """Calls `convert` on marks.

        Returns the saved parameters that it does not pass on, and the fresh ones that it fills with
        values of its own.
        """
        plan = self.plan
        marks = {_FIRST_MARK + 2.0 * n + 1: path for n, path in enumerate(self.saved.arrays)}
        marked = {
            path: full_like(self.fresh.beside(self.saved.arrays[path]), mark)
            for mark, path in marks.items()
        }
        result = self._call(marked, {})
        passed_on = {id(marked[path]): [mark] for mark, path in marks.items()}
        found = {p: passed_on.get(id(x)) or _values_in(p, x, marks) for p, x in result.items()}
        plan.origins = {path: [marks[x] for x in found[path] if x in marks] for path in result}
        if not any(plan.origins.values()):
            raise ValueError(
                "convert passes on no saved parameter, so the run would start from nothing. It is "
                "called as convert(saved_tree, fresh_tree), and must return values of the first."
            )
        if filled := [path for path in result if _INVENTED in found[path]]:
            plan.warn(
                f"convert fills {some_of(map(name_of, filled))} with values of its own, which the "
                "moments get too. Take new elements from its second argument, the fresh tree."
            )
        plan.grown = {path for path in result if 0 < len(plan.origins[path]) < len(found[path])}
        changed = {path for path in marked if result.get(path) is not marked[path]}
        grown_in_place = {path for path in plan.grown if plan.origins[path] == [path]}
        plan.keeps_leaves = changed <= grown_in_place and self.fresh.arrays.keys() <= marked.keys()
        return changed, filled

    def _check_adds_nothing(self, filled: list[Path]) -> None:
        """A small term, such as noise, is rounded away beside a mark, but shows beside a zero."""
        zeros = {p: full_like(self.fresh.beside(x), 0) for p, x in self.saved.arrays.items()}
        for path, array in self._call(zeros, {}).items():
            if self.plan.origins[path] and path not in filled and array.any():
                raise _computes(path)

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

        names = {leaf.path: path for path, leaf in self.saved.weights.items()}
        for part in plan.saved:
            if part.has_figures_by_leaf and not plan.keeps_leaves:
                plan.refuse(part.leaves.values(), _CANNOT_CONVERT)
            trees = list(part.trees.values())
            if part.is_model:
                trees = [{names.get(leaf.path, leaf.path): leaf} for leaf in part.weights]
            for tree in trees:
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
        try:
            result = dict(arrays_in(self.convert(self.saved.whole(saved), self.fresh.whole(fresh))))
        except Exception as error:
            if self.saved.is_partial or self.fresh.is_partial:
                error.add_note(_FROZEN)
            raise
        if fault := self.fresh.fault_of(result):
            raise ValueError(
                f"convert returned {fault}. It must return a tree with the paths and shapes of its "
                "second argument." + f" {_FROZEN}" * self.saved.is_partial
            )
        return result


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


def _values_in(path: Path, array: Any, marks: Collection[float]) -> list[float]:
    """Which marks the array holds, and whether 0 or `_INVENTED`. Only scalars leave its devices."""
    values = []
    value, is_there = _next_value(array, -np.inf)
    while is_there:
        values.append(float(value))
        if values[-1] not in marks and values[-1] not in (0, _INVENTED):
            raise _computes(path)
        value, is_there = _next_value(array, values[-1])
    return values


def _computes(path: Path) -> ValueError:
    return ValueError(
        f"convert computes with the saved values for '{name_of(path)}', or casts them, which would "
        "spoil the moments. It may only move, copy, drop or fill elements. adopt itself casts to "
        "the fresh dtypes."
    )


@jax.jit
def _next_value(array: jax.Array, last: float) -> tuple[jax.Array, jax.Array]:
    low, high = _NEAR_MARKS
    array = float32(array)
    # A cast to float16 makes a mark infinite.
    is_near = ((abs(array) >= low) & (abs(array) <= high)) | (array == np.inf)
    values = jnp.where(is_near | (array == 0), array, _INVENTED)
    return jnp.min(values, where=values > last, initial=np.inf), (values > last).any()
