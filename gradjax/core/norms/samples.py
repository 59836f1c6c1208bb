"""Merging sets of gradient samples: microbatches, replicas, consecutive steps and calls.

A set keeps its weighted sum and its scatter, the weighted sum of the samples' squared distances
from their mean. Two sets merge by the update of Chan, Golub and LeVeque (1979):

    scatter = scatter₁ + scatter₂ + w₁ w₂ / (w₁ + w₂) · ‖mean₁ − mean₂‖²

Keeping the samples would cost a copy of the gradients for each. Taking the scatter as a difference
of two squared norms would lose it to rounding in float32.
"""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from gradjax.core.norms.measurement import measure
from gradjax.core.norms.rows import whole_leaves
from gradjax.core.norms.squares import copies_for
from gradjax.core.numerics import divide, float32, multiply, widen
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Leaves, Path, Tree, is_inexact

# Gives the squared norm of each of the leaves that a set holds.
Squares: TypeAlias = Callable[[list[Array]], Array]


class Samples(struct.PyTreeNode):
    """A set of weighted samples of some leaves.

    Attributes:
        leaves: The weighted sum of the samples, divided by `factor`.
        factor: Kept apart so that scaling a set costs no pass over its leaves.
        weight: The sum of the samples' weights.
        scatter: For each leaf, `Σ weight · ‖sample − mean‖²`.
    """

    leaves: list[Array]
    factor: Array
    weight: Array
    scatter: Array

    @classmethod
    def around(cls, mean: list[Array], weight: Array, deviation: Array | None = None) -> "Samples":
        """Samples that lie a mean squared distance `deviation` from `mean`, by default none."""
        deviation = jnp.zeros(len(mean), jnp.float32) if deviation is None else deviation
        return cls(mean, factor=weight, weight=weight, scatter=float32(weight) * deviation)

    def total(self) -> list[Array]:
        """The weighted sum of the samples. It is their mean if the weights add up to 1."""
        return [multiply(leaf, self.factor) for leaf in self.leaves]

    def merge(self, other: "Samples", squares: Squares | None) -> "Samples":
        """The samples of both sets. Without `squares` the scatter is not followed."""
        weight = self.weight + other.weight
        scatter = self.scatter + other.scatter
        if squares is not None:
            scatter += self._gap_to(other, self.weight * divide(other.weight, weight), squares)
        total = [
            _weighted_sum(ours, self.factor, theirs, other.factor)
            for ours, theirs in zip(self.leaves, other.leaves, strict=True)
        ]
        return Samples(total, jnp.ones_like(self.factor), weight, scatter)

    def merge_across(self, axes: Axes, squares: Squares) -> "Samples":
        """The samples of all devices along `axes`, by one all-reduce of the leaves."""
        if not axes:
            return self
        merged = Samples(
            leaves=[collectives.psum(leaf, axes) for leaf in self.total()],
            factor=jnp.ones((), self.factor.dtype),
            weight=collectives.psum(self.weight, axes),
            scatter=self.scatter,
        )
        scatter = self.scatter + merged._gap_to(self, self.weight, squares)
        return merged.replace(scatter=collectives.psum(scatter, axes))

    def _gap_to(self, other: "Samples", weight: Array, squares: Squares) -> Array:
        """`weight · ‖mean − other's mean‖²` for each leaf. It is 0 if either set is empty."""
        to_our_mean = divide(self.factor, self.weight)
        to_their_mean = divide(other.factor, other.weight)
        # With `to_their_mean` outside the square, only one of the two sets has to be multiplied.
        ratios = copies_for(self.leaves, divide(to_our_mean, to_their_mean))
        gaps = [
            _difference(theirs, ours, ratio)
            for ours, theirs, ratio in zip(self.leaves, other.leaves, ratios, strict=True)
        ]
        weighted = multiply(squares(gaps), to_their_mean, to_their_mean * weight)
        return jnp.where(weight == 0, 0.0, weighted)


# These jits let leaves of one shape share one trace.
@jax.jit
def _weighted_sum(first: Array, first_factor: Array, second: Array, second_factor: Array) -> Array:
    return multiply(first, first_factor) + multiply(second, second_factor)


@jax.jit
def _difference(first: Array, second: Array, second_factor: Array) -> Array:
    return first - multiply(second, second_factor)


def wide_zeros(params: Tree) -> Tree:
    """Room for one copy of the gradients in at least float32, and `None` for other leaves."""
    return jax.tree.map(lambda p: types.zeros_like(widen(p)) if is_inexact(p) else None, params)


def leaf_squares(
    paths: list[Path],
    precondition: Callable[[Leaves], Leaves],
    axes: Mapping[Path, Axes] | None = None,
) -> Squares:
    """The `Squares` of the leaves at `paths` after preconditioning, summed over their `axes`."""

    def squares(leaves: list[Array]) -> Array:
        divided = precondition(dict(zip(paths, leaves, strict=True)))
        return measure(divided, axes, whole_leaves(divided)).row_squares()

    return squares
