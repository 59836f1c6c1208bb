"""How hard each of several loss terms pulls, and whether they pull together."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradjax.core import checks
from gradjax.core.norms.tree_norms import global_norm
from gradjax.core.numerics import divide, multiply
from gradjax.core.trees import Leaves, Tree, gradients
from gradjax.training.gradients import value_and_grad

Terms = Callable[..., Mapping[str, Any]]


def term_norms(loss_fn: Terms) -> Callable[..., dict[str, Array]]:
    """A function that compares the gradients of several loss terms.

    It is called as

        figures = term_norms(loss_fn)(params, batch, *args, state=state)

    It also takes `rng=` and `normalizers=`, which every term gets alike. It gives `term_norm/<a>`,
    the norm of each term's gradient, and `term_cosine/<a>/<b>` for each pair in sorted order. A
    cosine is 0 if either gradient is. The gradients are taken under the loss scale in `state`, and
    the norms are unscaled. Each term costs a backward pass and a copy of the gradients, so call it
    when you log. Run it under plain `jit`: under `pmap` it gives each device's own figures.

    Args:
        loss_fn: `loss_fn(params, batch, *args)` returns a dict of scalars, with their weights.

    Examples:
        >>> def loss_fn(w, x):
        ...     return {"fit": jnp.sum(w * x), "prior": -w[0]}
        >>> figures = gradjax.term_norms(loss_fn)(jnp.ones(2), jnp.array([3.0, 4.0]), state=None)
        >>> {key: round(float(value), 4) for key, value in figures.items()}
        {'term_norm/fit': 5.0, 'term_norm/prior': 1.0, 'term_cosine/fit/prior': -0.6}
    """

    @checks.needs_state
    def norms(
        params: Tree,
        batch: Tree,
        *args: Any,
        state: Tree,
        rng: Array | None = None,
        normalizers: Tree = None,
    ) -> dict[str, Array]:
        def gradient_of(term: Callable[..., Array]) -> Tree:
            grad_fn = value_and_grad(term)
            return grad_fn(params, batch, *args, state=state, rng=rng, normalizers=normalizers)[1]

        return compared_terms(loss_fn, gradient_of)

    return norms


def compared_terms(loss_fn: Terms, gradient_of: Callable[..., Tree]) -> dict[str, Array]:
    """The figures of `term_norms`. `gradient_of` takes a function that returns one term."""
    # The names are known only once `loss_fn` has run, which it does for the first gradient.
    names: list[str] = []

    def gradient(place: int) -> Leaves:
        def term(*args: Any, **keywords: Any) -> Array:
            terms = _checked(loss_fn(*args, **keywords))
            names[:] = sorted(terms)
            return terms[names[place]]

        return gradients(gradient_of(term))

    grads = [gradient(0), *(gradient(place) for place in range(1, len(names)))]
    norms = [global_norm(list(own.values())) for own in grads]
    figures = {f"term_norm/{name}": norm for name, norm in zip(names, norms, strict=True)}
    directions = [
        [multiply(leaf, divide(1.0, norm)) for leaf in own.values()]
        for own, norm in zip(grads, norms, strict=True)
    ]
    for a, b in itertools.combinations(range(len(names)), 2):
        # As a norm, the product of two directions is right on every mesh: ‖a - b‖² = 2 - 2 cos.
        gap = global_norm([x - y for x, y in zip(directions[a], directions[b], strict=True)])
        cosine = jnp.where((norms[a] == 0) | (norms[b] == 0), 0.0, 1 - gap**2 / 2)
        figures[f"term_cosine/{names[a]}/{names[b]}"] = jnp.clip(cosine, -1, 1)
    return figures


def _checked(terms: Any) -> Mapping[str, Any]:
    if not isinstance(terms, Mapping) or not terms:
        raise ValueError(
            f"loss_fn must return a dict with one scalar for each term, got {terms!r}. Return "
            "{'first': first_loss, 'second': second_loss} in place of their sum."
        )
    for name, term in terms.items():
        if isinstance(term, Mapping) or jnp.ndim(term):
            raise ValueError(f"The term '{name}' is no scalar. Return its mean over the examples.")
    return terms
