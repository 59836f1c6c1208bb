"""What both stages for 16-bit parameters do: run the optimizer in float32, and round its step."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradjax.core.numerics import widen
from gradjax.core.trees import Leaves, Tree, gradients, has_16_bits, with_leaves
from gradjax.pipeline.call import Call
from gradjax.pipeline.pipeline import Stages

# Takes the optimizer's state and the parameters, and returns the updates and the new state.
Update = Callable[[Tree, Tree], tuple[Tree, Tree]]


class Rounding(abc.ABC):
    """A stage whose updates lead from each 16-bit parameter exactly to its next value."""

    name: str

    @abc.abstractmethod
    def start(self, tx: Any, params: Tree) -> tuple[Any, Tree]:
        """The first states of this stage and of the optimizer."""

    @abc.abstractmethod
    def widened(self, state: Stages, params: Tree) -> Leaves:
        """The 16-bit parameters in float32, as the optimizer is to see them."""

    @abc.abstractmethod
    def rounded(self, state: Stages, batch: Call, exact: Leaves) -> tuple[Leaves, Any]:
        """The next values of the 16-bit parameters, still in float32, and this stage's state."""

    def optimized(
        self, state: Stages, batch: Call, update: Callable[[Tree], Any], tx: Any
    ) -> tuple[Tree, Tree]:
        """The updates and the new state of the optimizer, which `update` gives for a state."""
        return update(state.optimizer)

    def as_returned(self, updates: Tree, grads: Tree, params: Tree) -> Tree:
        """The rounded updates as a caller gets them who has passed `grads`, which is in float32."""
        return updates

    def step(self, state: Stages, batch: Call, update: Update, tx: Any) -> tuple[Tree, Any, Tree]:
        """The rounded updates, and the new states of this stage and of the optimizer."""
        if batch.params is None and gradients(batch.grads):
            raise ValueError(
                f"{self.name} needs the parameters: call tx.update(grads, state, params)."
            )
        weights = leaves_in_16_bits(batch.params)
        before = self.widened(state, batch.params)
        params = with_leaves(batch.params, before)
        updates, optimizer = self.optimized(state, batch, lambda own: update(own, params), tx)
        steps = gradients(updates)
        exact = {path: before[path] + widen(steps[path]) for path in steps if path in weights}
        after, rounding = self.rounded(state, batch, exact)
        changes = {path: _change(weights[path], new) for path, new in after.items()}
        return with_leaves(updates, changes), rounding, optimizer


@jax.jit
def _change(weight: Array, new: Array) -> Array:
    # An infinite parameter that stays as it is must not turn into NaN.
    return jnp.where(new == widen(weight), 0.0, new - widen(weight))


def leaves_in_16_bits(params: Tree) -> Leaves:
    """The 16-bit parameters, by path."""
    return {path: leaf for path, leaf in gradients(params).items() if has_16_bits(leaf)}


def in_float32(params: Tree) -> Tree:
    """The parameters, with the 16-bit ones cast to float32."""
    return with_leaves(params, {path: widen(x) for path, x in leaves_in_16_bits(params).items()})
