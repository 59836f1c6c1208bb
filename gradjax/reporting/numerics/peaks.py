"""The lines whose values come nearest to the limit of their dtype."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradjax.reporting.numerics import masks
from gradjax.reporting.numerics.sites import USER, Site
from gradjax.reporting.numerics.values import Fault, Value, limit_of

_COUNT = 10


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
            self._keep(site, value.array.dtype, masks.largest_unmasked(value))

    def highest(self, overflows: Sequence[Fault], first: Sequence[Fault]) -> tuple[Peak, ...]:
        """The highest peaks, with the overflows among them. The lines of `first` come first."""
        for fault in overflows:
            if fault.site and fault.owner == USER:
                self._keep(fault.site, fault.dtype, fault.needed or np.inf)
        leading = [fault.site.own_line for fault in first if fault.site]
        ranked = sorted(self._by_line.values(), key=share_of_limit, reverse=True)
        by_line = {line: self._by_line[line] for line in leading if line in self._by_line}
        by_line.update({(peak.file, peak.line): peak for peak in ranked})
        return tuple(by_line.values())[:_COUNT]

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
