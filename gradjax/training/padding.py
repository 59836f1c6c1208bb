"""Keeping a microbatch of weight 0 out of the gradient, although its loss may be 0 / 0.

If the loss uses no collective over the replicas, the empty microbatch's gradient is replaced by
zeros. Otherwise that would be wrong in two ways. Under sequence parallelism other devices read its
activations, so part of the true gradient arises there. Under FSDP the backward pass adds all
devices' gradients, and a NaN could not be taken out again. So the empty device borrows, from one
that has weight, those leaves of the microbatch that no other device reads. Its loss is then finite,
and counts with the weight 0.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Tree, is_key
from gradjax.pipeline.branching import branch_to_read
from gradjax.training.loss_trace import LossTrace
from gradjax.training.slicing import Weights


@dataclasses.dataclass(frozen=True)
class Padding:
    """How one microbatch, which may have the weight 0, enters the gradient.

    Attributes:
        microbatch: What `loss_fn` gets.
        is_used: Whether its gradient is used. It is `None` if no weight can be 0.
    """

    microbatch: Tree
    is_used: Array | None = None

    @classmethod
    def of(
        cls, microbatch: Tree, weights: Weights, place: int | Array, trace: LossTrace
    ) -> "Padding":
        """The rule above for the microbatch at `place`, whose `array_leaves` `trace` follows."""
        if weights.equal:
            return cls(microbatch)
        weight = weights.local[place]
        mapped = types.without(weights.axes, [collectives.REPLICAS])
        if not mapped or not trace.traffic.loss_crosses(mapped):
            return cls(microbatch, is_used=weight != 0)

        sent = trace.traffic.inputs_sent_over(mapped)
        arrays = array_leaves(microbatch)
        private = [index for index, x in enumerate(arrays) if index not in sent and not is_key(x)]
        borrowed = _borrow_if_empty([arrays[index] for index in private], weight, weights.axes)
        for index, array in zip(private, borrowed, strict=True):
            arrays[index] = array
        return cls(
            with_array_leaves(microbatch, arrays), is_used=weights.summed(weight, weights.axes) != 0
        )

    def hide(self, grads: Tree) -> Tree:
        """The gradients, or zeros if they are not used."""
        if self.is_used is None:
            return grads
        is_used = self.is_used
        return jax.tree.map(lambda grad: jnp.where(is_used, grad, jnp.zeros((), grad.dtype)), grads)


def array_leaves(microbatch: Tree) -> list[Array]:
    """The leaves that can differ between devices or calls. Any other leaf is a constant."""
    return list(filter(_is_array, jax.tree.leaves(microbatch)))


def with_array_leaves(microbatch: Tree, arrays: list[Array]) -> Tree:
    """The microbatch with new `array_leaves`."""
    remaining = iter(arrays)
    return jax.tree.map(lambda x: next(remaining) if _is_array(x) else x, microbatch)


def _is_array(leaf: Any) -> bool:
    # Under a map, a NumPy array is a constant that all devices share.
    is_numpy = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"
    return isinstance(leaf, Array) or (is_numpy and not types.manual_axes())


def _borrow_if_empty(arrays: list[Array], weight: Array, axes: Axes) -> list[Array]:
    """Gives replicas of weight 0 the arrays of one that has weight."""
    is_empty = weight == 0
    place = collectives.index(axes)
    donor = collectives.pmax(jnp.where(is_empty, -1, place), axes)
    needed = (collectives.pmax(is_empty.astype(jnp.int32), axes) > 0) & (donor >= 0)

    def borrow(array: Array) -> Array:
        lent = collectives.psum(jnp.where(place == donor, array, jnp.zeros_like(array)), axes)
        return jnp.where(is_empty, lent.astype(array.dtype), array)

    arrays = types.vary(arrays, axes)
    return branch_to_read(needed, lambda: list(map(borrow, arrays)), lambda _: arrays, True)
