"""Cutting a batch into replicas and microbatches."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from gradjax.core.sharding import types
from gradjax.core.trees import Tree, name_of, named_leaves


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


def fold(leaf: Any, outer: int, inner: int, fix: str) -> Array:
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
    devices = math.prod(sharding.mesh.shape[axis] for axis in types.as_axes(first))
    if outer % devices:
        raise ValueError(f"The batch of {leaf.shape[0]} is split over {devices} devices. {fix}")
    folded = sharding.update(spec=PartitionSpec(first, None, *rest))
    return lax.reshape(leaf, shape, out_sharding=folded)
