"""Follows a mask's large constant, such as -1e9 or the lowest number of a dtype.

Such a constant is no peak. If it overflows to `-inf`, it still does what it is meant to do.
"""

from collections.abc import Sequence

import numpy as np

from gradjax.reporting.numerics import blame, jaxprs
from gradjax.reporting.numerics.execution import Operation
from gradjax.reporting.numerics.in_numpy import aligned
from gradjax.reporting.numerics.values import Value, limit_of

# The smallest constant in common use is 1e4, which bfloat16 rounds to this.
_SMALLEST = 9984
# These are the operations by which a mask is applied.
APPLY = blame.HAND_ON | jaxprs.EXTREMES | jaxprs.ADDITIONS


def given(value: Value) -> float:
    """The size of the mask if an argument or a constant holds only 0 and one large negative."""
    if not _SMALLEST <= value.largest < np.inf:
        return 0.0
    elements = value.real()
    is_zero = elements == 0
    is_mask = (is_zero | (elements == -value.largest)).all()
    return value.largest if is_mask and (is_zero.any() or elements.ndim == 0) else 0.0


def after(operation: Operation, operands: Sequence[Value]) -> float:
    """The size of the mask in the result of an operation, or 0."""
    floats = [operand for operand in operands if operand.is_float]
    sizes = [operand.mask for operand in floats if not operand.is_constant]
    if operation.name in blame.MOVES and len(floats) > 1:
        sizes += [x.largest for x in floats if x.is_constant and _is_mask_constant(x)]
    if operation.name in APPLY or operation.name == "neg":
        return min(filter(None, sizes), default=0.0)
    constants = [operand for operand in floats if operand.is_constant]
    if operation.name not in ("mul", "div") or len(constants) != 1 or len(floats) != 2:
        return 0.0
    factor = constants[0].largest
    (other,) = (operand for operand in floats if not operand.is_constant)
    if operation.name == "div":
        return other.mask / factor if other is floats[0] and factor else 0.0
    if _is_mask_constant(constants[0]) and other.largest == 1:
        magnitudes = np.abs(other.real())
        return factor if set(np.unique(magnitudes)) == {0, 1} else 0.0
    return other.mask * factor


def overflowed(operation: Operation, operands: Sequence[Value], result: Value) -> np.ndarray:
    """The elements of a result that are infinite only because of a written constant."""
    elements = result.real()
    if operation.name == "gather":
        return np.isinf(elements)  # This is its fill_value.
    if operation.name in jaxprs.CASTS and operands[0].is_constant:
        is_scalar = elements.ndim == len(operation.devices.shape)
        return np.isneginf(elements) | is_scalar
    if not result.mask or operation.name not in jaxprs.ELEMENTWISE:
        return np.zeros(elements.shape, bool)
    is_masked = np.zeros(elements.shape, bool)
    for place, operand in enumerate(operands):
        if operand.mask:
            sign = 1 if (operation.name, place) == ("sub", 1) else -1
            is_masked |= aligned([elements, sign * operand.real() >= operand.mask / 2])[1]
    return np.isneginf(elements) & is_masked


def largest_unmasked(value: Value) -> float:
    """The largest finite magnitude, apart from the elements that hold a mask's constant."""
    bound = value.mask / 2 or np.inf
    if value.largest < bound:
        return value.largest
    if value.is_all_bad:
        return 0.0
    magnitudes = np.abs(value.real())
    return float(np.where(magnitudes < bound, magnitudes, 0).max())


def _is_mask_constant(value: Value) -> bool:
    """A positive constant, which is subtracted, must be 1e4 or huge to be told from a factor."""
    if not _SMALLEST <= value.largest < np.inf:
        return False
    is_negative = np.asarray(value.array).flat[0].real < 0
    is_usual = value.largest <= 1e4 or value.largest >= min(1e9, limit_of(value.array.dtype))
    return is_negative or is_usual
