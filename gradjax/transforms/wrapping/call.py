"""One call of an optimizer, on its way through the wrappers around it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradjax.core.numerics import multiply
from gradjax.core.sharding import types
from gradjax.core.trees import (
    Leaves,
    Path,
    Tree,
    apply_updates,
    map_gradients,
    map_named,
    named_leaves,
)
from gradjax.transforms.wrapping.branching import Shapes, conform, select


class Output(NamedTuple):
    """What the caller wants back. It is worked out inside the branch that takes the step.

    Attributes:
        of_step: Turns the optimizer's updates into the result.
        without_step: The result if the optimizer does not run.
        given_grads: If set, the updates get the dtypes that the optimizer gives these gradients.
    """

    of_step: Callable[[Tree], Tree]
    without_step: Callable[[Shapes], Tree]
    given_grads: Tree = None

    @classmethod
    def updates(cls, grads: Tree) -> "Output":
        """The updates, as optax returns them. Without a step they are zeros."""
        return cls(lambda updates: updates, lambda shapes: _zero_updates(grads, shapes()), grads)

    @classmethod
    def new_params(cls, params: Tree) -> "Output":
        """The parameters after the step. Adding the updates in the branch saves storing them."""

        def applied(updates: Tree) -> Tree:
            return conform(apply_updates(params, updates), params, "params")

        return cls(applied, lambda _: params)


class Steps(NamedTuple):
    """The calls that some gradients come from, by their numbers among all that the guard has seen.

    The three differ only for a gathered batch. Without a guard they are 0.

    Attributes:
        largest: The call that added the most to the gradients.
    """

    first: Any = 0
    last: Any = 0
    largest: Any = 0


class BatchFacts(NamedTuple):
    """What a wrapper that gathers calls tells those inside it. `None` stands for 1.

    Attributes:
        multiplier: The factor that it will apply to the updates.
        shortfall: How many times larger the batch would have been, had it not been flushed.
    """

    multiplier: Array | None = None
    shortfall: Array | None = None

    def times(self, other: "BatchFacts") -> "BatchFacts":
        """The facts of two nested batches together."""
        pairs = zip(self, other, strict=True)
        return BatchFacts(*(a if b is None else b if a is None else a * b for a, b in pairs))


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of `update`, and what the wrappers so far have made of them.

    Attributes:
        proceeds: Whether every wrapper so far lets the call through. A wrapper never branches on
            its own decision. It adds it here, and the optimizer runs in one branch on the result.
        fp8_state: What came with the gradients. It must be finite too, but counts in no norm.
        traces: If the call is passed on twice, the optimizer's traces, for both to share.
    """

    grads: Tree
    params: Tree
    extra_args: dict[str, Any]
    output: Output
    proceeds: Any = np.True_
    steps: Steps = dataclasses.field(default_factory=Steps)
    fp8_state: Leaves = dataclasses.field(default_factory=dict)
    batch: BatchFacts = dataclasses.field(default_factory=BatchFacts)
    traces: dict[Any, Callable[[], Any]] | None = None

    @property
    def is_conditional(self) -> bool:
        """Whether any wrapper so far can stop the call."""
        return isinstance(self.proceeds, Array)

    def replace(self, **changes: Any) -> "Call":
        """The call with some fields changed."""
        return dataclasses.replace(self, **changes)

    def changing(self, change: Callable[[Path, Array], Array]) -> "Call":
        """The call, with updates that go through `change` before they become its output."""

        def of_step(updates: Tree) -> Tree:
            return self.output.of_step(map_gradients(change, updates))

        return self.replace(output=self.output._replace(of_step=of_step))

    def of_batch(self, facts: BatchFacts) -> "Call":
        """The call, for a batch with these facts."""
        call = self.replace(batch=self.batch.times(facts))
        factor = facts.multiplier
        return call if factor is None else call.changing(lambda _, x: multiply(x, factor))

    def only_if(self, condition: Array) -> "Call":
        """The call, stopped unless `condition` holds."""
        return self.replace(proceeds=jnp.logical_and(self.proceeds, condition))

    def if_it_arrived(self, new: Tree, old: Tree) -> Tree:
        """A wrapper's new state, or its old one if a wrapper further out stopped the call."""
        return select(self.proceeds, new, old) if self.is_conditional else new


def _zero_updates(grads: Tree, shapes: Tree) -> Tree:
    """Zeros in the dtypes that a step would have given, split over devices as the gradients are."""
    given = dict(named_leaves(grads))

    def zeros(path: Path, shape: jax.ShapeDtypeStruct) -> Any:
        like = given.get(path)
        if shape.dtype == jax.dtypes.float0:
            return like
        # An optimizer such as DP-SGD takes one gradient for each example.
        if like is None or jnp.shape(like) != shape.shape:
            return jnp.zeros_like(shape)
        return types.zeros_like(like, shape.dtype)

    return map_named(zeros, shapes)
