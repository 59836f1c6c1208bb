"""Looks at the results of every operation, and keeps the record of faults and peaks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import Primitive

from gradjax.reporting.numerics import peaks, primitives
from gradjax.reporting.numerics.blame import Blame
from gradjax.reporting.numerics.execution import Operation
from gradjax.reporting.numerics.sites import Site
from gradjax.reporting.numerics.values import Fault, FaultKind, Route, Routes, Value

# Gradients that are too large to square have an element above this.
_HUGE = 2.0**32
# What a gather takes from an embedding is an activation.
_KEEP_A_PARAMETER = primitives.HAND_ON - {"gather"}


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
        self.peaks = peaks.Peaks()
        self._clock = 0
        # For a line and the parameter before its input, the parameter that this input met there.
        self._met: dict[Any, str] = {}
        self._new(FaultKind.MASK)

    def argument(self, array: Any, path: str, is_parameter: bool) -> Value:
        """The value of an argument."""
        value = Value(array, is_parameter=is_parameter)
        value.parameter = (0, path) if is_parameter else None
        value.mask = peaks.given_mask(value)
        if not np.isfinite(value.largest):
            bad = value.bad()
            is_mask = np.array_equal(bad, np.isneginf(value.real()))
            kind = FaultKind.MASK if is_mask else FaultKind.BORN
            fault = self._new(kind, cause="input", path=path, is_parameter=is_parameter)
            fault.mark(array, bad)
            value.faults = {fault: Route.NONE}
        return value

    def constant(self, array: Any, site: Site) -> Value:
        """The value of something that the program writes or closes over."""
        value = Value(array, is_constant=np.ndim(array) == len(site.devices.shape))
        value.mask = 0.0 if value.is_constant else peaks.given_mask(value)
        if np.isfinite(value.largest):
            return value
        is_nan = np.isnan(value.real())
        labels = value.bad() * np.float32(Fault.MASK_LABEL)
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
        only_moves = operation.name in primitives.MOVES and operation.name != "gather"
        for index, result in enumerate(results):
            result.is_constant = is_constant
            if not result.is_float:
                result.tested = _merged([routes, tested])
                continue
            self._follow_layer(operation, operands, result, site)
            result.mask = 0.0 if site.is_backward else peaks.mask_after(operation, operands)
            if (routes or not only_moves) and not np.isfinite(result.largest):
                blame = Blame(operation, operands, result, index, site, self._new)
                self._explain(blame, routes, tested)
            if not only_moves and not is_constant:
                self.peaks.consider(result, site)
        if operation.name in primitives.KERNELS and site.owner != "gradjax":
            self.kernels.setdefault(operation.name, site)
        if operation.name == "is_finite" and site.owner == "gradjax":
            self.rejected = _merged([self.rejected, routes])
        if isinstance(operation.function, Primitive):
            for fault, route in routes.items():
                _note_use(fault, route, operation, results, site)
        return results

    def _new(self, kind: FaultKind, **fields: Any) -> Fault:
        fault = Fault(kind, len(self.faults), **fields)
        self.faults[fault.label] = fault
        return fault

    def _explain(self, blame: Blame, routes: Routes, tested: Routes) -> None:
        """Finds the fault behind each element of a result that is not finite."""
        name, operands, result = blame.operation.name, blame.operands, blame.result
        step = Route.BACKWARD if blame.site.is_backward else Route.NONE
        if name not in primitives.HAND_ON:
            step |= Route.COMPUTED
            step |= Route.PARAMETER if any(x.is_parameter for x in operands) else Route.NONE
        result.written = next((x.written for x in reversed(operands) if x.written), None)
        result.is_all_bad = bool(result.bad().all())
        is_written = any(fault.kind <= FaultKind.WRITTEN_NAN for fault in routes)
        only_picks = name in primitives.MOVES or name in primitives.EXTREMES
        adds_no_fault = name != "gather" and (only_picks or any(x.is_all_bad for x in operands))
        if len(routes) == 1 and adds_no_fault and not is_written:
            # One fault is behind all bad elements, so they need no look.
            result.faults = {fault: route | step for fault, route in routes.items()}
        else:
            passed_on = {fault: route | Route.COMPUTED for fault, route in tested.items()}
            self._attach(result, blame.label(routes, tested), passed_on | routes, step)
        if name == "select_n":
            for fault in result.faults:
                if fault.elements is not None and fault.shape == result.array.shape:
                    fault.narrow(result.holds(fault))

    def _follow_layer(
        self, operation: Operation, operands: Sequence[Value], result: Value, site: Site
    ) -> None:
        """Hands on the path of the latest parameter, which names the layer if no scope does."""
        floats = [operand for operand in operands if operand.is_float and not operand.is_constant]
        parameter = _latest([x for x in floats if x.is_parameter])
        before = _latest([x for x in floats if not x.is_parameter and not x.is_gradient])
        key = (site.line, operation.name, before and before[1])
        result.is_gradient = site.is_backward
        result.parameter = before
        if parameter is not None:
            self._clock += 1
            result.parameter = (self._clock, parameter[1])
            only_parameters = all(operand.is_parameter for operand in floats)
            result.is_parameter = only_parameters and operation.name in _KEEP_A_PARAMETER
            if not site.is_backward:
                self._met[key] = parameter[1]
        elif site.is_backward and key in self._met and len(floats) > 1:
            # The gradient of a weight is computed from the layer's input, and not from the weight.
            result.parameter = (self._clock, self._met[key])
        elif site.is_backward and before is None:
            result.parameter = _latest(floats)

    def _attach(self, value: Value, labels: np.ndarray, routes: Routes, step: Route) -> None:
        """Gives a value the faults that its labels name."""
        highest = labels.max()
        is_alone = ((labels == highest) | (labels == 0)).all()
        present = [highest] if is_alone else np.unique(labels[labels > 0])
        faults = [self.faults[int(label)] for label in present]
        value.faults = {fault: routes.get(fault, Route.NONE) | step for fault in faults}
        value.labels = None if is_alone else labels


def _latest(values: Sequence[Value]) -> tuple[int, str] | None:
    return max((value.parameter for value in values if value.parameter), default=None)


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
    if fault.site is None and site.frames and operation.name not in primitives.HAND_ON:
        fault.site = site
    fault.operation = fault.operation or (None if fault.path else operation.name)
    survives = any(fault in result.faults for result in results)
    if survives and operation.name not in primitives.TRANSPARENT and site.owner != "gradjax":
        fault.opaque = fault.opaque or operation.name
    if not survives and any(result.is_float for result in results):
        fault.absorbed_by = fault.absorbed_by or operation.name
    # What comes after the backward pass, such as the optimizer, is no part of the forward pass.
    is_forward = not site.is_backward and not route & Route.BACKWARD
    if is_forward and fault.site and site.call != fault.site.call:
        fault.is_used_forward = True
        if operation.name == "select_n" and not survives:
            fault.discarded_at = fault.discarded_at or site
