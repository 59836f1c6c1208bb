"""Names the layer of a value by the nearest parameter before it, for models without scopes."""

from collections.abc import Sequence
from typing import Any

from gradjax.reporting.numerics import blame
from gradjax.reporting.numerics.execution import Operation
from gradjax.reporting.numerics.sites import Site
from gradjax.reporting.numerics.values import Value

# What a gather takes from an embedding is an activation.
_KEEP_A_PARAMETER = blame.HAND_ON - {"gather"}


class Layers:
    """Hands the path of the latest parameter from the operands to the result."""

    def __init__(self) -> None:
        self._clock = 0
        # For a line and the parameter before its input, the parameter that this input met there.
        self._met: dict[Any, str] = {}

    def follow(
        self, operation: Operation, operands: Sequence[Value], result: Value, site: Site
    ) -> None:
        """Sets what `result` says about parameters."""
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


def _latest(values: Sequence[Value]) -> tuple[int, str] | None:
    return max((value.parameter for value in values if value.parameter), default=None)
