"""The public function, and the metrics that it makes of the measurements."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradjax.core import checks, trees
from gradjax.core.jaxprs import NO_MARKS
from gradjax.core.loss_scale import scale_in
from gradjax.core.numerics import LARGEST_FLOAT16, divide, float32
from gradjax.core.sharding import collectives, types
from gradjax.core.trees import Tree
from gradjax.training import normalizer, outputs
from gradjax.training.activations.rewriting import ByTap, Rewriter, loops_in, over_devices
from gradjax.training.activations.taps import DATA, Tap, Taps, Weight
from gradjax.training.gradients import check_params


def activation_stats(
    loss_fn: Callable[..., Any], *, has_aux: bool = False, backward: bool = True
) -> Callable[..., dict[str, Any]]:
    """A function that measures a model's activations and attention logits, without changing it.

    A learning rate that is too high often shows in growing attention logits before it shows in the
    loss ([Wortsman et al., 2023](https://arxiv.org/abs/2309.14322)). Call it as the function from
    `value_and_grad` is called, on the steps that you log:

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
        (loss,), measurements = Rewriter(taps).run(closed, jax.tree.leaves(reports), probes)
        return loss, measurements

    probes = {}
    for place, tap in enumerate(taps):
        if backward and found.has_gradient(tap):
            # Each iteration and device has its own, since a shared probe's gradients would add up.
            shape = (*loops_in(tap.scope, with_maps=True).values(), 3)
            probes[place] = types.vary(jnp.zeros(shape, jnp.float32), axes)
    slopes: ByTap = {}
    if probes:
        loss, pull_back, measurements = jax.vjp(run, probes, reports, has_aux=True)
        slopes, _ = pull_back(types.vary(scale.astype(loss.dtype), types.varying(loss)))
    else:
        loss, measurements = run(probes, reports)
    unit = scale * collectives.size(types.may_differ(loss, axes))
    if axes:
        merge = functools.partial(over_devices, axes=axes)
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
        scans = loops_in(tap.scope, with_maps=False)
        layers = tuple(length for scan, length in scans.items() if scan in tap.weight.scans)
        uses[tap.weight.path, layers, tap.is_attention].append(place)

    def merged(measurements: ByTap, places: list[int]) -> list[Array]:
        parts = []
        for index in places:
            # The axes of layers come first, and one axis holds all other repetitions.
            loops = loops_in(taps[index].scope, with_maps=measurements is backward)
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
