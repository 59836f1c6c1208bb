"""The lines whose values come nearest to the limit of their dtype.

A mask's large constant, such as -1e9 or the lowest number of a dtype, is no peak, so it is followed
through the program. If it overflows to `-inf`, it still does what it is meant to do.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradjax.reporting.numerics import primitives
from gradjax.reporting.numerics.execution import Operation
from gradjax.reporting.numerics.sites import USER, Site
from gradjax.reporting.numerics.values import Fault, Value, limit_of

_COUNT = 10
# The smallest constant of a mask in common use is 1e4, which bfloat16 rounds to this.
_SMALLEST = 9984


@dataclasses.dataclass(frozen=True)
class Peak:
    """The value of one line that comes nearest to the limit of its dtype.

    Attributes:
        largest: Its magnitude. For an overflow it is the one that did not fit, or `inf` if a wider
            dtype cannot hold that either.
    """

    file: str
    line: int
    iteration: tuple[int, ...]
    backward: bool
    dtype: np.dtype
    largest: float


class Peaks:
    """Keeps the peak of each of the user's lines."""

    def __init__(self) -> None:
        self._by_line: dict[tuple[str, int], Peak] = {}

    def consider(self, value: Value, site: Site) -> None:
        """Takes a result into account."""
        if site.owner == USER and site.own_line:
            self._keep(site, value.array.dtype, _largest_unmasked(value))

    def highest(self, overflows: Sequence[Fault], first: Sequence[Fault]) -> list[Peak]:
        """The highest peaks, with the overflows among them. The lines of `first` come first."""
        for fault in overflows:
            if fault.site and fault.owner == USER:
                self._keep(fault.site, fault.dtype, fault.needed or np.inf)
        leading = [fault.site.own_line for fault in first if fault.site]
        ranked = sorted(self._by_line.values(), key=share_of_limit, reverse=True)
        by_line = {line: self._by_line[line] for line in leading if line in self._by_line}
        by_line.update({(peak.file, peak.line): peak for peak in ranked})
        return list(by_line.values())[:_COUNT]

    def _keep(self, site: Site, dtype: Any, largest: float) -> None:
        if site.own_line is None:
            return
        known = self._by_line.get(site.own_line)
        if known is None or largest / limit_of(dtype) > share_of_limit(known):
            peak = Peak(*site.own_line, site.iteration, site.is_backward, np.dtype(dtype), largest)
            self._by_line[site.own_line] = peak


def share_of_limit(peak: Peak) -> float:
    """How near the peak is to the limit. An overflow is above 1."""
    return peak.largest / limit_of(peak.dtype)


def given_mask(value: Value) -> float:
    """The size of the mask if an argument or a constant holds only 0 and one large negative."""
    if not _SMALLEST <= value.largest < np.inf:
        return 0.0
    elements = value.real()
    is_zero = elements == 0
    is_mask = (is_zero | (elements == -value.largest)).all()
    return value.largest if is_mask and (is_zero.any() or elements.ndim == 0) else 0.0


def mask_after(operation: Operation, operands: Sequence[Value]) -> float:
    """The size of the mask in the result of an operation, or 0."""
    floats = [operand for operand in operands if operand.is_float]
    sizes = [operand.mask for operand in floats if not operand.is_constant]
    if operation.name in primitives.MOVES and len(floats) > 1:
        sizes += [x.largest for x in floats if x.is_constant and _is_mask_constant(x)]
    if operation.name in primitives.APPLY_A_MASK or operation.name == "neg":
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


def _largest_unmasked(value: Value) -> float:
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
