"""Warnings for parts that stand in the wrong place of a chain, as far as its state shows."""

import contextvars
import warnings
from collections.abc import Callable

import jax
import numpy as np

from gradjax.core.registry import Flow, is_from_optax
from gradjax.core.states import Node, followers, read, walk
from gradjax.core.trees import Tree, is_inexact

_DEPTH = contextvars.ContextVar("gradjax_depth_of_wrappers", default=0)


def depth() -> int:
    """How many wrappers, one inside the other, are now building their states."""
    return _DEPTH.get()


def checked_start(start: Callable[[Tree], Tree], params: Tree) -> Tree:
    """Builds a wrapper's state, and warns once of each arrangement in it that gives wrong numbers.

    The wrappers inside it leave the warnings to the outermost one.
    """
    token = _DEPTH.set(depth() + 1)
    try:
        state = start(params)
    finally:
        _DEPTH.reset(token)
    if not depth():
        complaints = (
            harmful_order(node) or _optimizer_outside(node) or node.kind.warning(node)
            for node in walk(read(state))
        )
        for text in dict.fromkeys(filter(None, complaints)):
            warnings.warn(text, stacklevel=3)
    return state


def harmful_order(node: Node) -> str | None:
    """The complaint about a wrapper that stands inside one of a later rank."""
    own = node.kind.order
    for outer in filter(None, (around.kind.order for around in node.outer)):
        if own and own.rank < outer.rank and own.rank not in outer.may_wrap:
            return stands_inside(own.name, outer.name, own.harm)
    return None


def stands_inside(inner: str, outer: str, harm: str) -> str:
    """The words of such a complaint, for two wrappers with these names."""
    return (
        f"The wrappers are in a harmful order: {inner} stands inside {outer}. "
        f"{harm} Put {inner} outside {outer}."
    )


def changer_before(node: Node) -> Node | None:
    """A norm clip or an optimizer through which the gradients pass before they reach this node.

    optax's own clips have no state, and so cannot be told from `optax.identity`.
    """
    way_in = {*node.outer, node}
    for other in walk(node.outer[:1]):
        if way_in.isdisjoint(followers(other)) or other.may_be_apart_from(node):
            continue
        is_clip = other.kind.flow is Flow.CHANGES and "grad_norm" in other.kind.metrics(other.state)
        if is_clip or _has_moments(other):
            return other
    return None


def _optimizer_outside(node: Node) -> str | None:
    """A wrapper that holds a call back gives zero updates, on which an optimizer still moves."""
    if not node.kind.decision or not node.kind.order:
        return None
    later = [other for other in walk(followers(node)) if not other.may_be_apart_from(node)]
    follows = any(map(_has_moments, later))
    # Such as optax.contrib.schedule_free. SAM's inner optimizer for the ascent takes no step.
    wraps = any(outer.kind.copies and not outer.kind.apart for outer in node.outer)
    if not follows and not wraps:
        return None
    name = node.kind.order.name
    relation = f"follows {name} in an optax.chain" if follows else f"wraps {name}"
    return (
        f"An optimizer {relation}. It will take a step on every call, with zero gradients on one "
        f"that is kept or dropped. Put the optimizer inside {name}."
    )


def _has_moments(node: Node) -> bool:
    """Whether it is one of optax's optimizers, and remembers gradients or iterates."""
    kind = node.kind
    if kind.flow is not Flow.CHANGES or not is_from_optax(type(node.source)):
        return False
    own = jax.tree.leaves([x for name, x in node.fields.items() if name not in kind.holders])
    return bool(kind.mirrors and kind.moments) or any(is_inexact(x) and np.ndim(x) for x in own)
