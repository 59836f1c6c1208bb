"""Cutting a batch into replicas and microbatches, and weighing the pieces."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from gradjax.core.numerics import divide
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Scalar, Tree, name_of, named_leaves


def length(batch: Tree) -> int | None:
    """The number of examples, if the leaves agree on it. A batch without an axis is one example."""
    lengths = {leaf.shape[0] for leaf in jax.tree.leaves(batch) if getattr(leaf, "shape", ())}
    return None if len(lengths) > 1 else max(lengths, default=1)


def check_divisible(batch: Tree, replicas: int, microbatches: int) -> None:
    """Raises unless every leaf can be cut into equal pieces."""
    pieces = replicas * microbatches
    if pieces == 1:
        return
    asked = f"replicas={replicas} times microbatches={microbatches}"
    shapes = {name_of(path): np.shape(x) for path, x in named_leaves(batch) if x is not None}
    if not shapes:
        raise ValueError(
            f"The batch holds no arrays to cut into {asked} pieces. Pass the examples as the "
            "second argument."
        )
    for name, shape in shapes.items():
        if not shape or length(batch) is None:
            raise ValueError(
                f"Every leaf of the batch must start with the axis of examples, but the shapes are "
                f"{shapes}. Pass what is not to be split as a further argument, after the batch."
            )
        if shape[0] % pieces or not shape[0]:
            raise ValueError(
                f"The batch leaf '{name}' has {shape[0]} examples here, which {asked} does not "
                "divide. Change the count, or pad the batch and give a weight_fn."
            )


def into_replicas(batch: Tree, count: int) -> Tree:
    """Contiguous slices on a new first axis, as a sharded batch lies on its devices."""
    fix = f"Make replicas={count} a multiple of that number."
    return jax.tree.map(lambda leaf: _fold(leaf, count, -1, fix), batch)


def into_microbatches(batch: Tree, count: int) -> Tree:
    """Strided slices on a new first axis: each takes from every shard, so nothing is gathered."""
    fix = f"Make microbatches={count} divide the examples on each of them."
    return jax.tree.map(lambda leaf: jnp.swapaxes(_fold(leaf, -1, count, fix), 0, 1), batch)


def microbatch_shapes(batch: Tree, count: int) -> list[tuple[int, ...]]:
    """The shapes of one microbatch's arrays. If `count` is above 1, the batch is already cut."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(batch) if hasattr(leaf, "shape")]
    return [shape[1:] for shape in shapes] if count > 1 else shapes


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

    @classmethod
    def of(
        cls,
        weight_fn: Callable[[Tree], Scalar] | None,
        batch: Tree,
        count: int,
        axes: Axes,
        dtype: Any,
    ) -> "Weights":
        """Weighs a batch that, if `count` is above 1, is already cut into microbatches."""
        if weight_fn is None:
            examples = jax.tree.leaves(batch)[0].shape[1] if count > 1 else length(batch)
            weight = 1 if examples is None else examples
            return cls(jnp.full(count, weight, dtype), axes, equal=True)

        def weigh(microbatch: Tree) -> Array:
            weight = jnp.asarray(weight_fn(microbatch), dtype)
            if weight.ndim:
                raise ValueError(
                    f"weight_fn must return one number, got the shape {weight.shape}. Return its "
                    "sum."
                )
            # A negative weight has no meaning. As NaN it makes the guard skip the step.
            return jnp.where(weight < 0, jnp.nan, lax.stop_gradient(weight))

        return cls(lax.map(weigh, batch) if count > 1 else weigh(batch)[None], axes, equal=False)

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


def _fold(leaf: Any, outer: int, inner: int, fix: str) -> Array:
    """Splits the first axis in two, of which the outer stays sharded. One size may be -1."""
    leaf = jnp.asarray(leaf)
    if outer < 0:
        outer = len(leaf) // inner
    else:
        inner = len(leaf) // outer
    sharding = jax.typeof(leaf).sharding
    first, *rest = sharding.spec
    shape = (outer, inner, *leaf.shape[1:])
    if first is None:
        return leaf.reshape(shape)
    devices = int(np.prod([sharding.mesh.shape[axis] for axis in types.as_axes(first)]))
    if outer % devices:
        raise ValueError(f"The batch of {leaf.shape[0]} is split over {devices} devices. {fix}")
    return lax.reshape(
        leaf, shape, out_sharding=sharding.update(spec=PartitionSpec(first, None, *rest))
    )
