"""Noticing an optimizer that works out for itself where its updates will take the parameters.

COCOB and Mechanic return `their next iterate - params`, and an average of the weights reads
`params + updates`. Both go wrong if the updates are multiplied afterwards. What they have in common
is a sum with a parameter as it stands. Weight decay has none: it first multiplies the parameter.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from gradjax.core.trees import Tree, gradients, with_leaves

_SUMS = {"add", "sub"}
_KEEP_THE_SIZE = {"convert_element_type", "copy", "neg", "stop_gradient"}


def warning_of_own_iterates(update: Callable[[Tree], Any], params: Tree) -> Any:
    """`update(params)`, for updates that will be multiplied. It is traced only once."""
    weights = gradients(params)

    def step(leaves: list[Any]) -> Any:
        return update(with_leaves(params, dict(zip(weights, leaves, strict=True))))

    jitted = jax.jit(step, inline=True)
    jaxpr = jitted.trace(list(weights.values())).jaxpr.jaxpr
    # What `step` closes over may come first among the inputs.
    if _adds_to_any(jaxpr, jaxpr.invars[len(jaxpr.invars) - len(weights) :]):
        warnings.warn(
            "The optimizer adds to the parameters, or subtracts them, as one does that tracks its "
            "own iterates or an average of the weights. adaptive_batch then multiplies its "
            "updates, so the parameters do not arrive where it expects them, and may not train. "
            "Pass power=0 and no lr_multiplier to adaptive_batch, or keep the average outside it.",
            stacklevel=2,
        )
    return jitted(list(weights.values()))


def _adds_to_any(jaxpr: core.Jaxpr, weights: Sequence[Any]) -> bool:
    """Whether a sum in `jaxpr` has one of the variables `weights` as a term."""
    known = set(weights)
    for equation in jaxpr.eqns:
        marks = [isinstance(x, core.Var) and x in known for x in equation.invars]
        if not any(marks):
            continue
        if equation.primitive.name in _SUMS:
            return True
        if equation.primitive.name in _KEEP_THE_SIZE:
            known.update(equation.outvars)
        for inner in core.jaxprs_in_params(equation.params):
            # The operands are lined up from the end, because a `cond` takes its index first.
            pairs = zip(reversed(inner.invars), reversed(marks), strict=False)
            if _adds_to_any(inner, [variable for variable, is_weight in pairs if is_weight]):
                return True
    return False
