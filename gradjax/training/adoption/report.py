"""What `adopt` did with each array."""

import dataclasses
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from gradjax.core.trees import Path, name_of
from gradjax.training.adoption.carrying import GUARDS_RECORD_OF_LEAVES
from gradjax.training.adoption.parts import Part, leaves_of
from gradjax.training.adoption.plan import Plan

_MOST_LINES = 12


class Entry(NamedTuple):
    """An array that was started or dropped.

    Attributes:
        is_essential: Whether it is a parameter, a moment or the count of a schedule.
        line: What stands for it in the text. Arrays with the same line are counted together.
    """

    path: str
    is_essential: bool
    line: str

    @classmethod
    def of(cls, part: Part, path: Path, carried: Collection[Path]) -> "Entry":
        """Essential arrays and a train state's fields get a line each, other parts one in all.

        `carried` are the arrays of the same state that are carried over.
        """
        name = name_of(part.leaves[path].path)
        if part.is_essential(path):
            return cls(name, True, name)
        field = name_of((*part.path, *path[:1]))
        if part.is_train_state:
            return cls(name, False, field)
        is_about_leaves = path in GUARDS_RECORD_OF_LEAVES
        if is_about_leaves and any(leaf.path in carried for leaf in part.leaves.values()):
            return cls(name, False, f"{name_of(part.path)}: its record of each leaf")
        if path in part.settings:
            return cls(name, False, f"{field}: a setting")
        return cls(name, False, f"{name_of(part.path)}: {part.kind.title}")


@dataclasses.dataclass(frozen=True)
class AdoptionReport:
    """The second result of `adopt`. Print it, or write it to a log.

    Attributes:
        kept: The paths, in the new state, of the arrays that came from the saved one.
    """

    kept: list[str]
    _started: list[Entry]
    _dropped: list[Entry]
    _notes: tuple[str, ...] = ()

    @property
    def started(self) -> list[str]:
        """The paths of the new state's other arrays, which start afresh."""
        return [entry.path for entry in self._started]

    @property
    def dropped(self) -> list[str]:
        """The paths, in the saved state, of the arrays that found no place."""
        return [entry.path for entry in self._dropped]

    def __str__(self) -> str:
        """Counts the arrays, lists those that were dropped or started, and ends with any notes."""
        text = [
            f"Adopted {len(self.kept)} arrays, dropped {len(self.dropped)} and started "
            f"{len(self.started)}."
        ]
        for essential in (True, False):
            for verb, entries in (("Dropped", self._dropped), ("Started", self._started)):
                counts = Counter(e.line for e in entries if e.is_essential == essential)
                if counts:
                    subject = "parameters, moments or schedules" if essential else "other state"
                    text += [f"{verb} {subject}:", *_listed(counts)]
        return "\n".join([*text, *self._notes])


def report_of(plan: Plan, saved: list[Part]) -> AdoptionReport:
    """The report on a finished plan. `saved` are all the parts of the saved state."""
    return AdoptionReport(
        [name_of(leaf.path) for _, _, leaf in leaves_of(plan.fresh) if leaf.path in plan.sources],
        _left_out(plan.fresh, plan.sources),
        _left_out(saved, plan.used()),
        tuple(dict.fromkeys(plan.notes)),
    )


def _left_out(parts: list[Part], carried: Collection[Path]) -> list[Entry]:
    leaves = leaves_of(parts)
    return [Entry.of(part, path, carried) for part, path, x in leaves if x.path not in carried]


def _listed(counts: Counter[str]) -> list[str]:
    lines = [f"  {line}" + f" ({count} arrays)" * (count > 1) for line, count in counts.items()]
    if len(lines) > _MOST_LINES:
        return [*lines[:_MOST_LINES], f"  and {len(lines) - _MOST_LINES} more"]
    return lines
