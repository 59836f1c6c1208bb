"""`allow_dropped`, and the errors for saved arrays that would be dropped without it."""

from collections.abc import Mapping
from typing import Any

from gradjax.core.registry import kind_of
from gradjax.core.states import fields_of, is_chain
from gradjax.core.trees import Path, Tree, name_of, some_of
from gradjax.training.adoption.parts import Part, leaves_of, shown_parameters
from gradjax.training.adoption.plan import Plan

_USE_CONVERT = (
    "If the model's layers have other names or shapes now, pass convert=, a function that takes a "
    "saved tree and a fresh one, and returns the saved values in the form of the fresh."
)


def given_up(allow_dropped: Any, saved: list[Part]) -> set[Path]:
    """The saved arrays that a listed prefix covers, or whose parameter it covers."""
    listed = [] if isinstance(allow_dropped, bool) else allow_dropped
    listed = [listed] if isinstance(listed, str) else listed
    is_collection = isinstance(listed, (list, tuple, set))
    if not is_collection or not all(isinstance(prefix, str) for prefix in listed):
        raise ValueError(
            "allow_dropped must be True, False or a list of path prefixes such as "
            f"['params/head'], got {allow_dropped!r}."
        )
    prefixes = tuple(f"{prefix.strip('/')}/" for prefix in listed)
    covered = set()
    for part, path, leaf in leaves_of(saved):
        is_moment = path[1:] and not part.is_train_state
        paths = [leaf.path, ("params", *path[1:])] if is_moment else [leaf.path]
        if any(f"{name_of(own)}/".startswith(prefixes) for own in paths):
            covered.add(leaf.path)
    return covered


def check(plan: Plan, saved: list[Part], state: Tree, allows_all: bool) -> None:
    """Raises if an essential array is neither used nor given up. `saved` are `state`'s parts."""
    used = plan.used()
    lost = {
        leaf.path: part
        for part, path, leaf in leaves_of(saved)
        if part.is_essential(path) or leaf.path in plan.reasons
        if leaf.path not in used and leaf.path not in plan.given_up
    }
    if not lost:
        return
    names = some_of(map(name_of, lost))
    on_keys = _advice_on_keys(state)
    only_schedules = all(part.is_schedule for part in lost.values())
    if (on_keys and not used) or (not only_schedules and _is_another_model(plan, saved)):
        raise ValueError(
            "No saved parameter has a place in the fresh state, so the run would start from "
            f"nothing. The saved state has {names}. {on_keys or _USE_CONVERT}"
        )
    if allows_all:
        return
    fault = (
        "The fresh state has no place for these saved parameters, moments or schedule counts: "
        f"{names}."
    )
    has_multiplier = any(p.kind.schedule_count and not p.is_schedule for p in plan.fresh)
    if has_multiplier and only_schedules:
        raise ValueError(
            f"{fault} If the lr_multiplier of adaptive_batch takes over from that schedule, it "
            "goes on from the saved number of calls, and nothing is lost: pass "
            f"allow_dropped={list(map(name_of, lost))}."
        )
    reasons = dict.fromkeys(plan.reasons[path] for path in lost if path in plan.reasons)
    usual = f"Check that it has the same optimizer and trains the same leaves. {_USE_CONVERT}"
    raise ValueError(
        f"{fault} {' '.join(reasons) or on_keys or usual} To go on without them, list prefixes of "
        "their paths in allow_dropped, or pass allow_dropped=True."
    )


def _is_another_model(plan: Plan, saved: list[Part]) -> bool:
    """Whether not one parameter has matched, although no `convert` was given."""
    if plan.converts or any(x.path in plan.sources for part in plan.fresh for x in part.weights):
        return False
    # The moments in a partition need not show the whole model.
    fresh, saved = ([p for p in parts if p.scope is None] for parts in (plan.fresh, saved))
    ours, theirs = shown_parameters(fresh, saved)
    return bool(ours) and ours.isdisjoint(theirs)


def _advice_on_keys(saved: Tree) -> str | None:
    """What to do if `saved` is a dict whose keys fit no train state, wrapper or chain."""
    fields = fields_of(saved) or {}
    is_known = kind_of(saved, fields) or is_chain(saved, fields)
    if is_known or {"params", "opt_state"} & set(fields) or not isinstance(saved, Mapping):
        return None
    return (
        f"saved has the keys {list(saved)[:5]}, unlike a train state. Pass the part that fresh "
        "stands for, or a dict with the keys 'params', 'opt_state' and 'step'."
    )
