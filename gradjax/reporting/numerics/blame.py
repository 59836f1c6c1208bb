"""Which fault is behind each element of a result that is not finite: an operand's, or a new one.

Blame goes by elements. Otherwise a mask of `-inf`, or a NaN that is about to be discarded, would
get the blame for whatever goes wrong elsewhere in the same array.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradjax.reporting.numerics import primitives
from gradjax.reporting.numerics.execution import Operation, aligned
from gradjax.reporting.numerics.sites import Site
from gradjax.reporting.numerics.values import Fault, FaultKind, Operand, Value, as_real, limit_of

# These are infinite at a pole if the operand at this index is 0. Otherwise they have overflowed.
_POLES = {"div": 1, "integer_pow": 0, "pow": 0}
# From this norm on, the sum of squares is not finite in float32.
_TOO_LARGE_TO_SQUARE = 2.0**64


@dataclasses.dataclass
class Blame:
    """Labels the elements of one result of an operation.

    Attributes:
        index: That of the result among all results of the operation.
        new_fault: Adds a fault to the ledger.
    """

    operation: Operation
    operands: Sequence[Value]
    result: Value
    index: int
    site: Site
    new_fault: Callable[..., Fault]

    def label(self, faults: Collection[Fault], tested: Collection[Fault]) -> np.ndarray:
        """The label of each element, given the faults that the operands hold or have tested."""
        name = self.operation.name
        self.labels = np.where(self.result.bad(), self._inherited(faults), np.float32(0))
        if name == "bitcast_convert_type" and tested:
            self.labels[self.result.bad()] = max(fault.label for fault in tested)
        self._label_fresh()
        for fault in faults:
            if name == "select_n" and fault.kind <= FaultKind.WRITTEN_NAN:
                self._label_selected(fault)
            elif name not in primitives.HAND_ON and fault.kind <= FaultKind.SPENT_MASK:
                self._label_used_mask(fault)
        return self.labels

    def _inherited(self, faults: Collection[Fault]) -> np.ndarray | np.float32:
        """The labels that come from the operands. They are 0 where no operand is to blame."""
        name = self.operation.name
        ranked = sorted(faults, key=lambda fault: -fault.label)
        if not ranked:
            return np.float32(0)
        if name in primitives.MOVES:
            # The labels move as the elements did. An index out of range gives NaN here too.
            moved = self._run_on(Value.all_labels)
            return np.nan_to_num(np.asarray(moved), posinf=0, neginf=0)
        if name in primitives.ELEMENTWISE:
            return self._through_elementwise()
        if name in primitives.EXTREMES:
            return self._through_extreme()
        if name in primitives.SUMS:
            return self._through_sum(ranked)
        return np.float32(ranked[0].label)

    def _run_on(self, stand_in: Callable[[Value], np.ndarray]) -> Any:
        """The result if each float operand is replaced by `stand_in(operand)`."""
        arrays = [stand_in(x) if x.is_float else x.array for x in self.operands]
        return self.operation(arrays)[self.index]

    def _through_elementwise(self) -> np.ndarray:
        """A NaN comes from a NaN if there is one, and an extreme from an operand that equals it."""
        faulty = [operand for operand in self.operands if operand.faults]
        labels = aligned([np.asarray(self.result.array), *(x.all_labels() for x in faulty)])[1:]
        if len(faulty) == 1:
            return labels[0]
        outcome, *elements = aligned([self.result.real(), *(x.real() for x in faulty)])
        is_extreme = self.operation.name in primitives.EXTREMES
        of_nans = of_others = np.float32(0)
        for own, values in zip(labels, elements, strict=True):
            of_nans = np.maximum(of_nans, own * np.isnan(values))
            of_others = np.maximum(of_others, own * (values == outcome) if is_extreme else own)
        return np.where(of_nans > 0, of_nans, of_others)

    def _through_extreme(self) -> np.ndarray:
        """Takes the highest label among the elements of the result's own sort: NaN, inf or -inf."""
        operand = self.operands[0]
        # A minimum of negated labels finds the highest one too.
        sign = np.float32(-1 if "min" in self.operation.name else 1)
        labels = np.zeros(self.result.array.shape, np.float32)
        for is_of_sort in (np.isnan, np.isposinf, np.isneginf):
            signed = np.asarray(sign * operand.all_labels() * is_of_sort(operand.real()))
            found = np.asarray(self.operation([signed])[0])
            labels = np.where(is_of_sort(self.result.real()), sign * found, labels)
        return labels

    def _through_sum(self, ranked: list[Fault]) -> np.ndarray:
        """Repeats the sum for each fault, with NaN for its elements and 0 for all others."""
        labels = np.zeros(self.result.array.shape, np.float32)
        unexplained = self.result.bad()
        for fault in ranked:
            reached = unexplained & Value(self._run_on(functools.partial(_traces_of, fault))).bad()
            labels[reached] = fault.label
            unexplained = unexplained & ~reached
            if not unexplained.any():
                break
        return labels

    def _label_fresh(self) -> None:
        """Labels the bad elements for which no operand is to blame."""
        name = self.operation.name
        fresh = self.result.bad() & (self.labels == 0)
        if not fresh.any():
            return
        elements = self.result.real()
        meant = fresh & self._overflows_of_constants(elements)
        self.labels[meant] = Fault.MASK_LABEL
        # An overflow of finite operands would be finite in exact arithmetic.
        overflows = np.full(elements.shape, name in primitives.TOTAL)
        if name in _POLES:
            _, base = aligned([elements, self.operands[_POLES[name]].real()])
            # XLA reads a subnormal float32 as 0.
            overflows = np.isinf(elements) & (np.abs(base) >= np.finfo(base.dtype).tiny)
        is_log_of_zero = name == "log" and not np.isnan(elements[fresh]).any()
        kind = FaultKind.LOG_OF_ZERO if is_log_of_zero else FaultKind.BORN
        self._label_new(fresh & ~meant & overflows, FaultKind.BORN, cause="overflow")
        self._label_new(fresh & ~meant & ~overflows, kind)

    def _overflows_of_constants(self, elements: np.ndarray) -> np.ndarray:
        """The elements that are infinite only because of a written constant, as they may be."""
        name = self.operation.name
        if name == "gather":
            return np.isinf(elements)  # This is its fill_value.
        if name in primitives.CASTS and self.operands[0].is_constant:
            is_scalar = elements.ndim == len(self.operation.devices.shape)
            return np.isneginf(elements) | is_scalar
        is_masked = np.zeros(elements.shape, bool)
        for index, operand in enumerate(self.operands):
            if operand.mask and self.result.mask and name in primitives.ELEMENTWISE:
                sign = 1 if (name, index) == ("sub", 1) else -1
                is_masked |= aligned([elements, sign * operand.real() >= operand.mask / 2])[1]
        return np.isneginf(elements) & is_masked

    def _label_selected(self, written: Fault) -> None:
        """A `where` may write its constant because of a fault, as in `where(isnan(x), nan, y)`."""
        own = self.labels == written.label
        is_in_gradjax = self.site.owner == "gradjax"
        causes = [
            fault.label
            for fault, route in self.operands[0].tested.items()
            if fault.kind > FaultKind.MASK and not fault.is_internal(route)
        ]
        if causes and (written.kind == FaultKind.WRITTEN_NAN or is_in_gradjax):
            self.labels[own] = max(causes)
        elif is_in_gradjax and (norm := _unsquarable_norm(self.operands)):
            self._label_new(own, FaultKind.BORN, cause="overflow", is_unsquarable=True, needed=norm)

    def _label_used_mask(self, mask: Fault) -> None:
        """A written infinity is no fault, but what arithmetic makes of it may be one."""
        is_nan = (self.labels == mask.label) & np.isnan(self.result.real())
        is_infinite = (self.labels == mask.label) & ~is_nan
        fields = {"argument": mask if mask.path else mask.argument, "uses_mask": True}
        constants = [operand for operand in self.operands if operand.is_constant]
        if self.operation.name == "mul" and len(constants) == 1 and constants[0].faults:
            # No mask needs an infinite factor, but one above 65504 becomes infinite in fp16.
            cause = "overflow" if limit_of(self.result.array.dtype) < 1e5 else "invalid"
            self._label_new(is_infinite, FaultKind.BORN, cause=cause, **fields)
        elif not self.result.is_constant:
            self._label_new(is_infinite & self._spends(mask), FaultKind.SPENT_MASK, **fields)
        self._label_new(is_nan, FaultKind.BORN, **fields)

    def _spends(self, mask: Fault) -> np.ndarray | bool:
        """Where a mask's infinity is treated as a number: it is summed up, or made positive."""
        name = self.operation.name
        is_scalar = self.result.array.ndim == len(self.operation.devices.shape)
        ends_in_a_loss = is_scalar and name in (*primitives.ADDITIONS, "reduce_min", "reduce_max")
        is_data = mask.path is not None and name not in primitives.APPLY_A_MASK
        if mask.kind == FaultKind.MASK and (name in primitives.SUMS or ends_in_a_loss or is_data):
            return True
        for operand in self.operands:
            if mask in operand.faults and (operand.real()[operand.holds(mask)] > 0).any():
                return False
        return np.isposinf(self.result.real())

    def _label_new(self, elements: np.ndarray, kind: FaultKind, **fields: Any) -> None:
        """Makes a new fault of some elements, if any, and describes it while its arrays exist."""
        if not elements.any():
            return
        name, operands, result, site = self.operation.name, self.operands, self.result, self.site
        fault = self.new_fault(kind, site=site, **fields)
        self.labels[elements] = fault.label
        fault.operation = "square" if fault.is_unsquarable else name
        fault.written = result.written if fault.uses_mask else None
        fault.opaque = None if name in primitives.TRANSPARENT else name
        fault.layer = "/".join(site.scopes) or (result.parameter[1] if result.parameter else None)
        fault.mark(result.array, elements)
        numbers = [x for x in operands if isinstance(getattr(x.array, "dtype", None), np.dtype)]
        fault.operands = tuple(self._summary(operand, fault.first) for operand in numbers)
        if fault.cause == "overflow" and not (fault.is_unsquarable or fault.uses_mask):
            fault.needed = self._needed(elements)

    def _summary(self, operand: Value, first: int) -> Operand:
        elements = operand.real()
        finite = elements[np.isfinite(elements)] if operand.faults else elements
        extent = (float(finite.min()), float(finite.max())) if finite.size else None
        element = None
        if self.operation.name in primitives.ELEMENTWISE:
            element = float(aligned([elements, np.asarray(self.result.array)])[0].flat[first])
        shape = elements.shape[len(self.operation.devices.shape) :]
        return Operand(operand.array.dtype, shape, extent, element)

    def _needed(self, elements: np.ndarray) -> float | None:
        """The largest magnitude that did not fit, from a second run in a wider dtype."""
        dtype = self.result.array.dtype
        fits_float32 = dtype.itemsize < 4 and dtype != jnp.bfloat16
        lacks_dtype = not fits_float32 and jax.default_backend() == "tpu"
        is_complex = any(np.iscomplexobj(value.array) for value in (*self.operands, self.result))
        # The jaxpr by which a scatter adds is typed, and so cannot be widened.
        if lacks_dtype or is_complex or self.operation.name.startswith("scatter"):
            return None
        arrays = [np.asarray(operand.array) for operand in self.operands]
        wide = self.operation.widened(arrays, np.dtype(np.float32 if fits_float32 else np.float64))
        needed = float(np.abs(as_real(wide[self.index])[elements]).max())
        return needed if np.isfinite(needed) else None


def _traces_of(fault: Fault, operand: Value) -> np.ndarray:
    traces = np.zeros(operand.array.shape, operand.array.dtype)
    if fault in operand.faults:
        traces[operand.holds(fault)] = np.nan
    return traces


def _unsquarable_norm(operands: Sequence[Value]) -> float | None:
    """The norm that a `where` of gradjax's makes infinite because it is too large to square."""
    for operand in operands:
        # The largest float32 itself is one of gradjax's placeholders.
        is_too_large = _TOO_LARGE_TO_SQUARE <= operand.largest < limit_of(np.float32)
        if is_too_large or any(fault.cause == "overflow" for fault in operand.faults):
            return operand.largest
    return None
