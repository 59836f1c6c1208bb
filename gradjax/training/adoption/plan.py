"""What `adopt` has decided so far. Each of its steps reads this record and adds to it."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from dataclasses import field
from typing import Any

from gradjax.core.trees import Path, name_of, some_of
from gradjax.training.adoption.arrays import misfit
from gradjax.training.adoption.parts import Leaf, Part


@dataclasses.dataclass
class Plan:
    """The two states, and what is to become of their arrays.

    Attributes:
        saved: The saved parts that are left to be carried over.
        allow_dropped: The prefixes in that argument, each ending in a slash, or else `True`.
        given_up: The saved arrays that a prefix in `allow_dropped` covers, or that `convert` drops.
        converts: Whether the user has passed `convert`.
        values: The new values, by their fresh paths. All other arrays stay as in the fresh state.
        sources: For the values that are carried over, the saved arrays that went into them.
        reasons: Why some saved arrays cannot be carried over. They then count as essential.
        notes: What the report says beyond its lists.
        origins: For each fresh parameter, the saved ones from which `convert` takes its elements.
        grown: The fresh parameters to which `convert` gives saved elements and others too.
        keeps_leaves: Whether `convert` leaves each parameter in its place, where it may grow.
    """

    fresh: list[Part]
    saved: list[Part]
    allow_dropped: tuple[str, ...] | bool
    converts: bool
    given_up: set[Path] = field(default_factory=set)
    values: dict[Path, Any] = field(default_factory=dict)
    sources: dict[Path, tuple[Path, ...]] = field(default_factory=dict)
    reasons: dict[Path, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    origins: dict[Path, list[Path]] = field(default_factory=dict)
    grown: set[Path] = field(default_factory=set)
    keeps_leaves: bool = True

    def runs(self) -> Iterator["Plan"]:
        """Views of the plan: one for each of several train states, and one for all other parts."""
        ours, theirs = (
            {part.path for part in parts if part.is_train_state}
            for parts in (self.fresh, self.saved)
        )
        paths = sorted(ours & theirs) if len(ours | theirs) > 1 else []

        def run_of(part: Part) -> Path | None:
            return next((path for path in paths if part.path[: len(path)] == path), None)

        for run in [*paths, None]:
            fresh = [part for part in self.fresh if run_of(part) == run]
            saved = [part for part in self.saved if run_of(part) == run]
            yield dataclasses.replace(self, fresh=fresh, saved=saved)

    def fresh_weights(self) -> dict[Path, Any]:
        """The model's arrays in the fresh state, by their paths."""
        return {leaf.path: leaf.value for part in self.fresh for leaf in part.weights}

    def origins_of(self, parameter: Path) -> list[Path]:
        """The saved parameters from which a fresh one comes."""
        return self.origins.get(parameter, [parameter])

    def used(self) -> set[Path]:
        """The saved arrays that are carried over."""
        return {path for paths in self.sources.values() for path in paths}

    def lists(self, path: Path) -> bool:
        """Whether a prefix in `allow_dropped` covers the path."""
        prefixes = () if isinstance(self.allow_dropped, bool) else self.allow_dropped
        return f"{name_of(path)}/".startswith(prefixes)

    def gives_up(self, saved: Part) -> bool:
        """Whether the user has given up the whole part."""
        return all(leaf.path in self.given_up for leaf in saved.leaves.values())

    def fits(self, fresh: Leaf, saved: Leaf) -> bool:
        """Whether one can take the other's place. If not, the user must have given it up."""
        fault = misfit(saved.value, fresh.value)
        if fault and saved.path not in self.given_up:
            raise ValueError(
                f"'{name_of(saved.path)}' {fault} To start this array again, list a prefix of its "
                "path in allow_dropped."
            )
        return not fault

    def take(self, fresh: Leaf, saved: Leaf) -> None:
        """Carries an array over."""
        self.values[fresh.path] = saved.value
        self.sources[fresh.path] = saved.sources

    def refuse(self, saved: Iterable[Leaf], reason: str) -> None:
        """Records why these arrays are not carried over."""
        self.reasons |= {leaf.path: reason for leaf in saved}

    def tolerate(self, harm: str, fix: str, paths: Collection[Path]) -> None:
        """Notes a harm to these arrays if `allow_dropped` covers them, and else raises."""
        uncovered = [path for path in paths if path not in self.given_up and not self.lists(path)]
        if uncovered and self.allow_dropped is not True:
            raise ValueError(
                f"{harm} {fix} To go on all the same, pass allow_dropped=True, or list prefixes "
                f"of {some_of(map(name_of, uncovered))} in it."
            )
        self.notes.append(harm)
