"""Looks at the results of every operation, and keeps the record of faults and peaks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradjax.reporting.numerics import births, blame, jaxprs, masks
from gradjax.reporting.numerics.births import Event
from gradjax.reporting.numerics.execution import Operation
from gradjax.reporting.numerics.layers import Layers
from gradjax.reporting.numerics.peaks import Peaks
from gradjax.reporting.numerics.sites import Site
from gradjax.reporting.numerics.values import Fault, FaultKind, Route, Routes, Value, limit_of

# Gradients that are too large to square have an element above this.
_HUGE = 2.0**32


class Ledger:
    """The record of one replay.

    Attributes:
        faults: All of them, by label and in the order of their birth.
        rejected: Those that gradjax has tested for being finite, with their routes.
        kernels: The names and sites of the operations that run foreign code.
        steering: The NaNs that have ended a loop, or have failed a check.
        failure: The message and the place of a check that has stopped the replay.
        huge_calls: For each call inside gradjax on huge floats, the largest magnitude in each.
    """

    def __init__(self) -> None:
        self.faults: dict[int, Fault] = {}
        self.rejected: Routes = {}
        self.kernels: dict[str, Site] = {}
        self.steering: Routes = {}
        self.failure: tuple[str, Site] | None = None
        self.huge_calls: list[list[float]] = []
        self.peaks = Peaks()
        self._layers = Layers()
        self._mask = self._new(FaultKind.MASK)

    def argument(self, array: Any, path: str, is_parameter: bool) -> Value:
        """The value of an argument."""
        value = Value(array, parameter=(0, path) if is_parameter else None)
        value.is_parameter = is_parameter
        value.mask = masks.given(value)
        if not np.isfinite(value.largest):
            bad = value.bad()
            is_mask = np.array_equal(bad, np.isneginf(value.real()))
            fault = self._new(
                FaultKind.MASK if is_mask else FaultKind.BORN, cause="input", path=path
            )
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
            fault = self._new(FaultKind.WRITTEN_NAN, site=site if value.is_constant else None)
            fault.mark(array, is_nan)
            labels = np.where(is_nan, np.float32(fault.label), labels)
        self._attach(value, np.asarray(labels), {}, Route.NONE)
        value.written = site if site.frames else None
        return value

    def note_call(self, operands: Sequence[Value], site: Site) -> None:
        """Notes the sizes of the gradients that the guard measures, to name the largest later."""
        if site.owner == "gradjax" and not site.is_in_jax:
            sizes = [operand.largest for operand in operands if operand.is_float]
            if any(_HUGE < size < np.inf for size in sizes):
                self.huge_calls.append(sizes)

    def run(self, operation: Operation, operands: Sequence[Value], site: Site) -> list[Value]:
        """Runs an operation, and records what it did."""
        results = [Value(array) for array in operation([operand.array for operand in operands])]
        routes = _merged([operand.faults for operand in operands])
        tested = _merged([operand.tested for operand in operands])
        is_constant = bool(operands) and all(operand.is_constant for operand in operands)
        # What only moves finite elements needs no look, except that a gather may fill in NaN.
        only_moves = operation.name in blame.MOVES and operation.name != "gather"
        for place, result in enumerate(results):
            result.is_constant = is_constant
            if not result.is_float:
                result.tested = _merged([routes, tested])
                continue
            self._layers.follow(operation, operands, result, site)
            result.mask = 0.0 if site.is_backward else masks.after(operation, operands)
            if (routes or not only_moves) and not np.isfinite(result.largest):
                self._explain(Event(operation, operands, result, place, site), routes, tested)
            if not only_moves and not is_constant:
                self.peaks.consider(result, site)
        if operation.name in jaxprs.KERNELS and site.owner != "gradjax":
            self.kernels.setdefault(operation.name, site)
        if operation.name == "is_finite" and site.owner == "gradjax":
            self.rejected = _merged([self.rejected, routes])
        if operation.is_primitive:
            for fault, route in routes.items():
                _note_use(fault, route, operation, results, site)
        return results

    def _new(self, kind: FaultKind, **fields: Any) -> Fault:
        fault = Fault(kind, len(self.faults), **fields)
        self.faults[fault.label] = fault
        return fault

    def _explain(self, event: Event, routes: Routes, tested: Routes) -> None:
        """Finds the fault behind each element of a result that is not finite."""
        operation, operands, result, place, site = event
        step = Route.BACKWARD if site.is_backward else Route.NONE
        if operation.name not in blame.HAND_ON:
            step |= Route.COMPUTED
            step |= Route.PARAMETER if any(x.is_parameter for x in operands) else Route.NONE
        result.written = next((x.written for x in reversed(operands) if x.written), None)
        result.is_all_bad = bool(result.bad().all())
        is_written = any(fault.kind <= FaultKind.WRITTEN_NAN for fault in routes)
        if blame.has_one_source(operation, operands) and not is_written:
            result.faults = {fault: route | step for fault, route in routes.items()}
        else:
            labels = blame.inherited(operation, operands, result, place)
            if operation.name == "bitcast_convert_type" and tested:
                labels[result.bad()] = max(fault.label for fault in tested)
            self._label_fresh(event, labels)
            for fault in routes:
                if operation.name == "select_n" and fault.kind <= FaultKind.WRITTEN_NAN:
                    self._label_selected(event, labels, fault)
                elif operation.name not in blame.HAND_ON and fault.kind <= FaultKind.SPENT_MASK:
                    self._label_used_mask(event, labels, fault)
            passed_on = {fault: route | Route.COMPUTED for fault, route in tested.items()}
            self._attach(result, labels, passed_on | routes, step)
        if operation.name == "select_n":
            for fault in result.faults:
                if fault.elements is not None and fault.shape == result.array.shape:
                    fault.narrow(result.holds(fault))

    def _label_fresh(self, event: Event, labels: np.ndarray) -> None:
        """Labels the bad elements for which no operand is to blame."""
        operation, operands, result, _, _ = event
        fresh = result.bad() & (labels == 0)
        if not fresh.any():
            return
        meant = fresh & masks.overflowed(operation, operands, result)
        labels[meant] = self._mask.label
        overflows = births.overflows(event)
        is_log_of_zero = operation.name == "log" and not np.isnan(result.real()[fresh]).any()
        kind = FaultKind.LOG_OF_ZERO if is_log_of_zero else FaultKind.BORN
        self._label_new(event, labels, fresh & ~meant & overflows, FaultKind.BORN, cause="overflow")
        self._label_new(event, labels, fresh & ~meant & ~overflows, kind)

    def _label_selected(self, event: Event, labels: np.ndarray, written: Fault) -> None:
        """A `where` may write its constant because of a fault, as in `where(isnan(x), nan, y)`."""
        own = labels == written.label
        is_in_gradjax = event.site.owner == "gradjax"
        causes = [
            fault.label
            for fault, route in event.operands[0].tested.items()
            if fault.kind > FaultKind.MASK and not fault.is_internal(route)
        ]
        if causes and (written.kind == FaultKind.WRITTEN_NAN or is_in_gradjax):
            labels[own] = max(causes)
        elif is_in_gradjax and (norm := births.unsquarable_norm(event)):
            fields = {"cause": "overflow", "is_unsquarable": True, "needed": norm}
            self._label_new(event, labels, own, FaultKind.BORN, **fields)

    def _label_used_mask(self, event: Event, labels: np.ndarray, mask: Fault) -> None:
        """A written infinity is no fault, but what arithmetic makes of it may be one."""
        is_nan = (labels == mask.label) & np.isnan(event.result.real())
        is_infinite = (labels == mask.label) & ~is_nan
        fields = {"argument": mask if mask.path else mask.argument, "uses_mask": True}
        if births.multiplies_by_infinity(event):
            # A factor above 65504 becomes an infinite constant in fp16.
            cause = "overflow" if limit_of(event.result.array.dtype) < 1e5 else "invalid"
            self._label_new(event, labels, is_infinite, FaultKind.BORN, cause=cause, **fields)
        else:
            spent = is_infinite & births.spends(event, mask)
            self._label_new(event, labels, spent, FaultKind.SPENT_MASK, **fields)
        self._label_new(event, labels, is_nan, FaultKind.BORN, **fields)

    def _label_new(
        self, event: Event, labels: np.ndarray, elements: np.ndarray, kind: FaultKind, **fields: Any
    ) -> None:
        """Makes a new fault of some elements, if there are any."""
        if elements.any():
            fault = self._new(kind, site=event.site, **fields)
            births.describe(fault, event, elements)
            labels[elements] = fault.label

    def _attach(self, value: Value, labels: np.ndarray, routes: Routes, step: Route) -> None:
        """Gives a value the faults that its labels name."""
        highest = labels.max()
        is_alone = ((labels == highest) | (labels == 0)).all()
        present = [highest] if is_alone else np.unique(labels[labels > 0])
        faults = [self.faults[int(label)] for label in present]
        value.faults = {fault: routes.get(fault, Route.NONE) | step for fault in faults}
        value.labels = None if is_alone else labels


def _merged(all_routes: Sequence[Routes]) -> Routes:
    merged: Routes = {}
    for routes in all_routes:
        for fault, route in routes.items():
            merged[fault] = merged.get(fault, Route.NONE) | route
    return merged


def _note_use(
    fault: Fault, route: Route, operation: Operation, results: Sequence[Value], site: Site
) -> None:
    """Records what an operation did with a fault in its operands."""
    if fault.site is None and site.frames and operation.name not in blame.HAND_ON:
        fault.site = site
    fault.operation = fault.operation or (None if fault.path else operation.name)
    survives = any(fault in result.faults for result in results)
    if survives and blame.is_opaque(operation) and site.owner != "gradjax":
        fault.opaque = fault.opaque or operation.name
    if not survives and any(result.is_float for result in results):
        fault.absorbed_by = fault.absorbed_by or operation.name
    # What comes after the backward pass, such as the optimizer, is no part of the forward pass.
    is_forward = not site.is_backward and not route & Route.BACKWARD
    if is_forward and fault.site and site.call != fault.site.call:
        fault.is_used_forward = True
        if operation.name == "select_n" and not survives:
            fault.discarded_at = fault.discarded_at or site
