"""Decides which faults count, and which of them is the origin."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from gradjax.core.trees import decode_names
from gradjax.pipeline.guard import GuardState
from gradjax.reporting.numerics import primitives
from gradjax.reporting.numerics.ledger import Ledger
from gradjax.reporting.numerics.program import Program
from gradjax.reporting.numerics.sites import USER
from gradjax.reporting.numerics.values import Fault, FaultKind, Route, Value


class _Arrival(NamedTuple):
    """A fault that counts, with the path of the result that holds it. A rejected one has none."""

    fault: Fault
    route: Route
    path: str | None = None


class Verdict:
    """What the replay has shown.

    Attributes:
        origin: The earliest fault that counts.
        use: The fault of the operation that made trouble of it, if it is an argument's `-inf`.
        backward: Whether it belongs to the backward pass.
        came_back: Whether the forward pass discarded it, and the backward pass brought it back.
        reached: The paths of the results that it spoils.
        is_dropped: Whether a guard among the results dropped the call as an overflow.
        recovered: The user's overflows before the origin that reach no result, one for each line.
        discarded: The user's other faults that reach no result, one for each line.
        deciding: The earliest NaN that went into an integer or boolean result, and that result.
        meant: The paths of the results that hold a mask, a placeholder or an argument's NaN.
        largest_leaves: Of gradients that are too large to square, the largest or its candidates.
    """

    def __init__(self, program: Program, ledger: Ledger, results: Sequence[Value]) -> None:
        self.program = program
        self.ledger = ledger
        arrays = [np.asarray(value.array) for value in results[len(program.result_paths) :]]
        guards = [] if ledger.failure else jax.tree.unflatten(program.new_guards, arrays)
        dropping = [guard for guard in guards if _has_dropped(guard, program.old_guards)]
        self.is_dropped = bool(dropping)
        named = list(zip(program.result_paths, results, strict=False))
        self.deciding = min(_deciding(named), key=lambda pair: pair[0].number, default=None)
        self.meant = [path for path, value in named if value.faults]

        arrivals = _arrivals(named, ledger, self.is_dropped)
        for fault, route, _ in arrivals:
            # To be a result is a use too, though no later operation has seen it.
            fault.is_used_forward |= not route & Route.BACKWARD
        faults = list(ledger.faults.values())
        roots = {fault: _root(fault, faults) for fault in {fault for fault, _, _ in arrivals}}
        self.origin = origin = min(roots.values(), key=_precedence, default=None)
        own = [arrival for arrival in arrivals if roots[arrival.fault] is origin]
        only_backward = all(route & Route.BACKWARD for _, route, _ in own)
        self.use = min((f for f, _, _ in own if f.argument), key=lambda f: f.number, default=None)
        self.backward = origin is not None and _is_backward(origin, only_backward)
        self.came_back = origin is not None and origin.discarded_at is not None and only_backward
        self.reached = [path for _, _, path in own if path is not None]
        is_unsquarable = origin is not None and origin.is_unsquarable
        self.largest_leaves = _largest_leaves(dropping, program, ledger) if is_unsquarable else []

        blamed = {fault.site.line for fault in (*roots, *roots.values()) if fault.site}
        end = origin.number if origin else len(faults)
        harmless = [f for f in faults[:end] if f.owner == USER and f.kind >= FaultKind.LOG_OF_ZERO]
        harmless = [fault for fault in harmless if fault.site and fault.site.line not in blamed]
        self.recovered = _one_for_each_line([f for f in harmless if f.cause == "overflow"])
        self.discarded = _one_for_each_line([f for f in harmless if f.cause != "overflow"])
        overflows = [fault for fault in faults if fault.cause == "overflow"]
        self.peaks = ledger.peaks.highest(overflows, first=self.recovered)


def _arrivals(results: list[tuple[str, Value]], ledger: Ledger, is_dropped: bool) -> list[_Arrival]:
    """The faults that spoil a result or that gradjax rejects, or else those that steer the run."""
    arrivals = [
        _Arrival(fault, route, path)
        for path, value in results
        for fault, route in value.faults.items()
        if _spoils(fault, route, value)
    ]
    arrivals += [_Arrival(*item) for item in ledger.rejected.items() if _is_rejected(*item)]
    unsquarable = [arrival.fault for arrival in arrivals if arrival.fault.is_unsquarable]
    if unsquarable:
        # Of gradjax's own overflows only the last one counts, which is at the line of the update.
        last = max(unsquarable, key=lambda fault: fault.number)
        return [a for a in arrivals if a.fault is last or not a.fault.is_internal(a.route)]
    if is_dropped and not arrivals:
        arrivals = [_Arrival(f, r) for f, r in ledger.rejected.items() if f.kind > FaultKind.MASK]
    steering = [_Arrival(f, r) for f, r in ledger.steering.items() if f.kind > FaultKind.SPENT_MASK]
    return arrivals or steering


def _deciding(results: Sequence[tuple[str, Value]]) -> list[tuple[Fault, str]]:
    """An integer cannot hold a NaN, but `argmax` gives a meaningless one for it."""
    return [
        (fault, path)
        for path, value in results
        for fault, route in value.tested.items()
        if fault.kind == FaultKind.BORN and np.isnan(fault.value) and not fault.is_internal(route)
    ]


def _has_dropped(guard: GuardState, old_guards: Sequence[GuardState]) -> bool:
    """A guard that is only handed through tells of an earlier call."""
    is_old = any(
        np.array_equal(guard.attempted_steps, old.attempted_steps)
        and np.array_equal(guard.leaf_names, old.leaf_names)
        for old in old_guards
    )
    return bool(np.any(guard.overflowed)) and not is_old


def _spoils(fault: Fault, route: Route, result: Value) -> bool:
    """Whether a fault in a result counts, or is meant to be there."""
    if fault.kind == FaultKind.MASK:
        return False
    if fault.kind == FaultKind.WRITTEN_NAN:
        # JAX's own functions write a NaN to say that they have failed.
        is_failure = fault.site is not None and fault.site.may_write_failure
        return not fault.is_internal(route) and (is_failure or bool(route & Route.COMPUTED))
    if fault.kind == FaultKind.SPENT_MASK:
        if fault.is_internal(route):
            return False
        is_loss = fault.operation in primitives.SUMS or result.array.ndim == 0
        elements = result.real()[result.holds(fault)]
        return is_loss or fault.argument is not None or bool(np.isposinf(elements).any())
    return fault.path is None or bool(route & Route.COMPUTED)


def _is_rejected(fault: Fault, route: Route) -> bool:
    """Whether a tested fault counts. gradjax also tests its own statistics, and old values."""
    if fault.is_unsquarable:
        return True
    is_given = fault.path or fault.kind == FaultKind.WRITTEN_NAN
    is_handed_on = is_given and not route & Route.COMPUTED
    return fault.kind > FaultKind.MASK and not is_handed_on and not fault.is_internal(route)


def _precedence(fault: Fault) -> tuple[bool, int]:
    """A written NaN exists from the start, so its place in time says little."""
    return fault.kind == FaultKind.WRITTEN_NAN, fault.number


def _root(fault: Fault, faults: Sequence[Fault]) -> Fault:
    """The earlier fault of which this one is only the use, the repetition or the derivative."""
    site = fault.site
    if fault.argument is not None:
        return fault.argument
    if site is None or site.line is None or fault.path is not None:
        return fault
    is_derivative = (site.is_backward and fault.cause == "invalid") or _prepares_derivative(fault)
    for earlier in reversed(faults[: fault.number]):
        other = earlier.site
        if other is None or other.phase != "forward" or earlier.kind < FaultKind.LOG_OF_ZERO:
            continue
        if (other.line, other.scopes, other.iteration) != (site.line, site.scopes, site.iteration):
            continue
        is_alike = np.array_equal(earlier.elements, fault.elements)
        is_repeated = site.phase == "recomputed" and earlier.operation == fault.operation
        has_no_value = earlier.discarded_at is not None or other.frames[0] == site.frames[0]
        is_trap = is_derivative and has_no_value and earlier.path is None
        # A derivative may have another shape, and may then concern the same elements.
        overlaps = earlier.shape != fault.shape or (earlier.elements & fault.elements).any()
        if (is_repeated and is_alike) or (is_trap and overlaps):
            return earlier
    return fault


def _prepares_derivative(fault: Fault) -> bool:
    """JAX computes factors of the backward pass, such as `0.5 / sqrt(x)`, in the forward pass."""
    return fault.site is not None and fault.site.follows_primal and not fault.is_used_forward


def _is_backward(fault: Fault, only_backward: bool) -> bool:
    if fault.site is None or fault.path is not None:
        return False
    return fault.site.is_backward or (only_backward and _prepares_derivative(fault))


def _one_for_each_line(faults: Sequence[Fault]) -> list[Fault]:
    first: dict[object, Fault] = {}
    for fault in faults:
        first.setdefault(fault.site and fault.site.line, fault)
    return list(first.values())


def _largest_leaves(dropping: Sequence[GuardState], program: Program, ledger: Ledger) -> list[str]:
    """The guard hands all leaves to one call. If none fits, the guard's own flags must do."""
    for guard in dropping or program.old_guards:
        names = decode_names(np.asarray(guard.leaf_names))
        for sizes in reversed(ledger.huge_calls):
            if len(sizes) == len(names):
                return [names[int(np.argmax(sizes))]]
        if dropping:
            flags = np.reshape(guard.last_overflow.overflow_leaves, (-1, len(names)))
            return [names[place] for place in np.flatnonzero(flags.any(axis=0))]
    return []
