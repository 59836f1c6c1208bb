"""A loss and a gradient norm for each example, to find the one behind a spike."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradjax.core import checks
from gradjax.core.loss_scale import scale_in, static_loss_scale
from gradjax.core.norms.tree_norms import global_norm
from gradjax.core.sharding import types
from gradjax.core.trees import Tree
from gradjax.training.gradients import value_and_grad
from gradjax.training.slicing import length


def example_norms(loss_fn: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    """A function that gives the loss and the gradient norm of each row of a batch.

    It is called as

        losses, grad_norms = example_norms(loss_fn)(params, batch, *args, state=state)

    It also takes `rng=`, of which `loss_fn` gets a distinct key for each row, and `normalizers=`,
    for which each row is a microbatch. A row's gradient is taken under its share of the loss scale
    in `state`, as within the batch, and the norms are unscaled. A row that overflows has a norm
    that is not finite. The rows run one after the other, so memory does not grow with the batch.
    Run it under plain `jit`, where arrays are global.

    Args:
        loss_fn: `loss_fn(params, batch, *args)` returns the loss alone. It gets batches of one row.

    Examples:
        >>> norms = gradjax.example_norms(lambda w, x: jnp.mean(w * x))
        >>> losses, grad_norms = norms(2.0, jnp.array([1.0, -30.0, 3.0]), state=None)
        >>> losses.tolist(), grad_norms.tolist()
        ([2.0, -60.0, 6.0], [1.0, 30.0, 3.0])
    """

    def loss_alone(*args: Any, **keywords: Any) -> Array:
        loss = loss_fn(*args, **keywords)
        if isinstance(loss, (tuple, list)):
            raise ValueError(
                "example_norms needs the loss alone. Pass "
                "lambda *args, **keywords: loss_fn(*args, **keywords)[0]."
            )
        return loss

    grad_fn = value_and_grad(loss_alone)

    @checks.needs_state
    def norms(
        params: Tree,
        batch: Tree,
        *args: Any,
        state: Tree,
        rng: Array | None = None,
        normalizers: Tree = None,
    ) -> tuple[Array, Array]:
        count = length(batch)
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(batch)]
        if not shapes or not all(shapes) or count is None:
            raise ValueError(
                "Every leaf of the batch must start with the axis of examples, but the shapes are "
                f"{shapes}. Pass what is the same for all rows as a further argument, after the "
                "batch."
            )
        if types.manual_axes():
            raise ValueError(
                "example_norms cannot run inside shard_map or pmap, where gradients are summed "
                "over the rows of other devices. Call it outside, on global arrays."
            )
        scale = scale_in(state)
        share = None if scale is None else static_loss_scale(scale / max(count, 1))

        def of_row(item: tuple[Array, Tree]) -> tuple[Array, Array]:
            index, row = item
            key = None if rng is None else jax.random.fold_in(rng, index)
            row = jax.tree.map(lambda leaf: leaf[None], row)
            keywords = {"state": share, "rng": key, "normalizers": normalizers}
            loss, grads, _ = grad_fn(params, row, *args, **keywords)
            return loss, global_norm(grads)

        rows = jax.tree.map(lambda leaf: types.unsharded(jnp.asarray(leaf)), batch)
        return lax.map(of_row, (jnp.arange(count), rows))

    return norms
