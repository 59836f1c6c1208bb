"""Transforms that wrap an optimizer and decide whether it runs.

A wrapper measures the gradients, adds its decision to the call and passes the call on. Wrappers
that sit directly inside each other run one after the other, and only the optimizer at the bottom
runs in a branch. A wrapper that an optax combinator hides gives the same results, but has a branch
of its own, and its updates are stored.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import optax

from gradjax.core import checks
from gradjax.core.norms.measurement import Measurement
from gradjax.core.norms.rows import Rows, whole_leaves
from gradjax.core.numerics import widen
from gradjax.core.sharding.layout import Layout
from gradjax.core.states import read, walk
from gradjax.core.trees import Path, Tree, differentiated, gradients, map_gradients, named_leaves
from gradjax.transforms.wrapping import context, order
from gradjax.transforms.wrapping.branching import branch, conform
from gradjax.transforms.wrapping.call import Call, Output
from gradjax.transforms.wrapping.parcels import Parcel, with_parcels


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapper(abc.ABC):
    """The settings and the rule of one wrapper. Its state has the field `inner_state`."""

    tx: optax.GradientTransformation
    layout: Layout

    def __post_init__(self) -> None:
        checks.transformation(self.tx)

    def __deepcopy__(self, memo: Any) -> Self:
        # A copy of a train state must keep an equal `tx`, as it does with optax's functions.
        return self

    @abc.abstractmethod
    def start(self, params: Tree) -> Tree:
        """The state before the first call."""

    @abc.abstractmethod
    def run(self, call: Call, state: Any) -> tuple[Tree, Any]:
        """The call's output and the new state. It must use `pass_on` for the inner transform."""

    def init(self, params: Tree) -> Tree:
        """The `init` of optax."""
        return order.checked_start(self.start, params)

    def update(
        self, updates: Tree, state: Tree, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Tree]:
        """The `update` of optax."""
        call = Call(updates, params, extra_args, Output.updates(updates))
        if not isinstance(state, Parcel):
            return self.run(call, state)
        call = call.replace(extra_args=state.extra_args | extra_args, batch=state.batch)
        updates, new_state = self.run(call, state.state)
        return updates, state._replace(state=new_state)

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        """The wrapper as users get it."""
        return optax.GradientTransformationExtraArgs(self.init, self.update)

    def measure(self, call: Call, state: Any) -> Measurement:
        """Reads the gradients once, in as much detail as the transforms inside will need."""
        rows = self.rows_wanted(call.grads, state, self.layout)
        return context.measure(call.grads, self.layout, rows).with_norm()

    def rows_wanted(self, grads: Tree, state: Any, outer: Layout) -> Mapping[Path, Rows] | None:
        """The rows in which this wrapper's input should be measured, or `None` for the total."""
        return self.rows_wanted_inside(grads, state.inner_state, outer)

    def rows_wanted_inside(
        self, grads: Tree, inner_state: Tree, outer: Layout
    ) -> Mapping[Path, Rows] | None:
        """The same for the input of `tx`. A wrong guess costs a second read, and nothing else."""
        inner = wrapper_in(self.tx)
        if inner is not None:
            return inner.rows_wanted(grads, inner_state, self.layout_within(outer))
        return whole_leaves(gradients(grads)) if _reads_each_leaf(inner_state) else None

    def layout_within(self, outer: Layout) -> Layout:
        """This wrapper's layout, or else that of the wrappers around it."""
        return context.layout_for(self.layout if self.layout.is_given else outer)

    def pass_on(
        self, call: Call, inner_state: Tree, measured: Measurement | None
    ) -> tuple[Tree, Tree]:
        """Hands the call to `tx`. Returns its output, and the new state of `tx`."""
        with context.sharing(self.layout, measured):
            return run_transform(self.tx, call, inner_state)


def wrapper_in(tx: Any) -> Wrapper | None:
    """The wrapper whose `transformation` this is, if any."""
    owner = getattr(tx.update, "__self__", None)
    takes_extra_args = isinstance(tx, optax.GradientTransformationExtraArgs)
    return owner if isinstance(owner, Wrapper) and takes_extra_args else None


def with_extra_args(tx: Any) -> optax.GradientTransformationExtraArgs:
    """`optax.with_extra_args_support`, which would drop the arguments that `MultiSteps` takes."""
    if isinstance(getattr(tx.update, "__self__", None), optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(tx.init, tx.update)
    return optax.with_extra_args_support(tx)


def run_transform(tx: Any, call: Call, state: Tree) -> tuple[Tree, Tree]:
    """Runs any transform on a call. Returns the call's output, and the transform's new state."""
    wrapper = wrapper_in(tx)
    if wrapper is not None:
        return wrapper.run(call, state)
    return run_optimizer(with_parcels(with_extra_args(tx).update, call.batch), call, state)


def run_optimizer(update: Callable[..., Any], call: Call, state: Tree) -> tuple[Tree, Tree]:
    """The same for an `update` function, which runs in the one branch on all decisions so far."""
    if not call.is_conditional:
        updates, state = update(call.grads, state, call.params, **call.extra_args)
        return call.output.of_step(updates), state

    def optimized() -> tuple[Tree, Tree]:
        grads = as_wide_as(call.params, call.grads)
        # Widened gradients may meet narrow moments, which strict promotion would refuse.
        with context.widening(call.grads, grads), jax.numpy_dtype_promotion("standard"):
            updates, new_state = update(grads, state, call.params, **call.extra_args)
        return _in_plain_dtypes(updates, update, call, state), new_state

    run: Callable[[], tuple[Tree, Tree]] = optimized
    if call.traces is not None:
        run = call.traces.setdefault((id(call.grads), id(state)), jax.jit(optimized, inline=True))

    def step() -> tuple[Tree, Tree]:
        updates, new_state = run()
        return call.output.of_step(updates), conform(new_state, state, "The state of tx")

    return branch(
        call.proceeds, step, lambda shapes: (call.output.without_step(lambda: shapes()[0]), state)
    )


def as_wide_as(params: Tree, grads: Tree) -> Tree:
    """The gradients in at least float32 wherever their parameters are.

    optax's optimizers square a gradient in its own dtype. In fp16 a finite 300 would pass the
    guard and leave Adam's second moment infinite for good.
    """
    weights = gradients(differentiated(params))
    wide = {path for path, weight in weights.items() if weight.dtype.itemsize >= 4}
    return map_gradients(lambda path, leaf: widen(leaf) if path in wide else leaf, grads)


def _in_plain_dtypes(updates: Tree, update: Any, call: Call, state: Tree) -> Tree:
    """The updates in the dtypes that the optimizer would have given them without a wrapper."""
    given = call.output.given_grads
    if all(leaf.dtype.itemsize >= 4 for leaf in gradients(given).values()):
        return updates
    shapes = jax.eval_shape(lambda: update(given, state, call.params, **call.extra_args)[0])
    dtypes = {path: shape.dtype for path, shape in named_leaves(shapes) if shape is not None}
    return map_gradients(lambda path, leaf: leaf.astype(dtypes.get(path, leaf.dtype)), updates)


def _reads_each_leaf(state: Tree) -> bool:
    """Whether a transform in `state` needs each leaf's norm, or the norm of only some leaves."""
    for node in walk(read(state)):
        if node.kind.reads_each_leaf and node.kind.reads_each_leaf(node.state):
            return True
        if node.kind.cls and node.is_masked and "grad_norm" in node.kind.metrics(node.state):
            return True
    return False
