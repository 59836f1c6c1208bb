"""`convert`: bringing the saved parameters, and each tree of their form, into the fresh form."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from gradjax.core.optax_states import TRAIN_STATE
from gradjax.core.sharding.types import is_readable
from gradjax.core.trees import Path
from gradjax.training.adoption import remainders
from gradjax.training.adoption.carrying import fits
from gradjax.training.adoption.forms import Form
from gradjax.training.adoption.losses import Losses
from gradjax.training.adoption.parts import Leaf, Part, leaves_of, parameters_in
from gradjax.training.adoption.report import Notes, some_names
from gradjax.training.adoption.tracing import Convert, Trace

_CANNOT_CONVERT = (
    "They belong to parameters that convert moves, but do not have the parameters' form, so it "
    "cannot be applied to them."
)


class Unconverted:
    """How the saved parameters become the fresh ones without `convert`: each keeps its path.

    Attributes:
        fresh: The fresh parts that are left to be matched.
        saved: The saved ones.
        weights: The sources of the parameters that need no match, by their fresh paths.
        filled: The arrays that `convert` has made without any saved element, by their fresh paths.
        grown: The parameters of which only some elements are saved ones.
        has_same_leaves: Whether each parameter is still in its place, where it may have grown.
        has_same_elements: Whether the fresh parameters are the saved ones, perhaps rearranged.
    """

    def __init__(self, fresh: list[Part], saved: list[Part]) -> None:
        self.fresh = fresh
        self.saved = saved
        self.weights: dict[Path, Leaf] = {}
        self.filled: dict[Path, Any] = {}
        self.grown: frozenset[Path] = frozenset()
        self.has_same_leaves = _have_same_leaves(fresh, saved)
        self.has_same_elements = self.has_same_leaves

    def origins(self, path: Path) -> Iterable[Path]:
        """The paths of the saved parameters from which a fresh one comes."""
        return [path]

    def applied(self, fresh: Part, saved: Part) -> Part:
        """The saved part, with its trees in the form that they have in the fresh part."""
        return saved


class Conversion(Unconverted):
    """How the saved parameters become the fresh ones under `convert`."""

    def __init__(
        self, convert: Convert, fresh: list[Part], saved: list[Part], losses: Losses, notes: Notes
    ) -> None:
        _check_can_convert(convert, fresh, saved)
        super().__init__(fresh, remainders.merged(saved, fresh))
        new = Form("fresh", fresh)
        old = Form("saved", self.saved)
        self.trace = trace = Trace(convert, old, new)
        self.grown = trace.grown
        self.has_same_leaves = trace.has_same_leaves
        self.has_same_elements = trace.has_same_elements
        if trace.invented:
            notes.add(
                f"convert fills {some_names(trace.invented)} with values of its own, which the "
                "moments get too. Take new elements from its second argument, the fresh tree.",
                warns=True,
            )

        done = {leaf.path for part in self.saved for leaf in self._out_of_reach(part, losses)}
        if old.weights and new.weights:
            converted = self._converted(old.weights, new.weights)
            self.weights = {
                new.weights[path].path: leaf
                for path, leaf in converted.items()
                if fits(leaf, new.weights[path].value, losses)
            }
            fresh = [part.without({leaf.path for leaf in new.weights.values()}) for part in fresh]
            done |= {leaf.path for leaf in old.weights.values()}
        saved = [self._with_fresh_names(part.without(done)) for part in self.saved]
        self.fresh, self.saved = (
            [part for part in parts if part.leaves or part.is_like(TRAIN_STATE)]
            for parts in (fresh, saved)
        )

    def origins(self, path: Path) -> Iterable[Path]:
        """The paths of the saved parameters from which a fresh one comes."""
        return self.trace.origins.get(path, [path])

    def applied(self, fresh: Part, saved: Part) -> Part:
        """The saved part, with its trees in the form that they have in the fresh part."""
        leaves = dict(saved.leaves)
        for name, tree in saved.trees.items():
            if self.trace.saved.fits(tree):
                for path in tree:
                    del leaves[*name, *path]
                if name in fresh.trees and self.trace.fresh.fits(fresh.trees[name]):
                    converted = self._converted(tree, fresh.trees[name])
                    leaves |= {(*name, *path): leaf for path, leaf in converted.items()}
        return saved.with_leaves(leaves)

    def _converted(self, saved: dict[Path, Leaf], fresh: dict[Path, Leaf]) -> dict[Path, Leaf]:
        """The arrays of the fresh tree that have saved elements. New ones go to `filled`."""
        arrays = [{path: leaf.value for path, leaf in tree.items()} for tree in (saved, fresh)]
        result = self.trace.call(*arrays)
        leaves = {}
        for path, leaf in fresh.items():
            sources = [saved[origin] for origin in self.origins(path) if origin in saved]
            paths = [own for source in sources for own in source.sources]
            if paths:
                leaves[path] = Leaf(paths[0], result[path], tuple(paths[1:]))
            elif not self.origins(path):
                self.filled[leaf.path] = result[path]
        return leaves

    def _out_of_reach(self, part: Part, losses: Losses) -> list[Leaf]:
        """The part's arrays that lose their meaning. `losses` learns of those and dropped ones."""
        if not self.has_same_leaves and part.has_figures_by_leaf:
            losses.explain(part.leaves.values(), _CANNOT_CONVERT)
            return list(part.leaves.values())
        if not self.has_same_leaves and part.names_its_leaves:
            return [part.leaves[path] for path in part.kind.about_subject or part.leaves]

        form = self.trace.saved
        weights = {leaf.path: path for path, leaf in form.weights.items()}
        trees = list(part.trees.values())
        if part.is_model:
            trees = [{weights.get(leaf.path, leaf.path): leaf} for leaf in part.weights]
        lost = []
        for tree in trees:
            if form.fits(tree):
                dropped = [leaf for path, leaf in tree.items() if not self.trace.targets[path]]
                losses.discarded.update(*(leaf.sources for leaf in dropped))
            else:
                lost += [leaf for path, leaf in tree.items() if self.trace.touches(path)]
        losses.explain(lost, _CANNOT_CONVERT)
        return lost

    def _with_fresh_names(self, part: Part) -> Part:
        """The part, whose parameters can now be compared with those of a fresh one."""

        def renamed(paths: frozenset[Path]) -> frozenset[Path]:
            return frozenset(new for old in paths for new in self.trace.targets.get(old, [old]))

        scope = None if part.scope is None else renamed(part.scope)
        return dataclasses.replace(part, parameters=renamed(part.parameters), scope=scope)


def _have_same_leaves(fresh: list[Part], saved: list[Part]) -> bool:
    """Whether the parameters, or else the moments, have the same paths as far as both show them."""
    weights = [set(parameters_in(parts).values()) for parts in (fresh, saved)]
    moments = [
        {path for part in parts if not part.weights for path in part.held}
        for parts in (fresh, saved)
    ]
    return next((ours == theirs for ours, theirs in (weights, moments) if ours and theirs), True)


def _check_can_convert(convert: Any, fresh: list[Part], saved: list[Part]) -> None:
    if not callable(convert):
        raise ValueError(
            "convert must be a function that takes a saved tree and a fresh one, and returns the "
            f"saved values in the form of the fresh. Got a {type(convert).__name__}."
        )
    if any(sum(part.is_like(TRAIN_STATE) for part in parts) > 1 for parts in (fresh, saved)):
        raise ValueError(
            "convert is for one model, but there are several train states. Adopt each on its own."
        )
    if not all(is_readable(leaf.value) for _, _, leaf in leaves_of(fresh)):
        raise ValueError(
            "convert needs the fresh values, but the fresh state holds only shapes. Pass a state "
            "with real arrays."
        )
