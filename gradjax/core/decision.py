"""What became of one call's gradients: they were applied, kept for later or dropped.

A wrapper decides once, and writes the decision into its state. Whatever has to follow it, such as
batch statistics, the guard's counters and `metrics`, reads it from there with `decision_of`. So it
arrives through any optax wrapper that lies between them.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gradjax.core.numerics import LARGEST_COUNT
from gradjax.core.states import Node, outermost, read, walk
from gradjax.core.trees import Tree


class Decision(NamedTuple):
    """The decision on the last call. Each field is an array, or NumPy where it is a constant.

    Attributes:
        dropped: Whether the gradients were thrown away.
        kept: Whether they wait for a later update.
        overflowed: Whether it was a guard that dropped them.
        after_spike: Whether the last batch that was judged for spikes was dropped. Unlike
            `dropped`, it lasts while the calls of the next batch are kept.
        drops: How many calls one wrapper has dropped so far.
        inner_may_drop: False if the wrapper knows that nothing inside it dropped this call.
    """

    dropped: Any = np.False_
    kept: Any = np.False_
    overflowed: Any = np.False_
    after_spike: Any = np.False_
    drops: Any = None
    inner_may_drop: Any = np.True_

    @property
    def applied(self) -> Any:
        """Whether the optimizer took a step."""
        return ~self.dropped & ~self.kept

    def around(self, inner: "Decision") -> "Decision":
        """A wrapper's decision together with those inside it, which count if it let the call in."""
        return self._replace(
            dropped=self.dropped | (self.applied & self.inner_may_drop & inner.dropped),
            kept=self.kept | (self.applied & inner.kept),
            overflowed=self.overflowed | (self.applied & inner.overflowed),
            after_spike=self.after_spike | inner.after_spike,
        )

    def beside(self, other: "Decision") -> "Decision":
        """The decisions of two parts of a chain or a partition. A drop in either one counts."""
        dropped = self.dropped | other.dropped
        return Decision(
            dropped=dropped,
            kept=~dropped & (self.kept | other.kept),
            overflowed=self.overflowed | other.overflowed,
            after_spike=self.after_spike | other.after_spike,
        )


def decision_of(state: Tree, before: Tree = None) -> Decision:
    """The decision that a state of any shape has recorded.

    An optax wrapper may hold back the state inside it, whose flags then tell of an earlier call.
    Given the state from `before` the call, a drop counts only if it is new.
    """
    earlier = {node.place: node for node in walk(read(before)) if node.kind.decision}

    def of_node(node: Node) -> Decision:
        own = _own(node)
        if own.drops is not None and node.place in earlier:
            # A counter that has reached its limit no longer tells, and the flag has to do.
            is_new = (own.drops != _own(earlier[node.place]).drops) | (own.drops == LARGEST_COUNT)
            own = own._replace(dropped=own.dropped & is_new, overflowed=own.overflowed & is_new)
        return own.around(of_chain(node.inside))

    def of_chain(nodes: Iterable[Node]) -> Decision:
        deciders = outermost(nodes, lambda node: node.kind.decision)
        return functools.reduce(Decision.beside, map(of_node, deciders), Decision())

    return of_chain([state] if isinstance(state, Node) else read(state))


def _own(node: Node) -> Decision:
    return node.kind.decision(node.state) if node.kind.decision else Decision()
