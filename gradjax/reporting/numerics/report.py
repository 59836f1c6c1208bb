"""What `check_numerics` returns."""

import dataclasses

import numpy as np

from gradjax.reporting.numerics import text
from gradjax.reporting.numerics.peaks import Peak
from gradjax.reporting.numerics.values import Fault
from gradjax.reporting.numerics.verdict import Verdict


@dataclasses.dataclass(frozen=True)
class Origin:
    """The earliest fault that reaches the results.

    Attributes:
        cause: "input" if an argument held it, "overflow" if a finite result did not fit its dtype,
            and otherwise "invalid".
        path: For an input, its path among the arguments.
        operation: The name of the primitive. An input has none.
        dtype: That of the primitive's result, or of the input.
        file: The user's file. It is `None` for an input, and if no line of the user's leads here.
        line: For the backward pass, the forward line that it differentiates.
        backward: Whether it is in the backward pass. What `remat` computes again is forward.
        iteration: The index in each enclosing `scan` or `while`, outermost first.
        layer: The Linen module or named scope, or else the path of the nearest parameter before it.
        index: The first bad element. Inside `shard_map` or `pmap` it counts within one device.
    """

    cause: str
    path: str | None
    operation: str | None
    dtype: np.dtype
    file: str | None
    line: int | None
    backward: bool
    iteration: tuple[int, ...]
    layer: str | None
    index: tuple[int, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class NumericsReport:
    """The result of a check. It prints as a text for a person.

    Attributes:
        origin: `None` if no fault reaches the results.
        peaks: The user's lines whose values come nearest to the limit of their dtype.
    """

    origin: Origin | None
    peaks: list[Peak]
    _text: str

    def __repr__(self) -> str:
        return self._text


def of(verdict: Verdict) -> NumericsReport:
    """The report of a verdict. It holds no arrays."""
    origin = _origin(verdict.origin, verdict.backward) if verdict.origin else None
    return NumericsReport(origin, list(verdict.peaks), text.of(verdict))


def _origin(fault: Fault, backward: bool) -> Origin:
    site = fault.site if fault.path is None else None
    file, line = site.own_line if site and site.own_line else (None, None)
    return Origin(
        cause=fault.cause,
        path=fault.path,
        operation=fault.operation,
        dtype=fault.dtype,
        file=file,
        line=line,
        backward=backward,
        iteration=site.iteration if site else (),
        layer=fault.layer,
        index=fault.position()[1],
    )
