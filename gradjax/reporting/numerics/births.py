"""Describes a fault at the moment that an operation makes it."""

from collections.abc import Sequence

import jax
import numpy as np

from gradjax.reporting.numerics import jaxprs
from gradjax.reporting.numerics.execution import Operation, aligned
from gradjax.reporting.numerics.values import Fault, Operand, Value, as_real

# These are infinite at a pole if the operand at this place is 0. Otherwise they have overflowed.
_POLES = {"div": 1, "integer_pow": 0, "pow": 0}


def overflows(operation: Operation, operands: Sequence[Value], result: Value) -> np.ndarray:
    """Where a result of finite operands would be finite in exact arithmetic."""
    if operation.name not in _POLES:
        return np.full(result.array.shape, operation.name in jaxprs.TOTAL)
    elements, base = aligned([result.real(), operands[_POLES[operation.name]].real()])
    return np.isinf(elements) & (base != 0)


def describe(
    fault: Fault, operation: Operation, operands: Sequence[Value], result: Value, born: np.ndarray
) -> None:
    """Records what the report will say, since the arrays themselves are not kept."""
    fault.operation = operation.name
    fault.mark(result.array, born)
    scopes = fault.site.scopes if fault.site else ()
    fault.layer = "/".join(scopes) or (result.parameter[1] if result.parameter else None)
    numbers = [x for x in operands if isinstance(getattr(x.array, "dtype", None), np.dtype)]
    fault.operands = tuple(_summary(operation, x, result, fault.first) for x in numbers)
    if fault.cause == "overflow" and not any(x.is_all_bad for x in operands):
        fault.needed = _needed(operation, operands, result, born)


def _summary(operation: Operation, operand: Value, result: Value, first: int) -> Operand:
    elements = operand.real()
    finite = elements[np.isfinite(elements)] if operand.faults else elements
    extent = (float(finite.min()), float(finite.max())) if finite.size else None
    element = None
    if operation.name in jaxprs.ELEMENTWISE:
        element = float(aligned([elements, np.asarray(result.array)])[0].flat[first])
    shape = elements.shape[len(operation.devices.shape) :]
    return Operand(operand.array.dtype, shape, extent, element)


def _needed(
    operation: Operation, operands: Sequence[Value], result: Value, born: np.ndarray
) -> float | None:
    """The largest magnitude that did not fit, from a second run in a wider dtype."""
    dtype = result.array.dtype
    is_half = dtype.itemsize < 4 and dtype != jax.numpy.bfloat16
    has_float64 = jax.default_backend() != "tpu"
    is_real = not any(np.iscomplexobj(operand.array) for operand in (*operands, result))
    if not is_real or not (is_half or has_float64):
        return None
    wide = np.dtype(np.float32 if is_half else np.float64)
    arrays = [np.asarray(operand.array) for operand in operands]
    needed = float(np.abs(as_real(operation.widened(arrays, wide))[born]).max())
    return needed if np.isfinite(needed) else None
