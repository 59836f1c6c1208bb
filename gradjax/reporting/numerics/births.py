"""Tells what sort of fault an operation has made, and describes it while its arrays exist."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradjax.reporting.numerics import blame, jaxprs, masks
from gradjax.reporting.numerics.execution import Operation
from gradjax.reporting.numerics.in_numpy import aligned
from gradjax.reporting.numerics.sites import Site
from gradjax.reporting.numerics.values import Fault, FaultKind, Operand, Value, as_real, limit_of

# These are infinite at a pole if the operand at this place is 0. Otherwise they have overflowed.
_POLES = {"div": 1, "integer_pow": 0, "pow": 0}
# From this norm on, the sum of squares is not finite in float32.
_TOO_LARGE_TO_SQUARE = 2.0**64


class Event(NamedTuple):
    """An operation, and one of its results that is not finite, with its place among them."""

    operation: Operation
    operands: Sequence[Value]
    result: Value
    place: int
    site: Site


def overflows(event: Event) -> np.ndarray:
    """Where a result of finite operands would be finite in exact arithmetic."""
    name = event.operation.name
    if name not in _POLES:
        return np.full(event.result.array.shape, name in jaxprs.TOTAL)
    elements, base = aligned([event.result.real(), event.operands[_POLES[name]].real()])
    # XLA reads a subnormal float32 as 0.
    return np.isinf(elements) & (np.abs(base) >= np.finfo(base.dtype).tiny)


def multiplies_by_infinity(event: Event) -> bool:
    """Whether data is multiplied by an infinite constant, which no mask needs."""
    constants = [operand for operand in event.operands if operand.is_constant]
    return event.operation.name == "mul" and len(constants) == 1 and bool(constants[0].faults)


def spends(event: Event, mask: Fault) -> np.ndarray | bool:
    """Where a mask's infinity is treated as a number: it is summed up, or made positive."""
    operation, operands, result, _, _ = event
    if result.is_constant:
        return False
    is_scalar = result.array.ndim == len(operation.devices.shape)
    ends_in_a_loss = is_scalar and operation.name in (*jaxprs.ADDITIONS, "reduce_min", "reduce_max")
    is_summed = operation.name in jaxprs.SUMS or ends_in_a_loss
    is_data = mask.path is not None and operation.name not in masks.APPLY
    if mask.kind == FaultKind.MASK and (is_summed or is_data):
        return True
    for operand in operands:
        if mask in operand.faults and (operand.real()[operand.holds(mask)] > 0).any():
            return False
    return np.isposinf(result.real())


def unsquarable_norm(event: Event) -> float | None:
    """The norm that a `where` of gradjax's makes infinite because it is too large to square."""
    for operand in event.operands:
        # The largest float32 itself is one of gradjax's placeholders.
        is_too_large = _TOO_LARGE_TO_SQUARE <= operand.largest < limit_of(np.float32)
        if is_too_large or any(fault.cause == "overflow" for fault in operand.faults):
            return operand.largest
    return None


def describe(fault: Fault, event: Event, elements: np.ndarray) -> None:
    """Records what the report will say of a new fault in some elements of the result."""
    operation, operands, result, _, site = event
    fault.operation = "square" if fault.is_unsquarable else operation.name
    fault.written = result.written if fault.uses_mask else None
    fault.opaque = operation.name if blame.is_opaque(operation) else None
    fault.layer = "/".join(site.scopes) or (result.parameter[1] if result.parameter else None)
    fault.mark(result.array, elements)
    numbers = [x for x in operands if isinstance(getattr(x.array, "dtype", None), np.dtype)]
    fault.operands = tuple(_summary(event, operand, fault.first) for operand in numbers)
    if fault.cause == "overflow" and not (fault.is_unsquarable or fault.uses_mask):
        fault.needed = _needed(event, elements)


def _summary(event: Event, operand: Value, first: int) -> Operand:
    elements = operand.real()
    finite = elements[np.isfinite(elements)] if operand.faults else elements
    extent = (float(finite.min()), float(finite.max())) if finite.size else None
    element = None
    if event.operation.name in jaxprs.ELEMENTWISE:
        element = float(aligned([elements, np.asarray(event.result.array)])[0].flat[first])
    shape = elements.shape[len(event.operation.devices.shape) :]
    return Operand(operand.array.dtype, shape, extent, element)


def _needed(event: Event, elements: np.ndarray) -> float | None:
    """The largest magnitude that did not fit, from a second run in a wider dtype."""
    operation, operands, result, place, _ = event
    fits_float32 = result.array.dtype.itemsize < 4 and result.array.dtype != jnp.bfloat16
    lacks_dtype = not fits_float32 and jax.default_backend() == "tpu"
    is_complex = any(np.iscomplexobj(value.array) for value in (*operands, result))
    # The jaxpr by which a scatter adds is typed, and so cannot be widened.
    if lacks_dtype or is_complex or operation.name.startswith("scatter"):
        return None
    dtype = np.dtype(np.float32 if fits_float32 else np.float64)
    wide = operation.widened([np.asarray(operand.array) for operand in operands], dtype)[place]
    needed = float(np.abs(as_real(wide)[elements]).max())
    return needed if np.isfinite(needed) else None
