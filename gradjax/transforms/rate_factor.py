"""A factor on the learning rate that is part of the state, so that `supervise` can lower it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from gradjax.core.numerics import multiply
from gradjax.core.registry import declare
from gradjax.core.trees import Tree, map_gradients


class RateFactorState(NamedTuple):
    """The state of `rate_factor`."""

    rate_factor: Array


declare(RateFactorState, "the rate factor", metrics=RateFactorState._asdict)


def rate_factor() -> optax.GradientTransformationExtraArgs:
    """Multiplies the updates by one number, which starts at 1 and which `supervise` may lower.

    Put it at the end of the chain, after the optimizer. It then scales the learning rate and the
    weight decay, whatever the schedule is. The number is part of the state, so a run that resumes
    from a checkpoint keeps it. It is reported as `rate_factor`.

    Examples:
        >>> tx = optax.chain(optax.adamw(3e-4), gradjax.rate_factor())
        >>> float(gradjax.metrics(tx.init(jnp.zeros(2)))["rate_factor"])
        1.0
    """

    def init(params: Tree) -> RateFactorState:
        return RateFactorState(jnp.ones((), jnp.float32))

    def update(updates: Tree, state: Tree, params: Tree = None, **_: Any) -> tuple[Tree, Tree]:
        return map_gradients(lambda _, leaf: multiply(leaf, state.rate_factor), updates), state

    return optax.GradientTransformationExtraArgs(init, update)
