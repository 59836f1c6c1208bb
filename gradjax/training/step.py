"""The forward and backward passes of one call, over microbatches and replicas."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradjax.core import fp8
from gradjax.core.gradient_stats import GradientStats, masked_mean_error, preconditioning
from gradjax.core.numerics import divide, real_dtype
from gradjax.core.prefix import Prefix
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.layout import Layout
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Leaves, Scalar, Tree, gradients, map_gradients, name_of, with_leaves
from gradjax.pipeline.branching import conform, select
from gradjax.training import normalizer, outputs, slicing
from gradjax.training.loss_trace import LossTrace, runs_in_float16
from gradjax.training.padding import Padding, array_leaves, with_array_leaves
from gradjax.training.sample_mean import Accumulator, Groups

_NEEDS_A_SCALE = (
    "The backward pass runs in float16 and state has no loss scale, so small gradients would be "
    "rounded to zero. Give loss_scale=gradjax.dynamic_loss_scale() to TrainState.create or to "
    "skip_nonfinite, and pass that state as state=. To go without scaling on purpose, use "
    "gradjax.static_loss_scale(1)."
)


class Shared(NamedTuple):
    """The results that are the same on all replicas."""

    grads: Leaves
    fp8_state: Leaves
    stats: GradientStats
    aux: Tree


class _Inputs(NamedTuple):
    """What the loss is differentiated with respect to. Lists keep the order of the paths."""

    trained: list[Array]
    fp8_state: list[Array]
    probes: Any


class _Byproducts(NamedTuple):
    """What a microbatch gives beside its gradients and its carry.

    Attributes:
        is_used: Whether its backward pass enters the gradient, as `Padding` has decided.
        masked_mean: `()` for a masked mean without weights, and else `None`. Unlike a flag, that
            is still known after a `scan`.
    """

    loss: Array
    aux: Tree
    normalizer_reports: Any
    fp8_state: list[Array]
    is_used: Array
    masked_mean: tuple[()] | None


@dataclasses.dataclass(frozen=True)
class Step:
    """One call of the function that `value_and_grad` returns, as one replica sees it.

    Attributes:
        reductions: The option `aux_reduce`, or `None` if it was not given.
        accumulates: Whether the state has an accumulator, which would average several calls.
    """

    loss_fn: Callable[..., Any]
    has_aux: bool
    reductions: Prefix | None
    microbatches: int
    weight_fn: Callable[[Tree], Scalar] | None
    axes: Axes
    layout: Layout
    params: Tree
    scale: Array | None
    rng: Array | None
    carry: Tree
    normalizers: Tree
    preconditioner: Tree
    accumulates: bool

    @functools.cached_property
    def trained(self) -> Tree:
        """The parameters without Flax's fp8 state."""
        return fp8.trained_part(self.params)

    def run(self, batch: Tree) -> tuple[Shared, Tree]:
        """What all replicas share, and the aux that stays this one's own."""
        count = self.microbatches
        size_is_known = self.weight_fn is not None or slicing.length(batch) is not None
        if count > 1:
            batch = slicing.into_microbatches(batch, count)
        # Varying parameters get local gradients, so nothing is reduced until the last microbatch.
        leaves = self._local(gradients(self.trained))
        dtype = real_dtype(leaves.values())
        weights = slicing.Weights.of(self.weight_fn, batch, count, self.axes, dtype)
        precondition = preconditioning(self.preconditioner, self.trained)
        accumulator = Accumulator(weights, self.layout.axes(self.trained), precondition)
        groups, carry, byproducts = self._over_microbatches(leaves, batch, accumulator)

        shares = weights.shares()
        grads, spread = accumulator.finish(groups)
        carry = outputs.merge_carry(carry, self.carry, jnp.sum(shares), self.axes)
        reports = byproducts.normalizer_reports
        stats = GradientStats(
            loss=outputs.weighted_sum(byproducts.loss, shares, self.axes),
            weight=weights.total() if size_is_known else None,
            spread=spread.replace(preconditioned=self.preconditioner is not None),
            carry=outputs.keep_finite(carry, self.carry, self.layout.model_axes(self.trained)),
            normalizers=normalizer.advance(self.normalizers, reports, shares, self.axes),
            is_masked_mean=byproducts.masked_mean is not None,
        )
        shapes = slicing.microbatch_shapes(batch, count)
        aux, local_aux = outputs.reduce_aux(
            byproducts.aux, self.reductions, shares, self.axes, shapes
        )
        return Shared(grads, self._merged_fp8_state(byproducts, weights), stats, aux), local_aux

    def _over_microbatches(
        self, leaves: Leaves, batch: Tree, accumulator: Accumulator
    ) -> tuple[Groups, Tree, _Byproducts]:
        """The samples of all microbatches, the last carry, and each microbatch's byproducts."""
        weights = accumulator.weights
        inputs = _Inputs(
            trained=list(leaves.values()),
            fp8_state=self._local(list(fp8.state_leaves(self.params).values())),
            probes=normalizer.probes(self.normalizers, self.axes),
        )
        scale = 1.0 if self.scale is None else self.scale
        # A backward pass may mix replicas, so their weights enter before it. Measured against the
        # largest, they never push fp16 past the loss scale, and equal ones are exactly 1.
        largest = weights.largest()
        relative_weights = divide(weights.local, largest)
        factors = divide(largest, weights.total()) / scale

        def sample(carry: Tree, microbatch: Tree, place: Any) -> tuple[Groups, Tree, _Byproducts]:
            weight = relative_weights[place]
            forward = functools.partial(self._forward, place, scale * weight, weight)
            trace = _trace(forward, microbatch, inputs, (self.rng, carry))
            padding = Padding.of(microbatch, weights, place, trace)
            loss, backward, (aux, new_carry) = jax.vjp(
                functools.partial(forward, self.rng, carry, padding.microbatch),
                inputs,
                has_aux=True,
            )
            self._check_reduced(loss, leaves, trace)
            masked_mean = () if self._is_masked_mean(trace) else None
            self._check_pieces(microbatch, trace)
            _check_weight(loss, weight)
            seed = types.vary((scale * weight).astype(loss.dtype), types.varying(loss))
            if self.scale is None and runs_in_float16(backward, seed):
                raise ValueError(_NEEDS_A_SCALE)
            (slopes,) = backward(seed)

            grads = padding.hide([types.for_arithmetic(grad) for grad in slopes.trained])
            new_carry = conform(new_carry, carry, "carry")
            if not weights.equal:
                new_carry = select(weights.local[place] != 0, new_carry, carry)
            is_used = jnp.asarray(True if padding.is_used is None else padding.is_used)
            byproducts = _Byproducts(
                loss, aux, slopes.probes, slopes.fp8_state, is_used, masked_mean
            )
            by_path = dict(zip(leaves, grads, strict=True))
            return accumulator.microbatch(by_path, factors[place], place), new_carry, byproducts

        def add_sample(running: tuple[Groups, Tree], item: tuple[Tree, Array]) -> Any:
            groups, carry = running
            latest, carry, byproducts = sample(carry, *item)
            return (accumulator.merge(groups, latest), carry), byproducts

        carry = self._local(jax.tree.map(jnp.asarray, self.carry))
        if self.microbatches == 1:
            groups, carry, byproducts = sample(carry, batch, 0)
            return groups, carry, jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], byproducts)
        start = types.on_mesh(accumulator.empty(leaves)), carry
        (groups, carry), byproducts = lax.scan(
            add_sample, start, (batch, jnp.arange(self.microbatches))
        )
        return groups, carry, byproducts

    def _forward(
        self,
        place: Any,
        seed: Array,
        weight: Array,
        rng: Array | None,
        carry: Tree,
        microbatch: Tree,
        inputs: _Inputs,
    ) -> tuple[Array, tuple[Tree, Tree]]:
        """The loss, the aux and the new carry. The backward pass will start from `seed`."""
        keywords = {}
        if rng is not None:
            keywords["rng"] = self._key(rng, place)
        if carry is not None:
            keywords["carry"] = carry
        if self.normalizers is not None:
            keywords["normalizers"] = normalizer.track(
                self.normalizers, inputs.probes, seed, weight, self.axes
            )
        trained = dict(zip(gradients(self.trained), inputs.trained, strict=True))
        fp8_state = dict(zip(fp8.state_leaves(self.params), inputs.fp8_state, strict=True))
        params = fp8.joined(self.params, with_leaves(self.trained, trained), fp8_state)
        output = self.loss_fn(params, microbatch, **keywords)
        loss, aux, new_carry = outputs.unpack(output, self.has_aux, carry is not None)
        return types.vary(loss, self.axes), (aux, new_carry)

    def _local(self, tree: Tree) -> Tree:
        return types.vary(types.on_mesh(tree), self.axes)

    def _key(self, rng: Array, place: int | Array) -> Array:
        """The key of one sample, which is the same however the replicas are mapped."""
        if not self.axes and self.microbatches == 1:
            return rng
        return jax.random.fold_in(rng, collectives.index(self.axes) * self.microbatches + place)

    def _merged_fp8_state(self, byproducts: _Byproducts, weights: slicing.Weights) -> Leaves:
        """The largest values over all samples. A batch of weight 0 leaves the state as it was."""
        merged = {}
        old_state = fp8.state_leaves(self.params)
        for (path, old), values in zip(old_state.items(), byproducts.fp8_state, strict=True):
            shared = types.without(self.axes, types.varying(old))
            new = outputs.largest(values, byproducts.is_used, shared)
            merged[path] = jnp.where(weights.total() == 0, old, new)
        return merged

    def _check_reduced(self, loss: Array, leaves: Leaves, trace: LossTrace) -> None:
        """JAX differentiates the sum of all devices' losses. Only `axis_name` makes that a mean."""
        for path, leaf in leaves.items():
            summed = types.without(types.varying(loss), types.varying(leaf))
            if summed:
                raise ValueError(
                    f"The loss differs between the devices on {summed[0]!r} and the parameter "
                    f"'{name_of(path)}' does not, so its gradient would be their sum. Add "
                    f"{summed[0]!r} to axis_name, or reduce the loss over it in loss_fn."
                )
        unnamed = types.may_differ(loss, types.without(types.manual_axes(), self.axes))
        for axis in unnamed:
            if (
                collectives.size((axis,)) > 1
                and axis in trace.traffic.axes_that_jax_differentiates()
            ):
                raise ValueError(
                    f"loss_fn exchanges values over the axis {axis!r}, which is not in axis_name, "
                    "and each device there has a loss of its own. The gradient would be that of "
                    f"their sum, up to {collectives.size((axis,))} times too large. Add {axis!r} "
                    "to axis_name, and name the parameters that are split over it in "
                    "sharded_over. Under check_vma=True, a jax.lax.pmean of the loss will do too."
                )

    @property
    def _cutting_axes(self) -> Axes:
        return tuple(axis for axis in self.axes if collectives.size((axis,)) > 1)

    def _is_masked_mean(self, trace: LossTrace) -> bool:
        """Whether an accumulator has to refuse this loss. If this call cuts it, that raises."""
        if self.weight_fn is not None:
            return False
        is_cut = self.microbatches > 1 or self._cutting_axes
        if is_cut and trace.is_masked_mean(or_over_devices=self.microbatches > 1):
            raise ValueError(masked_mean_error("microbatches and devices"))
        return self.accumulates and trace.is_masked_mean(or_over_devices=True)

    def _check_pieces(self, microbatch: Tree, trace: LossTrace) -> None:
        """Refuses noise that the batch's pieces would share, and shards that would be mixed."""
        axes = self._cutting_axes
        if self.microbatches > 1 or axes:
            trace.check_noise_differs(slicing.length(microbatch), self.microbatches, axes)
        untyped = [
            axis for axis in axes if axis != collectives.REPLICAS and not types.is_typed(axis)
        ]
        if untyped:
            entries = self.layout.prefix.per_leaf(self.trained)
            paths = enumerate(gradients(self.trained))
            trace.check_gathers(
                {i: path for i, path in paths if entries[path] is None}, (*untyped,)
            )


