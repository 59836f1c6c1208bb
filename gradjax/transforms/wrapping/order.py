"""Warnings for parts that stand in the wrong place of a chain, as far as its state shows."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator

from gradjax.core.states import Node, read, walk
from gradjax.core.trees import Tree

_IS_INSIDE_A_WRAPPER = contextvars.ContextVar("gradjax_is_inside_a_wrapper", default=False)


@contextlib.contextmanager
def inside_a_wrapper() -> Iterator[None]:
    """While a wrapper builds its state, those inside it leave the warnings to it."""
    token = _IS_INSIDE_A_WRAPPER.set(True)
    try:
        yield
    finally:
        _IS_INSIDE_A_WRAPPER.reset(token)


def is_inside_a_wrapper() -> bool:
    """Whether a wrapper is building its state around the caller's."""
    return _IS_INSIDE_A_WRAPPER.get()


def warn_of_misplaced_parts(state: Tree) -> None:
    """Warns once of each arrangement that runs without an error and gives wrong numbers."""
    if not _IS_INSIDE_A_WRAPPER.get():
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
