"""Running a traced loss with a measurement at each tap.

A measurement is a vector of three numbers: the largest value, the sum of squares and the count.
Those of the forward pass come out as further results, stacked by each `scan` on their way. A
backward pass can report only through gradients. So zeros, the probes, go in with the arguments, and
the gradient of each probe is made to be the measurement of the gradient at its tap.
"""

import functools
import math
from collections import defaultdict
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from gradjax.core import jaxprs
from gradjax.core.jaxprs import Scope, name_of
from gradjax.core.norms.squares import magnitude
from gradjax.core.numerics import float32
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.types import Axes
from gradjax.training.activations.taps import Tap

# An array for some of the taps, by their places in the list of all.
ByTap: TypeAlias = dict[int, Array]


def loops_in(scope: Scope, with_maps: bool) -> dict[int, int]:
    """The length of each `scan`, and perhaps the devices of each `shard_map`, by its identity."""
    sizes = {}
    for outer in scope:
        if name_of(outer) == "scan":
            sizes[id(outer)] = outer.params["length"]
        elif name_of(outer) == "shard_map" and with_maps:
            mesh = outer.params["mesh"]
            sizes[id(outer)] = math.prod(mesh.shape[axis] for axis in jaxprs.manual_axes(outer))
    return sizes


def over_devices(measurements: Array, axes: Axes) -> Array:
    """Merges the measurements of the devices along `axes`."""
    largest = collectives.worst(measurements[..., :1], axes)
    return jnp.concatenate([largest, collectives.psum(measurements[..., 1:], axes)], axis=-1)


class Rewriter:
    """Runs jaxprs. Only the equations that hold a tap are opened and built anew."""

    def __init__(self, taps: list[Tap]) -> None:
        self._taps = taps
        self._inside: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for place, tap in enumerate(taps):
            for depth in range(len(tap.site)):
                self._inside[tap.site[: depth + 1]].append(place)

    def run(
        self, jaxpr: Any, inputs: list[Any], probes: ByTap, outer: tuple[int, ...] = ()
    ) -> tuple[list[Any], ByTap]:
        """The outputs of a jaxpr, and the measurements of its forward pass."""
        measurements: ByTap = {}
        rules: Any = {"scan": self._scan, "cond": self._cond, "shard_map": self._shard_map}
        for name in jaxprs.CALLS:
            rules[name] = self._custom_call if name.startswith("custom_") else self._call

        def run_equation(equation: Any, operands: list[Any]) -> list[Any]:
            site = (*outer, id(equation))
            if site not in self._inside:
                return jaxprs.apply(equation, operands)
            own = {i: _on_this_mesh(probes[i]) for i in self._inside[site] if i in probes}
            rule = rules.get(name_of(equation), self._tap)
            results, measured = rule(equation, operands, own, site)
            measurements.update(measured)
            return results

        outputs = jaxprs.evaluate(jaxpr, inputs, run_equation)
        return outputs, jax.tree.map(_on_this_mesh, measurements)

    def _tap(self, equation: Any, operands: list[Any], probes: ByTap, site: Any) -> Any:
        (place,) = self._inside[site]
        (result,) = jaxprs.apply(equation, operands)
        measurement = _measure(lax.stop_gradient(result), self._taps[place].is_attention)
        return [_probed(result, probes[place]) if probes else result], {place: measurement}

    def _call(self, equation: Any, operands: list[Any], probes: ByTap, site: Any) -> Any:
        body: Any = functools.partial(self.run, jaxprs.bodies(equation)[0], outer=site)
        if "prevent_cse" in equation.params:
            prevent_cse = equation.params["prevent_cse"] is not False
            body = jax.checkpoint(body, prevent_cse=prevent_cse, policy=equation.params["policy"])
        return body(operands, probes)

    def _custom_call(self, equation: Any, operands: list[Any], probes: ByTap, site: Any) -> Any:
        """The call keeps its own derivative. A copy of it is measured, which XLA merges with it."""
        _, measurements = self._call(equation, lax.stop_gradient(operands), {}, site)
        results = jaxprs.apply(equation, operands)
        for place, probe in probes.items():
            index: Any = self._taps[place].place_in_custom_call
            results[index] = _probed(results[index], probe)
        return results, measurements

    def _scan(self, equation: Any, operands: list[Any], probes: ByTap, site: Any) -> Any:
        fixed, carried = jaxprs.scan_counts(equation)

        def body(carry: list[Any], item: tuple[list[Any], ByTap]) -> Any:
            inputs = operands[:fixed] + carry + item[0]
            results, measurements = self.run(equation.params["jaxpr"], inputs, item[1], site)
            return results[:carried], (results[carried:], measurements)

        options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
        items = operands[fixed + carried :], probes
        carry, (stacks, measurements) = lax.scan(
            body, operands[fixed : fixed + carried], items, **options
        )
        return carry + stacks, measurements

    def _cond(self, equation: Any, operands: list[Any], probes: ByTap, site: Any) -> Any:
        def nothing(tap: Tap) -> Array:
            shape = (*loops_in(tap.scope[len(site) :], with_maps=False).values(), 3)
            empty = jnp.broadcast_to(float32([-jnp.inf, 0, 0]), shape)
            return types.vary(empty, types.manual_axes())

        def branch(jaxpr: Any, inputs: list[Any], probes: ByTap) -> Any:
            results, measurements = self.run(jaxpr, inputs, probes, site)
            others = [place for place in self._inside[site] if place not in measurements]
            return results, measurements | {place: nothing(self._taps[place]) for place in others}

        branches = [functools.partial(branch, jaxpr) for jaxpr in equation.params["branches"]]
        return lax.switch(operands[0], branches, operands[1:], probes)

    def _shard_map(self, equation: Any, operands: list[Any], probes: ByTap, site: Any) -> Any:
        params = equation.params
        axes = jaxprs.manual_axes(equation)

        def body(inputs: list[Any], probes: ByTap) -> Any:
            own = {place: probe[collectives.index(axes)] for place, probe in probes.items()}
            results, measurements = self.run(params["jaxpr"], inputs, own, site)
            return results, {place: over_devices(x, axes) for place, x in measurements.items()}

        return jax.shard_map(
            body,
            mesh=params["mesh"],
            in_specs=(list(params["in_specs"]), P()),
            out_specs=(list(params["out_specs"]), P()),
            axis_names=set(axes),
            check_vma=params["check_vma"],
        )(operands, probes)


def _on_this_mesh(array: Array) -> Array:
    """Some functions, such as indexing with `out_sharding`, make Explicit axes Auto for a while."""
    return jax.sharding.reshard(array, P()) if types.has_explicit_axes(array) else array


@functools.partial(jax.jit, static_argnums=1)
def _measure(array: Array, is_signed: bool = False) -> Array:
    """The measurement of this device's values. Those that several devices hold count only once."""
    axes = types.manual_axes()
    copies = collectives.size(types.without(axes, types.may_differ(array, axes)))
    values = magnitude(array)
    largest = jnp.max(values if is_signed else jnp.abs(values), initial=-jnp.inf)
    figures = [largest, jnp.sum(values * values) / copies, array.size / copies]
    return types.stack(types.vary(list(map(float32, figures)), axes))


@jax.custom_vjp
def _probed(array: Array, probe: Array) -> Array:
    return array


_probed.defvjp(lambda array, probe: (array, None), lambda _, slope: (slope, _measure(slope)))
