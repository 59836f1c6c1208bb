"""Refusing to multiply the updates of an optimizer that works out where they will lead.

COCOB and Mechanic return `their next iterate - params`, and an average of the weights reads
`params + updates`. Both go wrong if the updates are multiplied afterwards. What they have in common
is a sum of a parameter and something that depends on the gradients. Weight decay has no such sum,
because it first multiplies the parameter.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend import core

from gradjax.core import checks
from gradjax.core.trees import Tree, gradients, with_leaves

_SUMS = {"add", "sub"}
_KEEP_THE_SIZE = {*_SUMS, "convert_element_type", "copy", "neg", "stop_gradient"}


def unless_it_tracks_iterates(update: Callable[..., Any], grads: Tree, params: Tree) -> Any:
    """`update(grads, params)`, after a look at its trace. Under `jit` it is traced only once."""
    leaves = gradients(grads), gradients(params)

    def of_arrays(grad_arrays: list[Any], weights: list[Any]) -> Any:
        traced_grads = with_leaves(grads, dict(zip(leaves[0], grad_arrays, strict=True)))
        return update(traced_grads, with_leaves(params, dict(zip(leaves[1], weights, strict=True))))

    arrays = [list(own.values()) for own in leaves]
    jitted = jax.jit(of_arrays, inline=True)
    jaxpr = jitted.trace(*arrays).jaxpr.jaxpr
    # What the function closes over may come first among the inputs.
    first_weight = len(jaxpr.invars) - len(arrays[1])
    from_grads = jaxpr.invars[first_weight - len(arrays[0]) : first_weight]
    if _adds_gradients_to_weights(jaxpr, from_grads, jaxpr.invars[first_weight:]):
        raise ValueError(
            "The optimizer adds its step to the parameters itself, as one does that tracks its "
            "own iterates or an average of the weights. adaptive_batch would then multiply its "
            "updates, so the parameters would not arrive where it expects them. Pass power=0 and "
            "no lr_multiplier to adaptive_batch, or keep the average outside the optimizer."
        )
    return jitted(*arrays) if any(map(checks.is_traced, arrays[0])) else update(grads, params)


def _adds_gradients_to_weights(
    jaxpr: core.Jaxpr, grads: Iterable[Any], weights: Iterable[Any]
) -> bool:
    """Whether a sum has one of the variables `weights` as a term, and one that `grads` lead to."""
    from_grads, weights = set(grads), set(weights)
    for equation in jaxpr.eqns:
        operands = [x if isinstance(x, core.Var) else None for x in equation.invars]
        has_grads, has_weights = (not own.isdisjoint(operands) for own in (from_grads, weights))
        if has_grads and has_weights and equation.primitive.name in _SUMS:
            return True
        if has_grads:
            from_grads.update(equation.outvars)
        if has_weights and equation.primitive.name in _KEEP_THE_SIZE:
            weights.update(equation.outvars)
        for inner in core.jaxprs_in_params(equation.params) if has_weights else ():
            # The operands are lined up from the end, because a `cond` takes its index first.
            pairs = list(zip(reversed(inner.invars), reversed(operands), strict=False))
            marked = ([x for x, outer in pairs if outer in own] for own in (from_grads, weights))
            if _adds_gradients_to_weights(inner, *marked):
                return True
    return False
