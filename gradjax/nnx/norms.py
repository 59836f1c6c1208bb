"""The gradient norms of an NNX model's examples and loss terms."""

from collections.abc import Callable
from typing import Any

from flax import nnx
from jax import Array

from gradjax.core import checks
from gradjax.core.trees import Tree
from gradjax.nnx.gradients import value_and_grad
from gradjax.nnx.layer import NormalizerStat
from gradjax.training.example_norms import example_norms as pure_example_norms
from gradjax.training.term_norms import Terms, compared_terms


def example_norms(
    loss_fn: Callable[..., Array], *, wrt: nnx.filterlib.Filter = nnx.Param
) -> Callable[..., tuple[Array, Array]]:
    """`gradjax.example_norms` for `loss_fn(model, batch, *args)`. The model stays as it is.

    Every row starts from the same random streams. Give it a model in evaluation mode if it has
    batch statistics, which mean nothing on one row.

    Args:
        loss_fn: Returns the loss alone. It gets batches of one row.
        wrt: The filter for the variables to differentiate, as given to `nnx.Optimizer`.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
        >>> norms = gradjax.nnx.example_norms(lambda model, x: model(x).mean())
        >>> norms(model, jnp.array([[1.0], [-30.0]]), state=None)[1].tolist()
        [1.0, 30.0]
    """

    @checks.needs_state
    def norms(
        model: Any, batch: Tree, *args: Any, state: Tree, rng: Array | None = None
    ) -> tuple[Array, Array]:
        graph, *parts = nnx.split(model, NormalizerStat, wrt, ...)
        averages, params, rest = parts

        def pure_loss(params: Tree, row: Tree, *, normalizers: Tree, **keywords: Any) -> Array:
            copy = nnx.merge(graph, normalizers, params, rest, copy=True)
            return loss_fn(copy, row, *args, **keywords)

        of_rows = pure_example_norms(pure_loss)
        return of_rows(params, batch, state=state, rng=rng, normalizers=averages)

    return norms


def term_norms(
    loss_fn: Terms, *, wrt: nnx.filterlib.Filter = nnx.Param
) -> Callable[..., dict[str, Array]]:
    """`gradjax.term_norms` for `loss_fn(model, batch, *args)`. The model stays as it is.

    Args:
        loss_fn: Returns a dict of scalars. Every term starts from the same random streams.
        wrt: The filter for the variables to differentiate, as given to `nnx.Optimizer`.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
        >>> norms = gradjax.nnx.term_norms(lambda model, x: {"fit": model(x).mean()})
        >>> float(norms(model, jnp.array([[3.0]]), state=None)["term_norm/fit"])
        3.0
    """

    @checks.needs_state
    def norms(
        model: Any, batch: Tree, *args: Any, state: Tree, rng: Array | None = None
    ) -> dict[str, Array]:
        def gradient_of(term: Callable[..., Array]) -> Tree:
            grad_fn = value_and_grad(term, wrt=wrt)
            return grad_fn(nnx.clone(model), batch, *args, state=state, rng=rng)[1]

        return compared_terms(loss_fn, gradient_of)

    return norms
