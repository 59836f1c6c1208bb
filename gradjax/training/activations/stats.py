"""Running a traced loss with a measurement at each tap, and making metrics of those.

A measurement is a vector of three numbers: the largest value, the sum of squares and the count.
Those of the forward pass come out as further results, stacked by each `scan` on their way. A
backward pass can report only through gradients. So zeros, the probes, go in with the arguments, and
the gradient of each probe is made to be the measurement of the gradient at its tap.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from gradjax.core import checks, jaxprs, trees
from gradjax.core.jaxprs import NO_MARKS, Scope, name_of
from gradjax.core.loss_scale import scale_in
from gradjax.core.norms.squares import magnitude
from gradjax.core.numerics import LARGEST_FLOAT16, divide, float32
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Tree
from gradjax.training import normalizer, outputs
from gradjax.training.activations.taps import DATA, Tap, Taps, Weight
from gradjax.training.gradients import check_params

# An array for some of the taps, by their places in the list of all.
ByTap: TypeAlias = dict[int, Array]


def activation_stats(
    loss_fn: Callable[..., Any], *, has_aux: bool = False, backward: bool = True
) -> Callable[..., dict[str, Any]]:
    """A function that measures a model's activations and attention logits, without changing it.

    Trouble shows in them long before it reaches the loss or the gradients. Call it as the function
    from `value_and_grad` is called, on the steps that you log:

        figures = activation_stats(loss_fn)(params, batch, *args, state=state)

    It also takes `rng=`, `carry=` and `normalizers=`. It compiles itself, and gives scalars:

    - `activation_max/<weight>` and `activation_rms/<weight>`, of the result of each product,
      convolution or lookup with that weight, before any bias.
    - `activation_grad_max/<weight>` and `activation_grad_rms/<weight>`, of the loss's gradient
      there. It is taken under the loss scale in `state`, and then unscaled.
    - `attention_logit/<weight>`, the largest unmasked input of each softmax over a product of two
      activations. The weight is that of the keys.
    - `headroom/<weight>`, for a result in fp16: 65,504 over its largest value or scaled gradient.

    A weight is named by its path, and each layer that a `scan` runs over gets its number after
    that. A weight with several uses gets one figure over all. What it cannot look into, such as a
    `while` loop or a fused attention kernel, gets no key. Inside `shard_map` or `pmap` the figures
    are those of all devices, and the loss is the mean of theirs.

    Args:
        loss_fn: As for `value_and_grad`.
        has_aux: Whether it returns `(loss, aux)`.
        backward: Whether to run the backward pass too, which the keys of gradients need.

    Examples:
        >>> stats = gradjax.activation_stats(lambda params, x: jnp.mean(x @ params["w"]))
        >>> figures = stats({"w": jnp.ones(1)}, jnp.array([[1.0], [-7.0]]), state=None)
        >>> float(figures["activation_max/w"]), float(figures["activation_rms/w"])
        (7.0, 5.0)
    """
    checks.flag("has_aux", has_aux)
    checks.flag("backward", backward)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def compiled(structure: Any, settings: tuple[Any, ...], arrays: list[Any]) -> Any:
        leaves = [x if x is not None else y for x, y in zip(arrays, settings, strict=True)]
        with types.explicit_mesh_in_scope(arrays):
            metrics = _metrics(loss_fn, has_aux, backward, *jax.tree.unflatten(structure, leaves))
        # Handing over one vector is far quicker than handing over its scalars.
        keys = tuple(key for own in metrics for key in own)
        return {keys: jnp.concatenate([values.ravel() for values in metrics.values()])}

    @checks.needs_state
    def stats(
        params: Tree,
        batch: Tree,
        *args: Any,
        state: Tree,
        rng: Array | None = None,
        carry: Tree = None,
        normalizers: Tree = None,
    ) -> dict[str, Any]:
        check_params(params)
        given = (params, (batch, args, rng), carry, normalizers, scale_in(state))
        leaves, structure = jax.tree.flatten(given)
        # As in Equinox, a leaf that is no array is a setting, and shapes the program.
        arrays = [leaf if _is_array(leaf) else None for leaf in leaves]
        settings = tuple(None if _is_array(leaf) else leaf for leaf in leaves)
        ((keys, vector),) = compiled(structure, settings, arrays).items()
        return dict(zip(keys, types.scalars_of(vector), strict=True))

    return stats


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, (Array, np.ndarray, np.generic))


def _metrics(
    loss_fn: Callable[..., Any],
    has_aux: bool,
    backward: bool,
    params: Tree,
    data: tuple[Tree, tuple[Any, ...], Array | None],
    carry: Tree,
    normalizers: Tree,
    scale: Array | None,
) -> dict[tuple[str, ...], Array]:
    """The metrics as arrays, each under the keys of its values."""
    axes = types.manual_axes()
    scale = float32(1 if scale is None else scale)

    def loss_of(reports: Any) -> Array:
        batch, args, rng = data
        tracked = normalizer.track(normalizers, reports, scale, float32(1), axes)
        keywords = outputs.given(rng=rng, carry=carry, normalizers=tracked)
        output = loss_fn(params, batch, *args, **keywords)
        return outputs.unpack(output, has_aux, carry is not None)[0]

    # A normalizing layer works only if these are differentiated.
    reports = normalizer.probes(normalizers, axes)
    closed, found = _traced(loss_of, reports, params, data)
    taps = found.visible()
    if not taps:
        raise ValueError(
            "loss_fn has no product, convolution or lookup of its batch with a parameter that can "
            "be measured. Pass the weights as params and the data as batch, and do not close over "
            "them. It cannot look into a while_loop, or at weights that are concatenated first, as "
            "those of Linen's OptimizedLSTMCell are. Use a scan, and LSTMCell."
        )

    def run(probes: ByTap, reports: Any) -> tuple[Array, ByTap]:
        (loss,), measurements = _Rewriter(taps).run(closed, jax.tree.leaves(reports), probes)
        return loss, measurements

    probes = {}
    for place, tap in enumerate(taps):
        if backward and found.has_gradient(tap):
            # Each iteration and device has its own, since a shared probe's gradients would add up.
            shape = (*_loops_in(tap.scope, with_maps=True).values(), 3)
            probes[place] = types.vary(jnp.zeros(shape, jnp.float32), axes)
    slopes: ByTap = {}
    if probes:
        loss, pull_back, measurements = jax.vjp(run, probes, reports, has_aux=True)
        slopes, _ = pull_back(types.vary(scale.astype(loss.dtype), types.varying(loss)))
    else:
        loss, measurements = run(probes, reports)
    unit = scale * collectives.size(types.may_differ(loss, axes))
    if axes:
        merge = functools.partial(_over_devices, axes=axes)
        measurements, slopes = jax.tree.map(merge, (measurements, slopes))
    return _by_weight(taps, measurements, slopes, unit)


def _traced(loss_of: Any, reports: Any, params: Tree, data: Tree) -> tuple[Any, Taps]:
    """The loss as a jaxpr that closes over the parameters and the data, and its taps."""
    try:
        closed = jax.make_jaxpr(loss_of)(reports)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            "activation_stats must trace loss_fn, as jit does, and that failed with "
            f"{type(error).__name__}. Take float(), NumPy and `if` on arrays out of it."
        ) from error
    marks = {id(leaf): DATA for leaf in jax.tree.leaves(data) if _is_array(leaf)}
    # A loss that is given no data closes over it.
    unknown = NO_MARKS if marks else DATA
    for path, leaf in trees.named_leaves(params):
        if _is_array(leaf):
            marks[id(leaf)] = frozenset({Weight(path, leaf.size)})
    return closed, Taps(closed.jaxpr, [marks.get(id(x), unknown) for x in closed.consts])


def _by_weight(
    taps: list[Tap], forward: ByTap, backward: ByTap, unit: Array
) -> dict[tuple[str, ...], Array]:
    """Merges the uses of each weight. `unit` is the factor by which the gradients are too large."""
    uses = defaultdict(list)
    for place, tap in enumerate(taps):
        scans = _loops_in(tap.scope, with_maps=False)
        layers = tuple(length for scan, length in scans.items() if scan in tap.weight.scans)
        uses[tap.weight.path, layers, tap.is_attention].append(place)

    def merged(measurements: ByTap, places: list[int]) -> list[Array]:
        parts = []
        for index in places:
            # The axes of layers come first, and one axis holds all other repetitions.
            loops = _loops_in(taps[index].scope, with_maps=measurements is backward)
            axes = [axis for axis, loop in enumerate(loops) if loop in taps[index].weight.scans]
            moved = jnp.moveaxis(measurements[index], axes, range(len(axes)))
            parts.append(moved.reshape(*moved.shape[: len(axes)], -1, 3))
        together = jnp.concatenate(parts, axis=-2)
        return [together[..., 0].max(-1), together[..., 1].sum(-1), together[..., 2].sum(-1)]

    metrics: dict[tuple[str, ...], Array] = {}
    for (path, layers, is_attention), places in uses.items():
        largest, squares, count = merged(forward, places)
        # A branch that was not taken has measured nothing.
        largest = jnp.where(count > 0, largest, 0)
        own = {"attention_logit": largest}
        if not is_attention:
            own = {"activation_max": largest, "activation_rms": jnp.sqrt(divide(squares, count))}
        has_gradients = backward.keys() >= set(places)
        if has_gradients:
            steepest, squares, _ = merged(backward, places)
            own["activation_grad_max"] = steepest / unit
            own["activation_grad_rms"] = jnp.sqrt(divide(squares, count)) / unit
        halves = [i for i in places if taps[i].equation.outvars[0].aval.dtype == jnp.float16]
        if halves and not is_attention:
            passes = [forward, backward] if has_gradients else [forward]
            peaks = [merged(measurements, halves)[0] for measurements in passes]
            own["headroom"] = LARGEST_FLOAT16 / jnp.max(jnp.stack(peaks), 0, initial=0)
        names = [trees.name_of((*path, *map(str, layer))) for layer in np.ndindex(layers)]
        metrics |= {tuple(f"{key}/{name}" for name in names): own[key] for key in own}
    return metrics


def _loops_in(scope: Scope, with_maps: bool) -> dict[int, int]:
    """The length of each `scan`, and perhaps the devices of each `shard_map`, by its identity."""
    sizes = {}
    for outer in scope:
        if name_of(outer) == "scan":
            sizes[id(outer)] = outer.params["length"]
        elif name_of(outer) == "shard_map" and with_maps:
            mesh = outer.params["mesh"]
            sizes[id(outer)] = math.prod(mesh.shape[axis] for axis in jaxprs.manual_axes(outer))
    return sizes


def _over_devices(measurements: Array, axes: Axes) -> Array:
    """Merges the measurements of the devices along `axes`."""
    largest = collectives.worst(measurements[..., :1], axes)
    return jnp.concatenate([largest, collectives.psum(measurements[..., 1:], axes)], axis=-1)


class _Rewriter:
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
            shape = (*_loops_in(tap.scope[len(site) :], with_maps=False).values(), 3)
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
            return results, {place: _over_devices(x, axes) for place, x in measurements.items()}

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
