"""Which saved arrays may be dropped, and the errors for those that may not."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from gradjax.core.optax_states import SCHEDULE, TRAIN_STATE
from gradjax.core.registry import kind_of
from gradjax.core.states import fields_of, is_chain
from gradjax.core.trees import Path, Tree, name_of
from gradjax.training.adoption.parts import Leaf, Part, leaves_of, parameters_in
from gradjax.training.adoption.report import some_names

_USE_CONVERT = (
    "If the model's layers have other names or shapes now, pass convert=, a function that takes a "
    "saved tree and a fresh one, and returns the saved values in the form of the fresh."
)


class Losses:
    """The argument `allow_dropped`, and what `adopt` learns about arrays that it cannot carry.

    Attributes:
        listed: The saved arrays that a prefix covers, or whose parameter it covers.
        reasons: Why some saved arrays cannot be carried, and what to do. These count as essential.
        discarded: The saved arrays that `convert` leaves out, and so needs no permission to drop.
    """

    def __init__(self, allow_dropped: Any, saved: list[Part]) -> None:
        prefixes = _prefixes_in(allow_dropped)
        self.allows_all = allow_dropped is True
        self.reasons: dict[Path, str] = {}
        self.discarded: set[Path] = set()
        self.listed: set[Path] = set()
        for part, path, leaf in leaves_of(saved) if prefixes else ():
            is_moment = path[1:] and not part.is_like(TRAIN_STATE)
            paths = [leaf.path, ("params", *path[1:])] if is_moment else [leaf.path]
            if any(f"{name_of(own)}/".startswith(prefixes) for own in paths):
                self.listed.add(leaf.path)

    def lists_all_of(self, part: Part) -> bool:
        """Whether prefixes cover the whole part."""
        return all(leaf.path in self.listed for leaf in part.leaves.values())

    def explain(self, leaves: Iterable[Leaf], reason: str) -> None:
        """Notes why these arrays will be dropped."""
        self.reasons |= {leaf.path: reason for leaf in leaves}

    def check(
        self, used: Collection[Path], fresh: list[Part], saved: list[Part], raw: Tree
    ) -> None:
        """Raises if an essential array is neither used nor given up. `raw` is the saved state."""
        lost = {
            leaf.path: part
            for part, path, leaf in leaves_of(saved)
            if part.is_essential(path) or leaf.path in self.reasons
            if not any(leaf.path in paths for paths in (used, self.listed, self.discarded))
        }
        if not lost:
            return
        if _is_another_model(used, lost, fresh, saved, raw):
            advice = _advice_on_keys(raw) or _USE_CONVERT
            raise ValueError(
                "No saved parameter has a place in the fresh state, so the run would start from "
                f"nothing. The saved state has {some_names(lost)}. {advice}"
            )
        if self.allows_all:
            return
        fault = (
            "The fresh state has no place for these saved parameters, moments or schedule counts: "
            f"{some_names(lost)}."
        )
        has_multiplier = any(p.kind.schedule_count and not p.is_like(SCHEDULE) for p in fresh)
        if has_multiplier and all(part.is_like(SCHEDULE) for part in lost.values()):
            raise ValueError(
                f"{fault} If the lr_multiplier of adaptive_batch takes over from that schedule, it "
                "goes on from the saved number of calls, and nothing is lost: pass "
                f"allow_dropped={list(map(name_of, lost))}."
            )
        reasons = dict.fromkeys(self.reasons[path] for path in lost if path in self.reasons)
        usual = f"Check that it has the same optimizer and trains the same leaves. {_USE_CONVERT}"
        raise ValueError(
            f"{fault} {' '.join(reasons) or _advice_on_keys(raw) or usual} To go on without them, "
            "list prefixes of their paths in allow_dropped, or pass allow_dropped=True."
        )


def _prefixes_in(allow_dropped: Any) -> tuple[str, ...]:
    listed = [] if isinstance(allow_dropped, bool) else allow_dropped
    listed = [listed] if isinstance(listed, str) else listed
    is_collection = isinstance(listed, (list, tuple, set))
    if not is_collection or not all(isinstance(prefix, str) for prefix in listed):
        raise ValueError(
            "allow_dropped must be True, False or a list of path prefixes such as "
            f"['params/head'], got {allow_dropped!r}."
        )
    return tuple(f"{prefix.strip('/')}/" for prefix in listed)


def _is_another_model(
    used: Collection[Path], lost: Collection[Path], fresh: list[Part], saved: list[Part], raw: Tree
) -> bool:
    """Whether not one parameter has matched. A state without parameters has its moments tell."""
    ours, theirs = set(parameters_in(fresh)), set(parameters_in(saved))
    if ours and theirs:
        return theirs.isdisjoint(used) and not theirs.isdisjoint(lost)
    if any(
        leaf.path in used
        for part in saved
        for tree in part.trees.values()
        for leaf in tree.values()
    ):
        return False
    if not used and _advice_on_keys(raw):
        return True
    # The moments in a partition need not show the whole model.
    is_whole = all(part.scope is None for part in fresh + saved)
    ours, theirs = ({path for part in parts for path in part.held} for parts in (fresh, saved))
    return is_whole and bool(ours) and bool(theirs) and ours.isdisjoint(theirs)


def _advice_on_keys(saved: Tree) -> str | None:
    """What to do if `saved` is a dict whose keys fit no train state, wrapper or chain."""
    fields = fields_of(saved) or {}
    is_known = (
        kind_of(saved, fields) or is_chain(saved, fields) or {"params", "opt_state"} & {*fields}
    )
    if is_known or not isinstance(saved, Mapping):
        return None
    return (
        f"saved has the keys {list(saved)[:5]}, unlike a train state. Pass the part that fresh "
        "stands for, or a dict with the keys 'params', 'opt_state' and 'step'."
    )
