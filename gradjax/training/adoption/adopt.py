"""`adopt`: the checks of its arguments, its steps in their order, and its report.

Both states are cut into parts, one for each transform. The steps then fill a `Plan`, which says
where each new array comes from. Only a plan that loses nothing unasked is carried out.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import optax
from jax import Array

from gradjax.core import checks
from gradjax.core.registry import kind_of
from gradjax.core.states import fields_of, is_chain, with_arrays
from gradjax.core.trees import Path, Tree, name_of, some_of
from gradjax.pipeline.adaptive_batch import AdaptiveBatchState
from gradjax.training.adoption import carrying, progress, weights
from gradjax.training.adoption.conversion import Conversion
from gradjax.training.adoption.matching import match
from gradjax.training.adoption.parts import Part, leaves_of, parts_of, shown_parameters
from gradjax.training.adoption.plan import Plan

_MOST_LINES = 12
_USE_CONVERT = (
    "If the model's layers have other names or shapes now, pass convert=, a function that takes a "
    "saved tree and a fresh one, and returns the saved values in the form of the fresh."
)


@dataclasses.dataclass(frozen=True)
class AdoptionReport:
    """The second result of `adopt`. Print it, or write it to a log.

    Attributes:
        kept: The paths, in the new state, of the arrays that came from the saved one.
        started: The paths of the new state's other arrays, which start afresh.
        dropped: The paths, in the saved state, of the arrays that found no place.
    """

    kept: list[str]
    started: list[str]
    dropped: list[str]
    _text: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        """Counts the arrays, lists those that were dropped or started, and ends with any notes."""
        return self._text


def adopt(
    fresh: Tree,
    saved: Tree,
    *,
    allow_dropped: bool | str | Sequence[str] = False,
    convert: Callable[[Tree, Tree], Tree] | None = None,
) -> tuple[Tree, AdoptionReport]:
    """Fills a freshly built state from a saved one of another shape. Returns it, and a report.

    The states of single transforms match by their field names and parameter paths, and not by their
    place in a chain. Moments and schedules follow their parameters to other partition labels, if
    those that come together have counted the same steps. Two states that nothing tells apart, such
    as those of two `optax.trace`, are an error unless they have kept their places.

    Parameters, `step`, moments, schedule counts, dynamic loss scales, histories and the diverged
    mark carry over. Settings, dtypes and shardings come from `fresh`, and it is an error if a dtype
    cannot hold the saved values. Between float32 and `master_weights`, parameters lose no bit.
    Without the parameters in both states, the remainders then start again or are dropped. A
    `window` keeps its latest values, and a history for other leaves or groups starts again. From
    `skip_nonfinite` to a `TrainState`, the guard carries over and gives `step`.

    An open batch goes on if the parameters and any fp8 state are the same, also from `MultiSteps`
    to `accumulate`, if `MultiSteps` has kept the mean, as it does by default. It cannot go on the
    other way round.

    A new counter starts at the saved run's number of calls, or inside `accumulate` at its number of
    updates. So does a schedule that has moved across `accumulate`, or takes over from
    `lr_multiplier`. Any other new schedule starts at 0. An optimizer that begins with a copy of the
    parameters, such as a schedule-free one, gets the adopted ones. fp8 state follows the loss
    scale.

    An array that already has the right dtype and sharding is not copied, so do not use `saved`
    after you have donated the result. NumPy arrays go to the devices, and need room beside `fresh`.

    Args:
        fresh: A Flax or gradjax `TrainState`, an optax state, or `nnx.state(optimizer)`.
        saved: Any of those, or the plain dicts and lists that Orbax or `flax.serialization`
            restore without a target. On either side, a dict of your own needs the keys of a train
            state: `"params"`, `"opt_state"` or both, and `"step"` if you have it. Without `"step"`,
            the step is worked out from the optimizer's counters. If `saved` has no parameters,
            build `fresh` with the saved ones.
        allow_dropped: Dropping parameters, moments, a schedule's count or an open batch is an
            error, unless this is true or lists prefixes of their saved paths. So is a new
            parameter in an Adam that goes on. Every array of a state that is neither optax's nor
            gradjax's counts as a moment. The prefix of a parameter covers its moments. Only a
            listed prefix lets an array go that does not fit, lets all parameters go, or settles an
            ambiguous match.
        convert: For a model whose tree has changed. `convert(saved_tree, fresh_tree)` returns the
            saved values in the form of the fresh tree, so both states must hold the parameters.
            It may move, copy or drop elements, and take new ones from the fresh tree. It may not
            compute with them, or choose them by their values. It is called on the parameters and
            on each tree of their form, such as a moment, and first on two made-up trees, which
            show what it does. Its trees are whole, with zeros in the holes of a partition. They
            hold bare arrays, without the boxes of Flax, and 16-bit ones come as float32 where
            dtypes differ or there are remainders. It cannot be applied to factored moments, batch
            statistics, fp8 state or a history for each leaf. If it moves their parameters,
            `allow_dropped` must cover them.

    Returns:
        The state, and a report with the lists of paths `kept`, `started` and `dropped`. Its text
        ends with notes on anything that could not be carried over exactly.

    Examples:
        >>> old = optax.adam(0.1)
        >>> _, saved = old.update(jnp.ones(2), old.init(jnp.ones(2)))
        >>> new = gradjax.skip_nonfinite(optax.chain(gradjax.clip_by_global_norm(1.0), old))
        >>> state, report = gradjax.adopt(new.init(jnp.ones(2)), saved)
        >>> report.kept
        ['inner_state/1/0/count', 'inner_state/1/0/mu', 'inner_state/1/0/nu']
    """
    checks.on_host("adopt", (fresh, saved), "Call it outside jit.")
    _check_is_fresh(fresh, saved)
    fresh_parts = parts_of(fresh)
    saved_parts = parts_of(saved, like=fresh_parts)
    _check_is_state(saved_parts)
    plan = Plan(fresh_parts, saved_parts, _prefixes(allow_dropped), converts=convert is not None)
    for part, path, leaf in leaves_of(saved_parts):
        is_moment = path[1:] and not part.is_train_state
        if plan.lists(leaf.path) or (is_moment and plan.lists(("params", *path[1:]))):
            plan.given_up.add(leaf.path)

    conversion = None if convert is None else Conversion(convert, plan)
    if conversion is None:
        weights.join_remainders(plan)
    for run in plan.runs():
        _continue_run(run, conversion)
    weights.start_copies(plan)
    weights.split_remainders(plan)
    weights.note_rounding(plan)

    _check_nothing_is_lost(plan, saved_parts, saved)
    return with_arrays(fresh, plan.new_arrays()), _report(plan, saved_parts)


def _continue_run(run: Plan, conversion: Conversion | None) -> None:
    """Matches the parts of one run, and takes or works out their arrays."""
    sources = match(run, progress.with_fresh_accumulators(run))
    if conversion:
        sources = {part: conversion.applied(part, source) for part, source in sources.items()}
    for part in run.fresh:
        if part in sources:
            carrying.carry(run, part, sources[part])
        progress.work_out_count(run, part, sources.get(part))
    weights.rescale_fp8_state(run)
    progress.carry_open_batches(run, sources)


def _prefixes(allow_dropped: Any) -> tuple[str, ...] | bool:
    if isinstance(allow_dropped, bool):
        return allow_dropped
    listed = [allow_dropped] if isinstance(allow_dropped, str) else allow_dropped
    is_collection = isinstance(listed, (list, tuple, set))
    if not is_collection or not all(isinstance(prefix, str) for prefix in listed):
        raise ValueError(
            "allow_dropped must be True, False or a list of path prefixes such as "
            f"['params/head'], got {allow_dropped!r}."
        )
    return tuple(f"{prefix.strip('/')}/" for prefix in listed)


def _check_nothing_is_lost(plan: Plan, saved: list[Part], state: Tree) -> None:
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
    if plan.allow_dropped is True:
        return
    fault = (
        "The fresh state has no place for these saved parameters, moments or schedule counts: "
        f"{names}."
    )
    has_multiplier = any(part.kind.cls is AdaptiveBatchState for part in plan.fresh)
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


def _check_is_fresh(fresh: Tree, saved: Tree) -> None:
    if fresh is None or saved is None:
        raise ValueError(
            "adopt needs two states, but was given None. If there is no checkpoint yet, go on with "
            "the fresh state itself."
        )
    if isinstance(fresh, optax.GradientTransformation):
        raise ValueError("fresh must be a state, but is a transform. Pass tx.init(params).")
    is_restored = isinstance(fresh, dict) and type(fresh.get("opt_state")) in (dict, list)
    if is_restored and dataclasses.is_dataclass(saved):
        raise ValueError(
            "fresh is a restored checkpoint and saved is a live state, so the arguments seem to "
            "be swapped. Call adopt(fresh, saved)."
        )


def _check_is_state(parts: list[Part]) -> None:
    for _, _, leaf in leaves_of(parts):
        if not isinstance(leaf.value, (Array, np.ndarray, np.generic, int, float)):
            raise ValueError(
                f"saved must hold arrays, but has a {type(leaf.value).__name__}. Pass a state, or "
                "what Orbax or flax.serialization.msgpack_restore returns."
            )


def _report(plan: Plan, saved: list[Part]) -> AdoptionReport:
    """The report on a finished plan. `saved` are all the parts of the saved state."""
    used = plan.used()
    kept = [name_of(x.path) for _, _, x in leaves_of(plan.fresh) if x.path in plan.sources]
    started = [name_of(x.path) for _, _, x in leaves_of(plan.fresh) if x.path not in plan.sources]
    dropped = [name_of(x.path) for _, _, x in leaves_of(saved) if x.path not in used]
    text = [f"Adopted {len(kept)} arrays, dropped {len(dropped)} and started {len(started)}."]
    for essential, subject in [(True, "parameters, moments or schedules"), (False, "other state")]:
        text += _listed(f"Dropped {subject}:", saved, used, essential)
        text += _listed(f"Started {subject}:", plan.fresh, plan.sources, essential)
    return AdoptionReport(kept, started, dropped, "\n".join([*text, *dict.fromkeys(plan.notes)]))


def _listed(title: str, parts: list[Part], carried: Collection[Path], essential: bool) -> list[str]:
    """Lists the essential arrays that are not `carried` over, or else the other ones."""
    counts = Counter(
        _line(part, path, carried)
        for part, path, leaf in leaves_of(parts)
        if leaf.path not in carried and part.is_essential(path) == essential
    )
    lines = [f"  {line} ({n} arrays)" if n > 1 else f"  {line}" for line, n in counts.items()]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"  and {len(lines) - _MOST_LINES} more"]
    return [title, *lines] if lines else []


def _line(part: Part, path: Path, carried: Collection[Path]) -> str:
    """Essential arrays and a train state's fields get a line each, other parts one in all."""
    if part.is_essential(path):
        return name_of(part.leaves[path].path)
    field = name_of((*part.path, *path[:1]))
    if part.is_train_state:
        return field
    is_about_leaves = path in carrying.GUARDS_RECORD_OF_LEAVES
    if is_about_leaves and any(x.path in carried for x in part.leaves.values()):
        return f"{name_of(part.path)}: its record of each leaf"
    if path in part.settings:
        return f"{field}: a setting"
    return f"{name_of(part.path)}: {part.kind.title}"
