"""Looks at the results of every operation, and keeps the record of faults and peaks."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradjax.reporting.numerics import births, blame, jaxprs, masks
from gradjax.reporting.numerics.execution import Operation
from gradjax.reporting.numerics.layers import Layers
from gradjax.reporting.numerics.peaks import Peaks
from gradjax.reporting.numerics.sites import Site
from gradjax.reporting.numerics.values import Fault, Kind, Route, Value, limit_of

_TOO_LARGE_TO_SQUARE = 2.0**64
_HAND_ON = blame.MOVES | jaxprs.CASTS
_APPLY_A_MASK = _HAND_ON | jaxprs.EXTREMES | jaxprs.ADDITIONS


class Ledger:
    """The record of one replay.

    Attributes:
        faults: All of them, by label and in the order of their birth.
        rejected: Those that gradjax has tested for being finite, with their routes.
        kernels: The names and sites of the operations that run foreign code.
        huge_calls: For each call inside gradjax on huge floats, the largest magnitude in each.
    """

    def __init__(self) -> None:
        self.faults: dict[int, Fault] = {}
        self.rejected: dict[Fault, Route] = {}
        self.kernels: dict[str, Site] = {}
        self.huge_calls: list[list[float]] = []
        self.peaks = Peaks()
        self._layers = Layers()
        self._mask = self._new(Kind.MASK)

    def argument(self, array: Any, path: str, is_parameter: bool) -> Value:
        """The value of an argument."""
        value = Value(array, parameter=(0, path) if is_parameter else None)
        value.is_parameter = is_parameter
        value.mask = masks.given(value)
        if not np.isfinite(value.largest):
            bad = value.bad()
            is_mask = np.array_equal(bad, np.isneginf(value.real()))
            fault = self._new(Kind.MASK if is_mask else Kind.BORN, cause="input", path=path)
            fault.is_parameter = is_parameter
            fault.mark(array, bad)
            value.faults = {fault: Route.NONE}
        return value

    def constant(self, array: Any, site: Site) -> Value:
        """The value of something that the program writes or closes over."""
        value = Value(array, is_constant=np.ndim(array) == len(site.devices.shape))
        value.mask = 0.0 if value.is_constant else masks.given(value)
        if np.isfinite(value.largest):
            return value
        is_nan = np.isnan(value.real())
        labels = value.bad() * np.float32(self._mask.label)
        if is_nan.any():
            fault = self._new(Kind.WRITTEN_NAN, site=site if value.is_constant else None)
            fault.mark(array, is_nan)
            labels = np.where(is_nan, np.float32(fault.label), labels)
        self._attach(value, np.asarray(labels), {}, Route.NONE)
        return value

    def note_call(self, operands: Sequence[Value], site: Site) -> None:
        """Notes the sizes of the gradients that the guard measures, to name the largest later."""
        if site.owner == "gradjax" and not site.is_in_jax:
            sizes = [operand.largest for operand in operands if operand.is_float]
            if any(_TOO_LARGE_TO_SQUARE**0.5 < size < np.inf for size in sizes):
                self.huge_calls.append(sizes)

    def run(self, operation: Operation, operands: Sequence[Value], site: Site) -> list[Value]:
        """Runs an operation, and records what it did."""
        results = [Value(array) for array in operation([operand.array for operand in operands])]
        routes = _merged([operand.faults for operand in operands])
        is_constant = bool(operands) and all(operand.is_constant for operand in operands)
        # What only moves finite elements needs no look, except that a gather may fill in NaN.
        only_moves = operation.name in blame.MOVES and operation.name != "gather"
        for place, result in enumerate(results):
            result.is_constant = is_constant
            if not result.is_float:
                result.tested = _merged([routes, *(operand.tested for operand in operands)])
                continue
            self._layers.follow(operation, operands, result, site)
            result.mask = 0.0 if site.is_backward else masks.after(operation, operands)
            if (routes or not only_moves) and not np.isfinite(result.largest):
                self._explain(operation, operands, result, place, site, routes)
            if not only_moves and not is_constant:
                self.peaks.consider(result, site)
        if operation.name in jaxprs.KERNELS:
            self.kernels.setdefault(operation.name, site)
        if operation.name == "is_finite" and site.owner == "gradjax":
            self.rejected = _merged([self.rejected, routes])
        if operation.is_primitive:
            for fault in routes:
                _note_use(fault, operation, results, site)
        return results

    def _new(self, kind: Kind, **fields: Any) -> Fault:
        fault = Fault(kind, len(self.faults), **fields)
        self.faults[fault.label] = fault
        return fault

    def _explain(
        self,
        operation: Operation,
        operands: Sequence[Value],
        result: Value,
        place: int,
        site: Site,
        routes: dict[Fault, Route],
    ) -> None:
        """Finds the fault behind each element of a result that is not finite."""
        step = Route.BACKWARD if site.is_backward else Route.NONE
        if operation.name not in _HAND_ON:
            step |= Route.COMPUTED
            step |= Route.PARAMETER if any(x.is_parameter for x in operands) else Route.NONE
        bad = result.bad()
        result.is_all_bad = bool(bad.all())
        sole = blame.sole_fault(operation, operands)
        if sole is not None and sole.kind >= Kind.LOG_OF_ZERO:
            result.faults = {sole: routes[sole] | step}
            if operation.name == "select_n":
                _narrow(result)
            return
        labels = blame.inherited(operation, operands, result, place)

        def bear(kind: Kind, born: np.ndarray, **fields: Any) -> None:
            """Makes a new fault of some elements, if there are any."""
            if born.any():
                fault = self._new(kind, site=site, **fields)
                births.describe(fault, operation, operands, result, born)
                labels[born] = fault.label

        fresh = bad & (labels == 0)
        if fresh.any():
            meant = fresh & masks.overflowed(operation, operands, result)
            labels[meant] = self._mask.label
            overflows = births.overflows(operation, operands, result)
            is_log = operation.name == "log" and not np.isnan(result.real()[fresh]).any()
            bear(Kind.BORN, fresh & ~meant & overflows, cause="overflow")
            bear(Kind.LOG_OF_ZERO if is_log else Kind.BORN, fresh & ~meant & ~overflows)

        for written in [fault for fault in routes if fault.kind <= Kind.WRITTEN_NAN]:
            own = np.asarray(labels == written.label)
            if operation.name == "select_n":
                tested = _tested_fault(operands[0], written, site)
                if tested is not None:
                    labels[own] = tested.label
                    routes = {**routes, tested: operands[0].tested[tested] | Route.COMPUTED}
                elif site.owner == "gradjax" and (norm := _unsquarable(operands)):
                    bear(Kind.BORN, own, cause="overflow", is_unsquarable=True, needed=norm)
            elif written.kind <= Kind.SPENT_MASK and operation.name not in _HAND_ON:
                argument = written if written.path else written.argument
                is_nan = np.isnan(result.real())
                if _multiplies_by_infinity(operation, operands):
                    # A factor above 65504 becomes an infinite constant in fp16.
                    cause = "overflow" if limit_of(result.array.dtype) < 1e5 else "invalid"
                    bear(Kind.BORN, own & ~is_nan, cause=cause, uses_mask=True)
                else:
                    spent = _spends(written, operation, operands, result)
                    bear(Kind.SPENT_MASK, own & ~is_nan & spent, argument=argument, uses_mask=True)
                bear(Kind.BORN, own & is_nan, argument=argument, uses_mask=True)
        self._attach(result, labels, routes, step)
        if operation.name == "select_n":
            _narrow(result)

    def _attach(
        self, value: Value, labels: np.ndarray, routes: dict[Fault, Route], step: Route
    ) -> None:
        """Gives a value the faults that its labels name."""
        highest = labels.max()
        is_alone = ((labels == highest) | (labels == 0)).all()
        present = [highest] if is_alone else np.unique(labels[labels > 0])
        faults = [self.faults[int(label)] for label in present]
        value.faults = {fault: routes.get(fault, Route.NONE) | step for fault in faults}
        value.labels = None if is_alone else labels


def _merged(all_routes: Sequence[dict[Fault, Route]]) -> dict[Fault, Route]:
    merged: dict[Fault, Route] = collections.defaultdict(lambda: Route.NONE)
    for routes in all_routes:
        for fault, route in routes.items():
            merged[fault] |= route
    return dict(merged)


def _note_use(fault: Fault, operation: Operation, results: Sequence[Value], site: Site) -> None:
    """Records what an operation did with a fault in its operands."""
    if fault.site is None and site.frames and operation.name not in _HAND_ON:
        fault.site = site
    fault.operation = fault.operation or (None if fault.path else operation.name)
    survives = any(fault in result.faults for result in results)
    if survives and blame.is_opaque(operation):
        fault.opaque = fault.opaque or operation.name
    if not site.is_backward and fault.site and site.call != fault.site.call:
        fault.is_used_forward = True
        if operation.name == "select_n" and not survives:
            fault.discarded_at = fault.discarded_at or site


def _narrow(selected: Value) -> None:
    for fault in selected.faults:
        if fault.elements is not None and fault.shape == selected.array.shape:
            fault.narrow(selected.all_labels() == fault.label)


def _tested_fault(condition: Value, written: Fault, site: Site) -> Fault | None:
    """The fault for which a `where` writes its constant, as in `where(isnan(x).any(), nan, y)`."""
    if written.kind != Kind.WRITTEN_NAN and site.owner != "gradjax":
        return None
    real = [f for f in condition.tested if f.kind > Kind.MASK and f.owner != "gradjax"]
    promoted = [f for f, route in condition.tested.items() if f.kind and route & Route.BACKWARD]
    return max(real + promoted, key=lambda fault: fault.label, default=None)


def _unsquarable(operands: Sequence[Value]) -> float | None:
    """The norm that gradjax replaces by an infinity here, because it is too large to square."""
    for operand in operands:
        # The largest float32 itself is one of gradjax's placeholders.
        is_finite = _TOO_LARGE_TO_SQUARE <= operand.largest < limit_of(np.float32)
        if is_finite or any(fault.cause == "overflow" for fault in operand.faults):
            return operand.largest
    return None


def _multiplies_by_infinity(operation: Operation, operands: Sequence[Value]) -> bool:
    constants = [operand for operand in operands if operand.is_constant]
    return operation.name == "mul" and len(constants) == 1 and bool(constants[0].faults)


def _spends(mask: Fault, operation: Operation, operands: Sequence[Value], result: Value) -> Any:
    """Where an operation treats a mask's infinity as a number: it sums it, or makes it positive."""
    is_scalar = result.array.ndim == len(operation.devices.shape) and not result.is_constant
    is_summed = operation.name in jaxprs.SUMS or (is_scalar and operation.name in jaxprs.ADDITIONS)
    if mask.kind == Kind.MASK and (
        is_summed or (mask.path and operation.name not in _APPLY_A_MASK)
    ):
        return True
    was_positive = any(
        np.isposinf(x.real()[x.all_labels() == mask.label]).any()
        for x in operands
        if mask in x.faults
    )
    return not was_positive and not result.is_constant and np.isposinf(result.real())
