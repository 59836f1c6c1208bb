"""Which inputs of a function reach other devices, read off its jaxpr."""

import concurrent.futures
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.sharding import PartitionSpec as P

from gradjax.core.sharding.types import Axes, as_axes, union

# These primitives name an axis, but send nothing along it. In JAX 0.10 the last two end in "_p".
_SILENT = ("axis_index", "pvary", "preduced", "reduced_vary_cast", "vary_unreduced_cast")


class _Dependency(NamedTuple):
    """Something that a value depends on.

    Attributes:
        input: The place of an input, or `None` for anything else.
        axis: The axis of a collective on the way, or `None` for none.
        has_own_derivative: Whether that collective is inside a `custom_vjp` or `custom_jvp`.
    """

    input: int | None
    axis: str | None = None
    has_own_derivative: bool = False


_Dependencies: TypeAlias = frozenset[_Dependency]


class Traffic:
    """The collectives that a function's outputs depend on. It may see more than there are."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Array]) -> None:
        """Traces `function(*inputs)`, whose first output leaf must be the loss."""
        _check_reading()
        jaxpr = jax.make_jaxpr(function)(*inputs).jaxpr
        sources = [frozenset({_Dependency(place)}) for place in range(len(inputs))]
        self._outputs = _follow(jaxpr, sources, has_own_derivative=False)

    def loss_crosses(self, axes: Axes) -> bool:
        """Whether the loss depends on a collective over any of `axes`."""
        return any(source.axis in axes for source in self._outputs[0])

    def axes_that_jax_differentiates(self) -> Axes:
        """The axes of the collectives behind the loss whose derivative is JAX's own."""
        sources = self._outputs[0]
        return union(s.axis for s in sources if s.axis is not None and not s.has_own_derivative)

    def inputs_sent_over(self, axes: Axes) -> set[int | None]:
        """The places of the inputs that reach any output by a collective over `axes`."""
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
    outputs = _follow(jaxpr, [frozenset({_Dependency(0)})], has_own_derivative=False)
    if [_Dependency(0, "probe") in sources for sources in outputs] != [True, False]:
        raise RuntimeError(
            f"gradjax cannot read the collectives of JAX {jax.__version__}, and its gradients "
            "could be wrong. Upgrade gradjax, or go back to a version of JAX that it is tested on."
        )


def _follow(
    jaxpr: Any, inputs: Sequence[_Dependencies], has_own_derivative: bool
) -> list[_Dependencies]:
    """The sources of each output of a jaxpr, given those of its inputs."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(variable: Any) -> _Dependencies:
        if isinstance(variable, core.Literal):
            return frozenset()
        return known.get(variable, frozenset())

    for equation in jaxpr.eqns:
        outputs = _through(equation, [read(v) for v in equation.invars], has_own_derivative)
        known.update(zip(equation.outvars, outputs, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _through(
    equation: Any, inputs: list[_Dependencies], has_own_derivative: bool
) -> list[_Dependencies]:
    name = equation.primitive.name.removesuffix("_p")
    has_own_derivative |= name.startswith("custom_")
    bodies = list(core.jaxprs_in_params(equation.params))
    shape = (len(equation.invars), len(equation.outvars))
    if len(bodies) == 1 and (len(bodies[0].invars), len(bodies[0].outvars)) == shape:
        if name == "scan":
            return _through_scan(equation, bodies[0], inputs, has_own_derivative)
        return _follow(bodies[0], inputs, has_own_derivative)

    # Otherwise each output is taken to depend on every input, and on all that any body does.
    sources: _Dependencies = frozenset().union(*inputs)
    for body in bodies:
        sources = sources.union(*_follow(body, [sources] * len(body.invars), has_own_derivative))
    named = () if name in _SILENT else equation.params.get("axis_name", equation.params.get("axes"))
    for axis in as_axes(named):
        if isinstance(axis, str):
            senders = {None, *(source.input for source in sources)}
            sources |= {_Dependency(sender, axis, has_own_derivative) for sender in senders}
    return [sources] * len(equation.outvars)


def _through_scan(
    equation: Any, body: Any, inputs: list[_Dependencies], has_own_derivative: bool
) -> list[_Dependencies]:
    """Feeds outputs back until nothing changes. Any input of an output's type may be its carry."""

    def kind(variable: Any) -> Any:
        return variable.aval.shape, variable.aval.dtype

    while True:
        outputs = _follow(body, inputs, has_own_derivative)
        by_kind = list(zip(map(kind, equation.outvars), outputs, strict=True))
        fed_back = [
            sources.union(*(output for own, output in by_kind if own == kind(variable)))
            for variable, sources in zip(equation.invars, inputs, strict=True)
        ]
        if fed_back == inputs:
            return outputs
        inputs = fed_back
