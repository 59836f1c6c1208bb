"""Following what each value of a jaxpr depends on, also through `jit`, `scan` and `cond`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from jax.extend import core

# What is known of one value. The caller chooses the marks.
Marks: TypeAlias = frozenset[Any]
# Takes an equation, the marks of its operands and the names of the primitives around it, and
# returns the marks of its results.
Rule: TypeAlias = Callable[[Any, list[Marks], tuple[str, ...]], Marks]

NO_MARKS: Marks = frozenset()
# These give their operand in another layout, with the same values.
_MOVES = {"copy", "device_put", "pvary", "reshard", "sharding_constraint", "transpose"}


def name_of(equation: Any) -> str:
    """The name of the equation's primitive. In JAX 0.10 some end in "_p"."""
    return equation.primitive.name.removesuffix("_p")


def joined(operands: Sequence[Marks]) -> Marks:
    """The marks that any of the operands has."""
    return NO_MARKS.union(*operands)


def follow(
    jaxpr: Any,
    inputs: Sequence[Marks],
    rule: Rule,
    constants: Sequence[Marks] = (),
    scope: tuple[str, ...] = (),
) -> list[Marks]:
    """The marks of each output, given those of the first inputs and constants.

    Where the flow through a body is not plain, a result may get more marks than it deserves.
    """
    known = dict(zip(jaxpr.invars, inputs, strict=False))
    known.update(zip(jaxpr.constvars, constants, strict=False))

    def read(variable: Any) -> Marks:
        return NO_MARKS if isinstance(variable, core.Literal) else known.get(variable, NO_MARKS)

    for equation in jaxpr.eqns:
        results = _through(equation, list(map(read, equation.invars)), rule, scope)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def is_computed(jaxpr: Any, variable: Any) -> bool:
    """Whether the value is known to be the result of arithmetic, and not just handed through."""
    if isinstance(variable, core.Literal):
        return True
    equation = next((own for own in jaxpr.eqns if variable in own.outvars), None)
    if equation is None:
        return False
    bodies = list(core.jaxprs_in_params(equation.params))
    if not bodies:
        return name_of(equation) not in _MOVES or is_computed(jaxpr, equation.invars[0])
    index = equation.outvars.index(variable)
    same_results = [body for body in bodies if len(body.outvars) == len(equation.outvars)]
    return any(is_computed(body, body.outvars[index]) for body in same_results[-1:])


def _through(
    equation: Any, operands: list[Marks], rule: Rule, scope: tuple[str, ...]
) -> list[Marks]:
    name = name_of(equation)
    bodies = list(core.jaxprs_in_params(equation.params))
    inside = (*scope, name)
    if name == "cond":
        branches = [follow(body, operands[1:], rule, scope=inside) for body in bodies]
        return [joined([operands[0], *results]) for results in zip(*branches, strict=True)]
    shape = (len(equation.invars), len(equation.outvars))
    if len(bodies) == 1 and (len(bodies[0].invars), len(bodies[0].outvars)) == shape:
        if name == "scan":
            return _through_scan(equation, bodies[0], operands, rule, inside)
        return follow(bodies[0], operands, rule, scope=inside)

    # Otherwise each result is taken to depend on every operand, and on all that any body does.
    marks = rule(equation, operands, scope)
    for body in bodies:
        marks = joined([marks, *follow(body, [marks] * len(body.invars), rule, scope=inside)])
    return [marks] * len(equation.outvars)


def _through_scan(
    equation: Any, body: Any, operands: list[Marks], rule: Rule, scope: tuple[str, ...]
) -> list[Marks]:
    """Feeds results back until nothing changes. Any operand of a result's type may be its carry."""

    def kind(variable: Any) -> Any:
        return variable.aval.shape, variable.aval.dtype

    while True:
        results = follow(body, operands, rule, scope=scope)
        by_kind = list(zip(map(kind, equation.outvars), results, strict=True))
        fed_back = [
            marks.union(*(result for own, result in by_kind if own == kind(variable)))
            for variable, marks in zip(equation.invars, operands, strict=True)
        ]
        if fed_back == operands:
            return results
        operands = fed_back
