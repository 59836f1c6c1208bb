"""Which inputs of a function reach other devices, read off its jaxpr."""

import concurrent.futures
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from gradjax.core.jaxprs import Marks, Scope, follow, joined, name_of
from gradjax.core.sharding.types import Axes, as_axes, union

# These primitives name an axis, but send nothing along it.
_SILENT = ("axis_index", "pvary", "preduced", "reduced_vary_cast", "vary_unreduced_cast")


class _Dependency(NamedTuple):
    """Something that a value depends on.

    Attributes:
        input: The index of an input, or `None` for anything else.
        axis: The axis of a collective on the way, or `None` for none.
        has_own_derivative: Whether that collective is inside a `custom_vjp` or `custom_jvp`.
    """

    input: int | None
    axis: str | None = None
    has_own_derivative: bool = False


class Traffic:
    """The collectives that a function's outputs depend on. It may see more than there are."""

    def __init__(self, jaxpr: Any, inputs: int) -> None:
        """Follows the first `inputs` inputs of a jaxpr, whose first output must be the loss."""
        _check_reading()
        marks = [frozenset({_Dependency(index)}) for index in range(inputs)]
        self._outputs = follow(jaxpr, marks, _with_collectives)

    def loss_crosses(self, axes: Axes) -> bool:
        """Whether the loss depends on a collective over any of `axes`."""
        return any(source.axis in axes for source in self._outputs[0])

    def axes_that_jax_differentiates(self) -> Axes:
        """The axes of the collectives behind the loss whose derivative is JAX's own."""
        sources = self._outputs[0]
        return union(s.axis for s in sources if s.axis is not None and not s.has_own_derivative)

    def inputs_sent_over(self, axes: Axes) -> set[int | None]:
        """The indices of the inputs that reach any output by a collective over `axes`."""
        return {
            source.input for output in self._outputs for source in output if source.axis in axes
        }


@functools.cache
def _check_reading() -> None:
    """Raises if this version of JAX writes a sum over devices, or a cast, in an unknown way."""

    def sum_and_cast(x: Array) -> tuple[Array, Array]:
        varying = lax.pcast(x, "probe", to="varying")
        return lax.psum(varying, "probe"), varying

    mesh = jax.sharding.AbstractMesh((2,), ("probe",))
    mapped = jax.shard_map(sum_and_cast, mesh=mesh, in_specs=P(), out_specs=(P(), P("probe")))
    # The probe must not be traced as a part of the caller's mesh or maps.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        jaxpr = thread.submit(jax.make_jaxpr(mapped), np.zeros(1, np.float32)).result().jaxpr
    outputs = follow(jaxpr, [frozenset({_Dependency(0)})], _with_collectives)
    if [_Dependency(0, "probe") in sources for sources in outputs] != [True, False]:
        raise RuntimeError(
            f"gradjax cannot read the collectives of JAX {jax.__version__}, and its gradients "
            "could be wrong. Upgrade gradjax, or go back to a version of JAX that it is tested on."
        )


def _with_collectives(equation: Any, operands: list[Marks], scope: Scope) -> Marks:
    """What the operands depend on, and the collective that this equation may be."""
    sources = joined(operands)
    has_own_derivative = any(name_of(outer).startswith("custom_") for outer in scope)
    named = equation.params.get("axis_name", equation.params.get("axes"))
    for axis in as_axes(() if name_of(equation) in _SILENT else named):
        if isinstance(axis, str):
            senders = {None, *(source.input for source in sources)}
            sources |= {_Dependency(sender, axis, has_own_derivative) for sender in senders}
    return sources
