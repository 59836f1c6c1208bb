"""Reading and running jaxprs, and following what each of their values depends on."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from jax.extend import core

# What is known of one value. The caller chooses the marks.
Marks: TypeAlias = frozenset[Any]
# The equations around an equation, such as a `jit` and a `scan`, outermost first.
Scope: TypeAlias = tuple[Any, ...]
# Takes an equation, the marks of its operands and its scope, and returns the marks of its results.
Rule: TypeAlias = Callable[[Any, list[Marks], Scope], Marks]
# Takes a `scan` and the marks of an array that it runs over, and returns the marks of one row.
RowRule: TypeAlias = Callable[[Any, Marks], Marks]

NO_MARKS: Marks = frozenset()
# These run the one jaxpr among their parameters on their operands.
CALLS = {
    *("jit", "call", "closed_call", "core_call", "eval_jaxpr", "compute_on", "xla_metadata_call"),
    *("remat", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
}
# These give their operand in another layout, with the same values.
_MOVES = {"copy", "device_put", "pvary", "reshard", "sharding_constraint", "transpose"}


def name_of(equation: Any) -> str:
    """The name of the equation's primitive. In JAX 0.10 some end in "_p"."""
    return equation.primitive.name.removesuffix("_p")


def bodies(equation: Any) -> list[Any]:
    """The jaxprs among the parameters of an equation."""
    kinds = (core.Jaxpr, core.ClosedJaxpr)
    return [value for value in equation.params.values() if isinstance(value, kinds)]


def opened(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr that may be closed, as one with `constvars` and the values of those."""
    if isinstance(jaxpr, core.ClosedJaxpr) and hasattr(jaxpr, "jaxpr"):
        return jaxpr.jaxpr, list(jaxpr.consts)
    return jaxpr, []


def scan_counts(equation: Any) -> tuple[int, int]:
    """How many operands of a scan are constants, and how many are carried.

    JAX 0.12 has no parameters for them. What is scanned over has one more axis outside the body.
    """
    body, _ = opened(equation.params["jaxpr"])

    def unscanned(outer: list[Any], inner: list[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carried = unscanned(equation.outvars, body.outvars)
    return unscanned(equation.invars, body.invars) - carried, carried


def manual_axes(equation: Any) -> tuple[str, ...]:
    """The axes that a `shard_map` maps over, in the order of its mesh."""
    manual = equation.params["newly_manual_axes"]
    return tuple(axis for axis in equation.params["mesh"].axis_names if axis in manual)


def is_in_a_loop(scope: Scope) -> bool:
    """Whether the scope has a `scan` or a `while`."""
    return any(name_of(outer) in ("scan", "while") for outer in scope)


def apply(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """The results of an equation."""
    primitive = equation.primitive
    result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(result) if primitive.multiple_results else [result]


def evaluate(
    closed: Any, inputs: Sequence[Any], run: Callable[[Any, list[Any]], list[Any]]
) -> list[Any]:
    """The outputs of a jaxpr, where `run(equation, operands)` takes the place of `apply`."""
    jaxpr, constants = opened(closed)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else known[variable]

    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            results = run(equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def joined(operands: Sequence[Marks]) -> Marks:
    """The marks that any of the operands has."""
    return NO_MARKS.union(*operands)


def follow(
    jaxpr: Any,
    inputs: Sequence[Marks],
    rule: Rule,
    constants: Sequence[Marks] = (),
    row_rule: RowRule = lambda scan, marks: marks,
    scope: Scope = (),
) -> list[Marks]:
    """The marks of each output, given those of the first inputs and constants.

    Where the flow through a body is not plain, a result may get more marks than it deserves.
    """
    known = dict(zip(jaxpr.invars, inputs, strict=False))
    known.update(zip(jaxpr.constvars, constants, strict=False))

    def read(variable: Any) -> Marks:
        return NO_MARKS if isinstance(variable, core.Literal) else known.get(variable, NO_MARKS)

    for equation in jaxpr.eqns:
        results = _through(equation, list(map(read, equation.invars)), rule, row_rule, scope)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def is_computed(jaxpr: Any, variable: Any) -> bool:
    """Whether the value is known to be the result of arithmetic, and not just handed through."""
    if isinstance(variable, core.Literal):
        return True
    equation = next((own for own in jaxpr.eqns if variable in own.outvars), None)
    if equation is None:
        return False
    inner = list(core.jaxprs_in_params(equation.params))
    if not inner:
        return name_of(equation) not in _MOVES or is_computed(jaxpr, equation.invars[0])
    index = equation.outvars.index(variable)
    same_results = [body for body in inner if len(body.outvars) == len(equation.outvars)]
    return any(is_computed(body, body.outvars[index]) for body in same_results[-1:])


def _through(
    equation: Any, operands: list[Marks], rule: Rule, row_rule: RowRule, scope: Scope
) -> list[Marks]:
    def through(body: Any, inputs: list[Marks]) -> list[Marks]:
        return follow(body, inputs, rule, row_rule=row_rule, scope=(*scope, equation))

    name = name_of(equation)
    inner = list(core.jaxprs_in_params(equation.params))
    if name in CALLS or name == "shard_map":
        return through(inner[0], operands)
    if name == "cond":
        branches = [through(body, operands[1:]) for body in inner]
        return [joined([operands[0], *results]) for results in zip(*branches, strict=True)]
    if name == "scan":
        fixed, carried = scan_counts(equation)
        carry = operands[fixed : fixed + carried]
        rows = [row_rule(equation, marks) for marks in operands[fixed + carried :]]
        # The results are fed back until the carry gains no more marks.
        while True:
            results = through(inner[0], operands[:fixed] + carry + rows)
            fed_back = list(map(frozenset.union, carry, results))
            if fed_back == carry:
                return results
            carry = fed_back

    # Otherwise each result is taken to depend on every operand, and on all that any body does.
    marks = rule(equation, operands, scope)
    for body in inner:
        marks = joined([marks, *through(body, [marks] * len(body.invars))])
    return [marks] * len(equation.outvars)
