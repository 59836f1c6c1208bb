"""Reading and resetting Adam's moments, as AdaptDL does for the noise scale."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import keystr

from gradjax.core import checks
from gradjax.core.numerics import forgotten, widen
from gradjax.core.states import Node, arrays_in, map_nodes, read, unbox, walk, with_arrays
from gradjax.core.trees import Path, Scalar, Tree, name_of

# A divisor under which a value adds nothing to the noise scale.
_LEFT_OUT = float(jnp.finfo(jnp.float32).max)
# Before this many steps the second moment is too noisy to divide by.
_WARMUP_STEPS = 5


def adam_preconditioner(state: Tree, *, b2: Scalar, eps: Scalar = 1e-8) -> Tree:
    """What Adam divides gradients by: `sqrt(nu / (1 - b2**count)) + eps`, or 1 before step 5.

    Given to `value_and_grad` as `preconditioner=`, it measures noise as Adam sees it. Under
    `optax.partition` it covers every group that has an Adam, and is 1 for the others. A weight
    that has had no gradient yet, such as an unused embedding row, is left out by a huge divisor:
    its first gradient over `eps` would swamp all others.

    Args:
        state: Any tree that holds Adam's state. Do not pass that of Adamax, which cannot be told
            from it, and whose `nu` is a largest magnitude: pass that `nu` as the preconditioner.
        b2: Adam's own `b2`, which its state does not record.
        eps: Adam's own `eps`.

    Examples:
        >>> gradjax.adam_preconditioner(optax.adam(0.1).init(jnp.ones(2)), b2=0.999).tolist()
        [1.0, 1.0]
    """
    checks.require("b2", b2, lambda x: 0 <= x < 1, "at least 0 and below 1")
    checks.non_negative("eps", eps)

    def divisors(node: Node) -> Tree:
        adam = unbox(node.state)

        def divisor(moment: Array) -> Array:
            nu = widen(jnp.real(moment))
            corrected = nu / forgotten(b2, jnp.maximum(adam.count, 1))
            warm = jnp.where(nu == 0, _LEFT_OUT, jnp.sqrt(corrected) + eps)
            return jnp.where(adam.count < _WARMUP_STEPS, 1.0, warm)

        is_restored = isinstance(node.source, Mapping)
        return jax.tree.map(divisor, _with_masks(adam.nu) if is_restored else adam.nu)

    joined = functools.reduce(_fill_masked, map(divisors, _adams(state)))
    return map_nodes(lambda _: jnp.ones((), jnp.float32), joined, optax.MaskedNode)


def reset_adam(state: Tree) -> Tree:
    """A copy of `state` with Adam's moments and count at zero, for when the batch size changes.

    Schedules keep their own counts. For NNX, keep the result: `optimizer = reset_adam(optimizer)`.

    Examples:
        >>> tx = optax.adam(0.1)
        >>> _, state = tx.update(jnp.ones(2), tx.init(jnp.ones(2)))
        >>> int(optax.tree.get(gradjax.reset_adam(state), "count"))
        0
    """
    arrays = [pair for node in _adams(state) for pair in arrays_in(node.source, node.path)]
    return with_arrays(state, {path: jnp.zeros_like(array) for path, array in arrays})


def _adams(state: Tree) -> list[Node]:
    adams = [node for node in walk(read(state)) if node.is_a(optax.ScaleByAdamState)]
    if not adams:
        raise ValueError(
            "state holds no Adam. Pass the state of an optimizer such as optax.adam or optax.adamw."
        )
    return adams


def _with_masks(moments: Tree) -> Tree:
    """Restored moments with their masks, which Orbax gives back as `None` and Flax as `{}`."""

    def is_mask(node: Tree) -> bool:
        return node is None or (isinstance(node, dict) and not node)

    return jax.tree.map(lambda x: optax.MaskedNode() if is_mask(x) else x, moments, is_leaf=is_mask)


def _fill_masked(first: Tree, second: Tree, place: Path = ()) -> Tree:
    """Joins two groups of a partition. Each has masked the other's leaves, at any depth."""
    if isinstance(first, optax.MaskedNode) or isinstance(second, optax.MaskedNode):
        return second if isinstance(first, optax.MaskedNode) else first
    if isinstance(first, Array):
        raise ValueError(
            f"state holds several Adams for the leaf '{name_of(place)}'. Pass the part of it that "
            "holds the one you mean."
        )
    return jax.tree.map_with_path(
        lambda key, ours, theirs: _fill_masked(ours, theirs, (*place, keystr(key, simple=True))),
        first,
        second,
        is_leaf=lambda node: node is not first,
    )
