"""The forward and backward passes of one call, over microbatches and replicas."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from gradjax.core import fp8, trees
from gradjax.core.gradient_stats import GradientStats, masked_mean_error, preconditioning
from gradjax.core.numerics import divide, real_dtype
from gradjax.core.prefix import Prefix
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.layout import Layout
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Leaves, Scalar, Tree, gradients
from gradjax.pipeline.branching import conform, select
from gradjax.training import normalizer, outputs
from gradjax.training.loss_trace import LossTrace, runs_in_float16
from gradjax.training.sample_mean import Accumulator, Groups, Weights, filled_if_empty
from gradjax.training.slicing import fold, length

_NEEDS_A_SCALE = (
    "The backward pass runs in float16 and state has no loss scale, so small gradients would be "
    "rounded to zero. Give loss_scale=gradjax.dynamic_loss_scale() to TrainState.create or to "
    "skip_nonfinite, and pass that state as state=. To go without scaling on purpose, use "
    "gradjax.static_loss_scale(1)."
)
# What is the same on all replicas: the gradients, the new fp8 state, the stats and the merged aux.
Shared = tuple[Leaves, Leaves, GradientStats, Tree]


class _Byproducts(struct.PyTreeNode):
    """What a microbatch gives beside its gradients and its carry."""

    loss: Array
    aux: Tree
    normalizer_reports: Any
    fp8_state: Leaves
    is_used: Array
    is_masked_mean: bool = struct.field(pytree_node=False)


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
        size_is_known = self.weight_fn is not None or length(batch) is not None
        if count > 1:
            # The slices are strided: each takes from every shard, so nothing is gathered.
            fix = f"Make microbatches={count} divide the examples on each of them."
            batch = jax.tree.map(lambda leaf: fold(leaf, -1, count, fix).swapaxes(0, 1), batch)
        # Varying parameters get local gradients, so nothing is reduced until the last microbatch.
        # An `OrderedDict` keeps the order of the paths under JAX's transforms.
        leaves = self._local(OrderedDict(gradients(self.trained)))
        weights = self._weights(batch, real_dtype(leaves.values()))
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
            is_masked_mean=byproducts.is_masked_mean,
        )
        shapes = [leaf.shape for leaf in jax.tree.leaves(batch) if hasattr(leaf, "shape")]
        shapes = [shape[1:] for shape in shapes] if count > 1 else shapes
        aux, local_aux = outputs.reduce_aux(
            byproducts.aux, self.reductions, shares, self.axes, shapes
        )
        # The fp8 state is the largest over all samples. A batch of weight 0 leaves it as it was.
        fp8_state = {}
        for path, old in fp8.state_leaves(self.params).items():
            shared = types.without(self.axes, types.varying(old))
            new = outputs.largest(byproducts.fp8_state[path], byproducts.is_used, shared)
            fp8_state[path] = jnp.where(weights.total() == 0, old, new)
        return (grads, fp8_state, stats, aux), local_aux

    def _weights(self, batch: Tree, dtype: Any) -> Weights:
        """Weighs a batch that, if there are several microbatches, is already cut."""
        count, weight_fn = self.microbatches, self.weight_fn
        if weight_fn is None:
            examples = jax.tree.leaves(batch)[0].shape[1] if count > 1 else length(batch)
            weight = 1 if examples is None else examples
            return Weights(jnp.full(count, weight, dtype), self.axes, equal=True)

        def weigh(microbatch: Tree) -> Array:
            weight = jnp.asarray(weight_fn(microbatch), dtype)
            if weight.ndim:
                raise ValueError(
                    f"weight_fn must return one number, got the shape {weight.shape}. Return its "
                    "sum."
                )
            # A negative weight has no meaning. As NaN it makes the guard skip the step.
            return jnp.where(weight < 0, jnp.nan, lax.stop_gradient(weight))

        local = lax.map(weigh, batch) if count > 1 else weigh(batch)[None]
        return Weights(local, self.axes, equal=False)

    def _over_microbatches(
        self, leaves: Leaves, batch: Tree, accumulator: Accumulator
    ) -> tuple[Groups, Tree, _Byproducts]:
        """The samples of all microbatches, the last carry, and each microbatch's byproducts."""
        weights = accumulator.weights
        # The "gradients" of these two are the new fp8 state and the reports of the normalizers.
        old_fp8_state = self._local(OrderedDict(fp8.state_leaves(self.params)))
        reporters = old_fp8_state, normalizer.probes(self.normalizers, self.axes)
        scale = 1.0 if self.scale is None else self.scale
        # A backward pass may mix replicas, so their weights enter before it. Measured against the
        # largest, they never push fp16 past the loss scale, and equal ones are exactly 1.
        largest = weights.largest()
        relative_weights = divide(weights.local, largest)
        factors = divide(largest, weights.total()) / scale

        def sample(carry: Tree, microbatch: Tree, index: Any) -> tuple[Groups, Tree, _Byproducts]:
            weight = relative_weights[index]
            seed = scale * weight

            def forward(batch: Tree, rng: Any, carry: Tree, leaves: Leaves, reporters: Any) -> Any:
                """The loss, with the aux and the new carry."""
                if rng is not None and (self.axes or self.microbatches > 1):
                    # The key of a sample is the same however the replicas are mapped.
                    first = collectives.index(self.axes) * self.microbatches
                    rng = jax.random.fold_in(rng, first + index)
                fp8_state, probes = reporters
                tracked = normalizer.track(self.normalizers, probes, seed, weight, self.axes)
                keywords = outputs.given(rng=rng, carry=carry, normalizers=tracked)
                params = fp8.joined(self.params, trees.with_leaves(self.trained, leaves), fp8_state)
                output = self.loss_fn(params, batch, **keywords)
                loss, aux, new_carry = outputs.unpack(output, self.has_aux, carry is not None)
                return types.vary(loss, self.axes), (aux, new_carry)

            of_inputs = functools.partial(forward, reporters=reporters)
            trace = LossTrace(of_inputs, microbatch, (self.rng, carry), leaves)
            filled, is_used = filled_if_empty(weights, index, trace)
            loss_of = functools.partial(forward, filled, self.rng, carry)
            loss, backward, (aux, new_carry) = jax.vjp(loss_of, leaves, reporters, has_aux=True)
            self._check(loss, weight, trace)
            cotangent = types.vary(seed.astype(loss.dtype), types.varying(loss))
            if self.scale is None and runs_in_float16(backward, cotangent):
                raise ValueError(_NEEDS_A_SCALE)
            grads, (fp8_state, reports) = backward(cotangent)

            grads = jax.tree.map(types.for_arithmetic, grads)
            new_carry = conform(new_carry, carry, "carry")
            if not weights.equal:
                grads = jax.tree.map(lambda x: jnp.where(is_used, x, jnp.zeros((), x.dtype)), grads)
                new_carry = select(weights.local[index] != 0, new_carry, carry)
            # An accumulator has to refuse such a loss.
            needs_weights = self.accumulates and self.weight_fn is None
            is_masked = needs_weights and trace.is_masked_mean(or_over_devices=True)
            byproducts = _Byproducts(loss, aux, reports, fp8_state, is_used, is_masked)
            return accumulator.microbatch(grads, factors[index], index), new_carry, byproducts

        def add_sample(running: tuple[Groups, Tree], item: tuple[Tree, Array]) -> Any:
            groups, carry = running
            latest, carry, byproducts = sample(carry, *item)
            return (accumulator.merge(groups, latest), carry), byproducts

        carry = self._local(jax.tree.map(jnp.asarray, self.carry))
        if self.microbatches == 1:
            groups, carry, byproducts = sample(carry, batch, 0)
            return groups, carry, jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], byproducts)
        start = types.on_mesh(accumulator.empty(leaves)), carry
        items = batch, jnp.arange(self.microbatches)
        (groups, carry), byproducts = lax.scan(add_sample, start, items)
        return groups, carry, byproducts

    def _local(self, tree: Tree) -> Tree:
        return types.vary(types.on_mesh(tree), self.axes)

    def _check(self, loss: Array, weight: Array, trace: LossTrace) -> None:
        """Refuses a loss whose gradient would be wrong, as the batch is cut and weighed here."""
        trace.check_reduced(loss, self.axes)
        axes = tuple(axis for axis in self.axes if collectives.size((axis,)) > 1)
        if self.microbatches > 1 or axes:
            if self.weight_fn is None and trace.is_masked_mean(self.microbatches > 1):
                raise ValueError(masked_mean_error("microbatches and devices"))
            trace.check_noise_differs(length(trace.microbatch), self.microbatches, axes)
        mapped = types.without(axes, [collectives.REPLICAS])
        untyped = tuple(axis for axis in mapped if not types.is_typed(axis))
        if untyped:
            trace.check_gathers(self.layout.prefix.per_leaf(self.trained), untyped)
        # A loss that several devices share has one weight.
        unshared = types.without(types.varying(weight), types.varying(loss))
        if unshared:
            axis = unshared[0]
            raise ValueError(
                f"The loss is the same on the devices on {axis!r}, but weight_fn gives each its "
                f"own weight. Add {axis!r} to axis_name and let loss_fn return this device's mean, "
                "or take jax.lax.psum of the weight over that axis in weight_fn."
            )


