"""Running a function such that it goes on from its own results as they will be stored."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend import core

from gradjax.core.trees import Path, Tree, named_leaves


def with_stored_results(
    function: Callable[[], tuple[Tree, Tree]], stored: Callable[[Path, Array], Array]
) -> tuple[Tree, Tree]:
    """Runs a function that gives updates and a state, and applies `stored` to the state's leaves.

    Each leaf is replaced as soon as it is computed, so the updates follow from the stored moments.
    If they followed from the exact ones, XLA would keep a float32 copy of every moment.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    jaxpr = closed.jaxpr
    state_paths = [path for path, _ in named_leaves(shapes[1], is_leaf=None)]
    first = len(jaxpr.outvars) - len(state_paths)
    outputs = zip(jaxpr.outvars[first:], state_paths, strict=True)
    paths = {variable: path for variable, path in outputs if isinstance(variable, core.Var)}
    values: dict[Any, Any] = dict(zip(jaxpr.constvars, closed.consts, strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        primitive = equation.primitive
        with equation.ctx.manager:
            keywords = primitive.get_bind_params(equation.params)
            result = primitive.bind(*map(read, equation.invars), **keywords)
        results = result if primitive.multiple_results else [result]
        for variable, value in zip(equation.outvars, results, strict=True):
            values[variable] = stored(paths[variable], value) if variable in paths else value
    return jax.tree.unflatten(jax.tree.structure(shapes), list(map(read, jaxpr.outvars)))
