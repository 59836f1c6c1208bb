"""Looking into an NNX model without changing it: its activations, examples and loss terms."""

from collections.abc import Callable
from typing import Any

from flax import nnx
from jax import Array

from gradjax.core import checks
from gradjax.core.trees import Tree
from gradjax.nnx.gradients import is_fp8, value_and_grad
from gradjax.nnx.layer import NormalizerStat
from gradjax.training import outputs
from gradjax.training.activations.stats import activation_stats as pure_activation_stats
from gradjax.training.example_norms import example_norms as pure_example_norms
from gradjax.training.term_norms import Terms, compared_terms


def activation_stats(
    loss_fn: Callable[..., Any], *, has_aux: bool = False, backward: bool = True
) -> Callable[..., dict[str, Any]]:
    """`gradjax.activation_stats` for `loss_fn(model, batch, *args)`. The model stays as it is.

    Frozen weights count too. Batch statistics, caches and random streams do not.

    Args:
        loss_fn: Returns the loss.
        has_aux: Whether it returns `(loss, aux)`.
        backward: Whether to run the backward pass too.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        >>> stats = gradjax.nnx.activation_stats(lambda model, x: model(x).mean())
        >>> float(stats(model, jnp.array([[3.0]]), state=None)["activation_max/kernel"])
        3.0
    """
    no_weights = nnx.Any(nnx.BatchStat, nnx.Cache, nnx.RngState, is_fp8)

    def pure_loss(
        weights: Tree, batch: Tree, graph: Any, args: Any, *, carry: Tree, **keywords: Any
    ) -> tuple[Array, None]:
        model = nnx.merge(graph, keywords.pop("normalizers"), carry, weights, copy=True)
        output = loss_fn(model, batch, *nnx.clone(args), **keywords)
        return outputs.unpack(output, has_aux, has_carry=False)[0], None

    checks.flag("has_aux", has_aux)
    of_weights = pure_activation_stats(pure_loss, backward=backward)

    @checks.needs_state
    def stats(
        model: Any, batch: Tree, *args: Any, state: Tree, rng: Array | None = None
    ) -> dict[str, Any]:
        graph, *parts = nnx.split(model, NormalizerStat, no_weights, ...)
        averages, carry, weights = parts
        keywords = {"state": state, "rng": rng, "carry": carry, "normalizers": averages}
        return of_weights(weights, batch, graph, args, **keywords)

    return stats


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
