"""Warnings for parts that stand in the wrong place of a chain, as far as its state shows."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator

from gradjax.core.states import Node, read, walk
from gradjax.core.trees import Tree

_DEPTH = contextvars.ContextVar("gradjax_depth_of_wrappers", default=0)


@contextlib.contextmanager
def inside_a_wrapper() -> Iterator[None]:
    """While a wrapper builds its state, those inside it leave the warnings to it."""
    token = _DEPTH.set(depth() + 1)
    try:
        yield
    finally:
        _DEPTH.reset(token)


def depth() -> int:
    """How many wrappers, one inside the other, are now building their states."""
    return _DEPTH.get()


def warn_of_misplaced_parts(state: Tree) -> None:
    """Warns once of each arrangement that runs without an error and gives wrong numbers."""
    if not depth():
        for text in dict.fromkeys(filter(None, map(_complaint, walk(read(state))))):
            warnings.warn(text, stacklevel=3)


def _complaint(node: Node) -> str | None:
    own = node.kind.order
    for outer in filter(None, (around.kind.order for around in node.outer)):
        if own and own.rank < outer.rank and own.rank not in outer.may_wrap:
            return (
                f"The wrappers are in a harmful order: {own.name} stands inside {outer.name}. "
                f"{own.harm} Put {own.name} outside {outer.name}."
            )
    return node.kind.warning(node)
