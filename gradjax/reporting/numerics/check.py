"""The public function. It loads the rest of this package on first use."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradjax.reporting.numerics.report import NumericsReport


def check_numerics(fn: Callable[..., Any]) -> Callable[..., "NumericsReport"]:
    """Runs `fn` one operation at a time, and finds the line where a NaN or an infinity is born.

    Call the function that it returns with the arguments of `fn`, outside `jit`. Nothing is donated,
    and an NNX model is not changed. If the last call of a guard among the arguments overflowed, the
    replay uses the loss scale of that call.

    Print the report to read the cause and what to try. `report.origin` is the earliest fault that
    reaches the results or that gradjax rejects, or `None`. Its fields are `cause`, `path`,
    `operation`, `dtype`, `file`, `line`, `backward`, `iteration`, `layer` and `index`.
    `report.peaks` lists the ten lines whose values come nearest to the limit of their dtype, with
    the fields `file`, `line`, `iteration`, `backward`, `dtype` and `largest`.

    Args:
        fn: Any function that JAX can trace, such as a jitted training step. Close over its static
            arguments.

    Examples:
        >>> def loss_fn(w):
        ...     return jnp.log(w).sum()
        >>> origin = gradjax.check_numerics(loss_fn)(jnp.array([1.0, 0.0])).origin
        >>> origin.cause, origin.operation, origin.index
        ('invalid', 'log', (1,))
    """
    if not callable(fn):
        raise ValueError(
            f"fn must be a function, got a {type(fn).__name__}. Pass the step itself, and then its "
            "arguments: gradjax.check_numerics(train_step)(state, batch)."
        )

    def check(*args: Any, **kwargs: Any) -> "NumericsReport":
        from gradjax.reporting.numerics import interpreter, program, report, verdict

        traced = program.Program(fn, args, kwargs)
        ledger, results = interpreter.replay(traced)
        return report.of(verdict.Verdict(traced, ledger, results))

    return check
