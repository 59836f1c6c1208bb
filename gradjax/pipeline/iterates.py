"""Refusing to multiply the updates of an optimizer that works out where they will lead.

COCOB and Mechanic return `their next iterate - params`, and an average of the weights reads
`params + updates`. Both go wrong if the updates are multiplied afterwards. What they have in common
is a sum of a parameter and something that depends on the gradients. Weight decay has no such sum,
because it first multiplies the parameter.
"""

from collections.abc import Callable
from typing import Any

import jax

from gradjax.core import checks
from gradjax.core.jaxprs import NO_MARKS, Marks, Scope, follow, is_in_a_loop, joined, name_of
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
    marks: list[Marks] = [frozenset({"gradient"})] * len(arrays[0])
    marks += [frozenset({"weight"})] * len(arrays[1])
    follow(jaxpr, [NO_MARKS] * (len(jaxpr.invars) - len(marks)) + marks, _refuse_their_sum)
    return jitted(*arrays) if any(map(checks.is_traced, arrays[0])) else update(grads, params)


def _refuse_their_sum(equation: Any, operands: list[Marks], scope: Scope) -> Marks:
    """Follows what depends on a gradient, and what is a weight that no factor has changed."""
    name, marks = name_of(equation), joined(operands)
    # In a loop the marks of several values run together, so a sum there proves nothing.
    if name in _SUMS and marks == {"gradient", "weight"} and not is_in_a_loop(scope):
        raise ValueError(
            "The optimizer adds its step to the parameters itself, as one does that tracks its "
            "own iterates or an average of the weights. adaptive_batch would then multiply its "
            "updates, so the parameters would not arrive where it expects them. Pass power=0 and "
            "no lr_multiplier to adaptive_batch, or keep the average outside the optimizer."
        )
    return marks if name in _KEEP_THE_SIZE else marks - {"weight"}
