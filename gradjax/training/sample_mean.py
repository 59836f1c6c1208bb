"""The weighted mean of one call's gradient samples, and their spread around it.

`replicas=` is a `vmap` over a private axis name, so `jit`, `pmap` and `shard_map` share one code
path. The parameters are typed as varying before the backward pass, which keeps the gradients local
until the one all-reduce.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from gradjax.core.gradient_stats import Spread
from gradjax.core.norms.samples import Samples, leaf_squares
from gradjax.core.numerics import divide, widen
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Leaves, Path, Tree, is_key
from gradjax.pipeline.branching import branch_to_read
from gradjax.training.loss_trace import LossTrace

# One set of samples for each group of leaves that are split over the same axes.
Groups: TypeAlias = list[Samples]


@dataclasses.dataclass(frozen=True)
class Weights:
    """This replica's microbatch weights, and sums of them over other replicas.

    Attributes:
        local: One weight for each microbatch.
        axes: The axes that hold the replicas.
        equal: Whether all weights are known to be the same, so that no collective is needed.
    """

    local: Array
    axes: Axes
    equal: bool

    def summed(self, values: Array, axes: Axes) -> Array:
        """The sum over `axes` of values that depend only on the weights."""
        return values * collectives.size(axes) if self.equal else collectives.psum(values, axes)

    def total(self) -> Array:
        """N, the weight of the global batch."""
        return self.summed(jnp.sum(self.local), self.axes)

    def largest(self) -> Array:
        """For each microbatch, the largest weight among the replicas."""
        return self.local if self.equal else collectives.pmax(self.local, self.axes)

    def shares(self, split: Axes = ()) -> Array:
        """Each microbatch's share of N, pooled over the axes that split a leaf."""
        return divide(self.summed(self.local, split), self.total())

    def samples(self, split: Axes) -> Array:
        """K, for a leaf that is split over `split`."""
        here = jnp.sum(self.summed(self.local, split) != 0, dtype=jnp.float32)
        return self.summed(here, types.without(self.axes, split))


class Accumulator:
    """Merges one replica's microbatches, and then the replicas.

    Where a leaf is split over an axis of replicas, the backward pass has already added up their
    gradients. For that leaf those replicas are pooled: together they give one sample.
    """

    def __init__(
        self, weights: Weights, split: Mapping[Path, Axes], precondition: Callable[[Leaves], Leaves]
    ) -> None:
        """Takes the microbatches' weights, each leaf's split axes, and what divides the spread."""
        self.weights = weights
        self.split = split
        self.precondition = precondition
        self.paths: dict[Axes, list[Path]] = defaultdict(list)
        for path, axes in split.items():
            self.paths[axes].append(path)
        self.pooled = {axes: tuple(a for a in weights.axes if a in axes) for axes in self.paths}
        self.shares = {axes: weights.shares(pooled) for axes, pooled in self.pooled.items()}

    def empty(self, params: Leaves) -> Groups:
        """The sets with no samples, typed as they will be once they have some."""
        groups = []
        for axes, paths in self.paths.items():
            zeros = [jnp.zeros_like(widen(types.for_arithmetic(params[path]))) for path in paths]
            empty = Samples.around(zeros, jnp.zeros_like(self.shares[axes][0]))
            varying = types.union(*map(types.varying, zeros))
            groups.append(empty.replace(scatter=types.vary(empty.scatter, varying)))
        return groups

    def microbatch(self, grads: Leaves, factor: Array, index: int | Array) -> Groups:
        """The sets with the one sample at `index`. `grads * factor` is `share · sample`."""
        groups = []
        for axes, paths in self.paths.items():
            leaves = [widen(grads[path]) for path in paths]
            groups.append(Samples.around(leaves, self.shares[axes][index]).replace(factor=factor))
        return groups

    def merge(self, earlier: Groups, latest: Groups) -> Groups:
        """The samples of both. The scatter stays local, so that the loop holds no collective."""
        return [
            ours.merge(theirs, leaf_squares(paths, self.precondition))
            for ours, theirs, paths in zip(earlier, latest, self.paths.values(), strict=True)
        ]

    def finish(self, groups: Groups) -> tuple[Leaves, Spread]:
        """The mean gradient, by the step's one all-reduce, and the spread of all samples."""
        means: Leaves = {}
        deviations = []
        samples = []
        most_samples: list[int] = []
        for (axes, paths), local in zip(self.paths.items(), groups, strict=True):
            across = types.without(self.weights.axes, self.pooled[axes])
            merged = local.merge_across(across, leaf_squares(paths, self.precondition))
            # The shares add up to 1, so the total is the mean and the scatter is the deviation.
            means.update(zip(paths, merged.total(), strict=True))
            deviations.append(collectives.psum(merged.scatter, axes))
            samples.append(jnp.full(len(paths), self.weights.samples(self.pooled[axes])))
            most_samples += [self.weights.local.size * collectives.size(across)] * len(paths)

        nothing = jnp.zeros(0, jnp.float32)
        return means, Spread(
            mean_square=leaf_squares(list(means), self.precondition, self.split)([*means.values()]),
            deviation=jnp.concatenate(deviations or [nothing]),
            samples=jnp.concatenate(samples or [nothing]),
            paths=tuple(means),
            most_samples=tuple(most_samples),
            split=tuple((path, axes) for path, axes in self.split.items() if axes),
        )


def filled_if_empty(weights: Weights, index: int | Array, trace: LossTrace) -> tuple[Tree, Any]:
    """The microbatch at `index` as `loss_fn` is to get it, and whether its gradient is used.

    A microbatch of weight 0 must stay out of the gradient, although its loss may be 0 / 0. If the
    loss uses no collective over the replicas, that microbatch's gradient is replaced by zeros.
    Otherwise that would be wrong in two ways. Under sequence parallelism other devices read its
    activations, so part of the true gradient arises there. Under FSDP the backward pass adds all
    devices' gradients, and a NaN could not be taken out again. So the empty device borrows, from
    one that has weight, those leaves of the microbatch that no other device reads. Its loss is then
    finite, and counts with the weight 0.
    """
    if weights.equal:
        return trace.microbatch, True
    weight = weights.local[index]
    mapped = types.without(weights.axes, [collectives.REPLICAS])
    if not mapped or not trace.traffic.loss_crosses(mapped):
        return trace.microbatch, weight != 0

    sent = trace.traffic.inputs_sent_over(mapped)
    arrays = dict(enumerate(trace.arrays))
    private = {i: array for i, array in arrays.items() if i not in sent and not is_key(array)}
    arrays |= _borrow_if_empty(private, weight, weights.axes)
    return trace.microbatch_of(arrays.values()), weights.summed(weight, weights.axes) != 0


def _borrow_if_empty(arrays: Tree, weight: Array, axes: Axes) -> Tree:
    """Gives replicas of weight 0 the arrays of one that has weight."""
    is_empty = weight == 0
    replica = collectives.index(axes)
    donor = collectives.pmax(jnp.where(is_empty, -1, replica), axes)
    needed = (collectives.pmax(is_empty.astype(jnp.int32), axes) > 0) & (donor >= 0)

    def borrow(array: Array) -> Array:
        lent = collectives.psum(jnp.where(replica == donor, array, jnp.zeros_like(array)), axes)
        return jnp.where(is_empty, lent.astype(array.dtype), array)

    arrays = types.vary(arrays, axes)
    return branch_to_read(needed, lambda: jax.tree.map(borrow, arrays), lambda _: arrays, True)
