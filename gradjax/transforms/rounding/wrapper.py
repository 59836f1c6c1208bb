"""What both wrappers for 16-bit parameters do: run the optimizer in float32, and round its step."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from gradjax.core.numerics import divide, widen
from gradjax.core.registry import Flow, Order, Rank
from gradjax.core.states import Node, followers
from gradjax.core.trees import Leaves, Tree, gradients, with_leaves
from gradjax.transforms.rounding.unprotected import is_narrow
from gradjax.transforms.wrapping import context
from gradjax.transforms.wrapping.call import BatchFacts, Call
from gradjax.transforms.wrapping.parcels import with_parcels
from gradjax.transforms.wrapping.wrapper import Wrapper, as_wide_as, run_optimizer, with_extra_args

_UNLESS_APART = (
    "If their two masks share no parameter, no harm is done, and optax.partition says so without "
    "this warning."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Rounding(Wrapper):
    """A wrapper whose updates lead from each 16-bit parameter exactly to its next value."""

    @abc.abstractmethod
    def widened(self, params: Tree, state: Any) -> Leaves:
        """The 16-bit parameters as `tx` is to see them."""

    @abc.abstractmethod
    def rounded(self, exact: Leaves, params: Tree, state: Any) -> tuple[Leaves, Any]:
        """The next values of the 16-bit parameters, still in float32, and the new state."""

    def inner_step(self, update: Callable[[Tree], Any], params: Tree, state: Any) -> Any:
        """The updates and the new state of `tx`, which `update` gives for a state of it."""
        return update(state.inner_state)

    def start_inner(self, params: Tree) -> Tree:
        """The state of `tx` for the parameters in float32."""
        narrow = narrow_leaves(params)
        return self.tx.init(with_leaves(params, {path: widen(x) for path, x in narrow.items()}))

    def run(self, call: Call, state: Any) -> tuple[Tree, Any]:
        """Takes the step, with all its casts, inside the branch of the wrappers further out."""
        if call.params is None and gradients(call.grads):
            raise ValueError(
                "master_weights and stochastic_rounding need the parameters: call "
                "tx.update(grads, state, params)."
            )
        return run_optimizer(functools.partial(self._step, call.batch), call, state)

    def _step(
        self, batch: BatchFacts, grads: Tree, state: Any, params: Tree, **extra_args: Any
    ) -> tuple[Tree, Any]:
        narrow = narrow_leaves(params)
        before = self.widened(params, state)
        wide_params = with_leaves(params, before)
        wide_grads = as_wide_as(wide_params, grads)
        update = with_parcels(with_extra_args(self.tx).update, batch)
        with context.widening(grads, wide_grads):
            updates, inner_state = self.inner_step(
                lambda inner: update(wide_grads, inner, wide_params, **extra_args), params, state
            )

        steps = {path: step for path, step in gradients(updates).items() if path in narrow}
        multiplier = batch.multiplier
        if multiplier is not None:
            steps = {path: multiplier * step for path, step in steps.items()}
        exact = {path: before[path] + widen(step) for path, step in steps.items()}
        after, state = self.rounded(exact, params, state._replace(inner_state=inner_state))

        def change(new: Array, old: Array) -> Array:
            # An infinite parameter that stays as it is must not turn into NaN.
            difference = jnp.where(new == old, 0.0, new - old)
            # The multiplier is in it already, and `adaptive_batch` is yet to apply it.
            return difference if multiplier is None else difference * divide(1.0, multiplier)

        changes = {path: change(new, widen(narrow[path])) for path, new in after.items()}
        return with_leaves(updates, changes), state


def narrow_leaves(params: Tree) -> Leaves:
    """The 16-bit parameters, by path."""
    return {path: leaf for path, leaf in gradients(params).items() if is_narrow(leaf)}


def facts_of_a_rounding(name: str) -> dict[str, Any]:
    """What both wrappers declare."""

    def warning(node: Node) -> str | None:
        changers = [other for other in followers(node) if other.kind.flow is not Flow.PASSES]
        around = [outer for outer in node.outer if not _leaves_updates_alone(outer)]
        if not changers and not around:
            return None
        place = "/".join((changers or around)[0].place)
        relation = "follows" if changers else "wraps"
        text = (
            f"The transform whose state is at '{place}' {relation} {name}. It works on updates "
            "that are already rounded, and any factor makes the weights freeze or move too far. "
            "Put schedules, weight decay, inject_hyperparams and apply_if_finite inside: "
            f"gradjax.{name}(optax.chain(...))."
        )
        may_be_apart = changers and changers[0].may_be_apart_from(node)
        return f"{text} {_UNLESS_APART}" if may_be_apart else text

    order = Order(Rank.ROUNDING, name, may_wrap=tuple(Rank))
    return {"inner": ("inner_state",), "order": order, "flow": Flow.WRAPS, "warning": warning}


def _leaves_updates_alone(node: Node) -> bool:
    is_container = node.is_a((optax.MaskedState, optax.PartitionState)) or node.kind.cls is None
    return bool(node.rank) or is_container
