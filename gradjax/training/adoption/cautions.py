"""What the report says of moments that carry over, but not quite as they were."""

from gradjax.core.registry import is_from_optax
from gradjax.core.sharding.types import on_host
from gradjax.core.trees import Path, name_of
from gradjax.training.adoption.arrays import loses_squares
from gradjax.training.adoption.conversion import Unconverted
from gradjax.training.adoption.parts import Leaf, Part
from gradjax.training.adoption.report import Notes, some_names


def add_notes(
    fresh: Part, saved: Part, taken: dict[Path, Leaf], conversion: Unconverted, notes: Notes
) -> None:
    """Adds the notes on one fresh part, which has `taken` these arrays from the saved one."""
    if not taken or fresh.weights:
        return
    flushed = [
        leaf.path
        for path, leaf in taken.items()
        if fresh.is_essential(path) and path[0] not in fresh.kind.copies
        if loses_squares(leaf.value, fresh.get(*path))
    ]
    if flushed:
        notes.add(
            f"Small values of {some_names(flushed)} become 0 in float16, and an optimizer that "
            "divides by them takes huge steps. Under gradjax.master_weights, 16-bit parameters "
            "have float32 moments.",
            warns=True,
        )
    ours, theirs = type(fresh.node.source), type(saved.node.source)
    if ours is not theirs and is_from_optax(ours) and is_from_optax(theirs) and fresh.held:
        notes.add(
            f"The {ours.__name__} at {name_of(fresh.place)} goes on from a {theirs.__name__}, "
            "which has the same fields but is another optimizer's. To start it afresh, adopt only "
            "the parameters: adopt(fresh, {'params': params}).",
            warns=True,
        )
    age = taken.get((fresh.kind.age,)) if fresh.kind.age else None
    if age is None or not (count := on_host(age.value).max()):
        return
    fields = [name for name in fresh.trees if name[0] not in fresh.kind.copies]
    young = [
        path
        for path in sorted(fresh.held)
        if any((*name, *path) not in taken for name in fields if path in fresh.trees[name])
        or not saved.held.issuperset(conversion.origins(path))
    ]
    if young:
        notes.add(
            f"The moments of {some_names(young)} start afresh in an optimizer that has counted "
            f"{count} steps, so it does not correct them as it would in a new run. Adam's first "
            "steps then reach up to six times the rate. Give these parameters an optimizer of "
            "their own, under a new label of optax.partition.",
            warns=True,
        )
    if grown := sorted(fresh.held & conversion.grown - set(young)):
        notes.add(
            f"The new elements of {some_names(grown)} have fresh moments under a count of {count}, "
            "so their first steps are larger than in a new run."
        )