def run_replicas(step: Step, batch: Tree, count: int) -> tuple[Shared, Tree]:
    """`step.run` on `count` slices side by side."""
    if any(map(types.is_typed, types.manual_axes())):
        raise ValueError(
            f"replicas={count} is for plain jit: JAX cannot reduce over them inside shard_map. "
            "Drop it, name the batch's axes in axis_name, and use microbatches for more samples."
        )
    # The slices are contiguous, as a sharded batch lies on its devices.
    fix = f"Make replicas={count} a multiple of that number."
    slices = jax.tree.map(lambda leaf: fold(leaf, count, -1, fix), batch)
    explicit = types.as_axes(jax.typeof(jax.tree.leaves(slices)[0]).sharding.spec[0])
    # A replica that lives on an Explicit axis needs the whole of every parameter.
    params, preconditioner = trees.map_gradients(
        lambda _, leaf: types.unsharded(leaf, explicit), (step.params, step.preconditioner)
    )
    replica = dataclasses.replace(step, params=params, preconditioner=preconditioner)
    run = jax.vmap(replica.run, axis_name=collectives.REPLICAS, out_axes=(None, 0))
    with types.explicit_mesh_in_scope((slices, params)):
        shared, local_aux = run(slices)
    grads = shared[0]
    for path, leaf in gradients(step.trained).items():
        grads[path] = types.sharded_like(grads[path], types.for_arithmetic(leaf))
    return shared, jax.tree.map(lambda x: lax.collapse(x, 0, 2), local_aux)