def run_replicas(step: Step, batch: Tree, count: int) -> tuple[Shared, Tree]:
    """`step.run` on `count` slices side by side."""
    if any(map(types.is_typed, types.manual_axes())):
        raise ValueError(
            f"replicas={count} is for plain jit: JAX cannot reduce over them inside shard_map. "
            "Drop it, name the batch's axes in axis_name, and use microbatches for more samples."
        )
    slices = slicing.into_replicas(batch, count)
    explicit = types.explicit_axes(slices)
    # A replica that lives on an Explicit axis needs the whole of every parameter.
    params, preconditioner = map_gradients(
        lambda _, leaf: types.unsharded(leaf, explicit), (step.params, step.preconditioner)
    )
    run = jax.vmap(
        dataclasses.replace(step, params=params, preconditioner=preconditioner).run,
        axis_name=collectives.REPLICAS,
        out_axes=(None, 0),
    )
    with types.explicit_mesh_in_scope((slices, params)):
        shared, local_aux = run(slices)
    grads = {
        path: types.sharded_like(shared.grads[path], types.for_arithmetic(leaf))
        for path, leaf in gradients(step.trained).items()
    }
    return shared._replace(grads=grads), jax.tree.map(lambda x: lax.collapse(x, 0, 2), local_aux)


def _check_weight(loss: Array, weight: Array) -> None:
    """A loss that several devices share has one weight."""
    axes = types.without(types.varying(weight), types.varying(loss))
    if axes:
        raise ValueError(
            f"The loss is the same on the devices on {axes[0]!r}, but weight_fn gives each its own "
            f"weight. Add {axes[0]!r} to axis_name and let loss_fn return this device's mean, or "
            "take jax.lax.psum of the weight over that axis in weight_fn."
        )


def _trace(
    forward: Callable[..., Any], microbatch: Tree, inputs: _Inputs, varying: tuple[Tree, Tree]
) -> LossTrace:
    """The forward pass as a function of the microbatch's arrays, the weights, `rng` and `carry`."""

    def of_arrays(arrays: list[Array], weights: list[Array], varying: tuple[Tree, Tree]) -> Any:
        batch = with_array_leaves(microbatch, arrays)
        return forward(*varying, batch, inputs._replace(trained=weights))

    return LossTrace(of_arrays, array_leaves(microbatch), inputs.trained, varying)
