"""The weighted mean of one call's gradient samples, and their spread around it.

`replicas=` is a `vmap` over a private axis name, so `jit`, `pmap` and `shard_map` share one code
path. The parameters are typed as varying before the backward pass, which keeps the gradients local
until the one all-reduce.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array

from gradjax.core.gradient_stats import Spread
from gradjax.core.norms.samples import Samples, leaf_squares
from gradjax.core.numerics import widen
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Leaves, Path
from gradjax.training.slicing import Weights

# One set of samples for each group of leaves that are split over the same axes.
Groups: TypeAlias = list[Samples]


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

        def no_samples(axes: Axes) -> Samples:
            zeros = [
                jnp.zeros_like(widen(types.for_arithmetic(params[p]))) for p in self.paths[axes]
            ]
            empty = Samples.around(zeros, jnp.zeros_like(self.shares[axes][0]))
            varying = types.union(*map(types.varying, zeros))
            return empty.replace(scatter=types.vary(empty.scatter, varying))

        return [no_samples(axes) for axes in self.paths]

    def microbatch(self, grads: Leaves, factor: Array, place: int | Array) -> Groups:
        """The sets with the one sample at `place`. `grads * factor` is `share · sample`."""

        def one_sample(axes: Axes) -> Samples:
            leaves = [widen(grads[path]) for path in self.paths[axes]]
            return Samples.around(leaves, self.shares[axes][place]).replace(factor=factor)

        return [one_sample(axes) for axes in self.paths]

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
