"""Which 16-bit parameters an optimizer trains with nothing to keep their small updates."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradjax.core.registry import Rank
from gradjax.core.states import Node, arrays_in, read, walk
from gradjax.core.trees import Path, Tree, name_of

ADVICE = (
    "An update below about 0.3% of a weight is lost in bfloat16, and one below 0.04% in float16. "
    "Wrap the optimizer in gradjax.master_weights or gradjax.stochastic_rounding, or keep the "
    "parameters in float32."
)


def is_narrow(leaf: Any) -> bool:
    """Whether the leaf is an array of 16-bit floats."""
    return getattr(leaf, "dtype", None) in (jnp.bfloat16, jnp.float16)


def warn_if_unprotected(state: Tree, params: Tree) -> None:
    """Warns if the optimizer with this state would round the updates of `params` away."""
    if not any(map(is_narrow, jax.tree.leaves(params))):
        return
    leaves = dict(arrays_in(params))
    if paths := unprotected(read(state), leaves):
        others = f" and {len(paths) - 1} others" if len(paths) > 1 else ""
        warnings.warn(
            f"The parameter '{name_of(paths[0])}'{others} will be trained in "
            f"{leaves[paths[0]].dtype}, where small updates are rounded away. {ADVICE}",
            stacklevel=6,
        )


def unprotected(nodes: list[Node], params: Mapping[Path, Any]) -> list[Path]:
    """Those of `params` that the optimizer with this state trains without a rounding wrapper."""
    narrow = [path for path, leaf in params.items() if is_narrow(leaf)]
    roundings = [node for node in walk(nodes) if node.rank is Rank.ROUNDING]
    has_partition = any(node.is_a(optax.PartitionState) for node in walk(nodes))
    if not has_partition and not any(node.is_masked for node in roundings):
        return [] if roundings else narrow
    # Only its moments show where in a partition a leaf is trained. A frozen one has none.
    trained = {
        path
        for node, path, _ in moments_in(nodes)
        if has_partition or node.is_masked
        if not any(outer.rank is Rank.ROUNDING for outer in node.outer)
    }
    return [path for path in narrow if not trained.isdisjoint(endings(path))]


def moments_in(nodes: list[Node]) -> Iterator[tuple[Node, Path, Path]]:
    """Each moment of the gradients: its state, its parameter's path and its own."""
    for node in walk(nodes):
        for field in node.kind.moments:
            if field in node.kind.mirrors and field in node.fields and field != "params":
                for path, _ in arrays_in(node.fields[field]):
                    yield node, path, (*node.place, field, *path)


def endings(path: Path) -> list[Path]:
    """The path and all that it ends with. A model may lie anywhere in the tree that holds it."""
    return [path[start:] for start in range(len(path) + 1)]
