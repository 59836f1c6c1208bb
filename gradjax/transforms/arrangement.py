"""Refusing an optimizer whose transforms are arranged so as to give wrong numbers."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from gradjax.core import checks, jaxprs
from gradjax.core.jaxprs import NO_MARKS, Marks, Scope, follow, is_in_a_loop, joined
from gradjax.core.optax_states import normalized_leaves
from gradjax.core.registry import is_from_optax
from gradjax.core.states import Node, read, walk
from gradjax.core.trees import Tree, gradients, is_inexact, name_of, with_leaves
from gradjax.transforms.noise.estimate import NoiseScaleState
from gradjax.transforms.rate_factor import RateFactorState

# The options of gradjax's transforms that may be a function of the gradients.
_OPTIONS_BY_LEAF = ("exclude", "groups", "kinds", "stacked", "weights")
# The combinators that can hide a wrapper, by a field of their states.
_COMBINATORS = {
    "mini_step": "optax.MultiSteps",
    "inner_states": "optax.partition",
    "hyperparams": "optax.inject_hyperparams",
    "adascale_gain": "gradjax.adascale",
    "notfinite_count": "optax.apply_if_finite",
}
_REQUIRED_ARGUMENTS = {"accumulate": ", every", "adaptive_batch": ", max_every=..."}
_SUMS = {"add", "sub"}
_KEEP_THE_SIZE = {*_SUMS, "convert_element_type", "copy", "neg", "stop_gradient"}


def check_optimizer(state: Tree) -> None:
    """Raises if a part of the optimizer with this state stands where it cannot work."""
    nodes = list(walk(read(state)))
    for node in nodes:
        if node.kind.wrapper and isinstance(node.source, node.kind.cls):
            raise ValueError(_hidden_wrapper(node))
    for index, node in enumerate(nodes):
        if node.is_a(NoiseScaleState):
            _check_tracker(node, nodes[:index])
        if node.is_a(optax.InjectStatefulHyperparamsState):
            _check_injected(node)
        if node.is_a(RateFactorState):
            _check_rate_factor(node, nodes[:index], nodes[index:])


def _hidden_wrapper(node: Node) -> str:
    """The error for a wrapper inside the optimizer, with the line that moves it out."""
    wrapper = node.kind.wrapper
    around = [_COMBINATORS[f] for outer in node.outer for f in _COMBINATORS if f in outer.fields]
    if node.path and node.path[0].isdecimal():
        around.insert(0, "optax.chain")
    optimizer = f"{around[0]}(...)" if around else "optimizer"
    advice = ""
    last = "gradjax.adopt(fresh_state, saved_state) opens the checkpoints of the old arrangement."
    if "optax.MultiSteps" in around:
        advice = " Let gradjax.accumulate take the place of optax.MultiSteps."
        is_accumulator = node.kind.stage == "accumulator"
        optimizer = "optimizer" if is_accumulator else "gradjax.accumulate(optimizer, every)"
    if node.kind.stage == "guard":
        last += " A gradjax.TrainState has its own guard, so with one, just leave this one out."
    return (
        f"{wrapper} is hidden inside {around[-1] if around else 'another transform'}. A wrapper "
        "must see the gradients before any transform changes them, and decide about the whole "
        f"step.{advice} Move it out, and put everything else inside it:\n"
        f"    tx = gradjax.{wrapper}({optimizer}{_REQUIRED_ARGUMENTS.get(str(wrapper), '')})\n"
        f"{last}"
    )


def _check_tracker(tracker: Node, earlier: list[Node]) -> None:
    if any(outer.is_a(optax.MultiStepsState) for outer in tracker.outer):
        raise ValueError(
            "The noise scale is tracked inside optax.MultiSteps, which would show it only the "
            "last call of each batch. In place of optax.MultiSteps(optimizer, every), write:\n"
            "    tx = gradjax.accumulate(optimizer, every)"
        )
    if tracker.state.noise_previous is None:
        return
    for node in earlier:
        comes_before = node not in tracker.outer and not _have_other_masks(node, tracker)
        if comes_before and _is_clip_or_optimizer(node):
            raise ValueError(
                f"The clip or optimizer whose state is at '{name_of(node.path)}' changes the "
                "gradients before consecutive=True compares them. Put track_noise_scale first in "
                "the chain. adascale tracks the noise itself, so inside it leave the tracker out."
            )


def _check_rate_factor(factor: Node, earlier: list[Node], later: list[Node]) -> None:
    if any(normalized_leaves(node) and not _have_other_masks(node, factor) for node in later):
        raise ValueError(
            "rate_factor stands before an optimizer that normalizes its steps, and so would not "
            "change them. Put it at the end of the chain."
        )
    for node in earlier:
        is_before = node not in factor.outer and not _have_other_masks(node, factor)
        if is_before and node.is_a(RateFactorState):
            raise ValueError(
                "rate_factor stands twice in the chain, so a rollback would lower the rate twice. "
                "Keep only the last one."
            )
        if is_before and node.is_a((optax.contrib.ScheduleFreeState, optax.LookaheadState)):
            raise ValueError(
                "rate_factor stands after an optimizer that tracks its own iterates, whose updates "
                "must be applied as they are. Put it at the end of the optimizer that "
                "optax.contrib.schedule_free or optax.lookahead wraps."
            )


def _have_other_masks(first: Node, second: Node) -> bool:
    """Whether each has a mask that the other has not, as two groups of a partition do."""
    ours = {outer for outer in first.outer if outer.is_a(optax.MaskedState)}
    theirs = {outer for outer in second.outer if outer.is_a(optax.MaskedState)}
    return bool(ours - theirs and theirs - ours)


def _is_clip_or_optimizer(node: Node) -> bool:
    """Recognises a norm clip or an optimizer with moments. optax's own clips have no state."""
    if node.kind.keeps_gradients:
        return False
    if not is_from_optax(type(node.source)):
        return bool(node.kind.cls) and "grad_norm" in node.kind.metrics(node.state)
    own = jax.tree.leaves([x for name, x in node.fields.items() if name not in node.kind.holders])
    return bool(node.kind.param_shaped) or any(is_inexact(x) and np.ndim(x) for x in own)


def _check_injected(node: Node) -> None:
    for name in _OPTIONS_BY_LEAF:
        if name in (node.state.hyperparams_states or {}):
            raise ValueError(
                f"optax.inject_hyperparams calls the function {name}= as a schedule, on the count "
                f"of steps. It must get the gradients instead: add static_args='{name}'."
            )


def unless_it_tracks_iterates(update: Callable[..., Any], grads: Tree, params: Tree) -> Any:
    """`update(grads, params)`, unless its trace shows that the updates must not be multiplied.

    COCOB and Mechanic return `their next iterate - params`, and an average of the weights reads
    `params + updates`. What they have in common is a sum of a parameter and something that depends
    on the gradients. Weight decay has no such sum, because it first multiplies the parameter.
    Under `jit`, `update` is traced only once.
    """
    leaves = gradients(grads), gradients(params)

    def of_arrays(grad_arrays: list[Any], weights: list[Any]) -> Any:
        traced_grads = with_leaves(grads, dict(zip(leaves[0], grad_arrays, strict=True)))
        return update(traced_grads, with_leaves(params, dict(zip(leaves[1], weights, strict=True))))

    arrays = [list(own.values()) for own in leaves]
    jitted = jax.jit(of_arrays, inline=True)
    jaxpr = jitted.trace(*arrays).jaxpr.jaxpr
    # What the function closes over may come first among the inputs.
    marks: list[Marks] = [frozenset({"gradient"})] * len(arrays[0])
    marks += [frozenset({"weight"})] * len(arrays[1])
    follow(jaxpr, [NO_MARKS] * (len(jaxpr.invars) - len(marks)) + marks, _refuse_their_sum)
    return jitted(*arrays) if any(map(checks.is_traced, arrays[0])) else update(grads, params)


def _refuse_their_sum(equation: Any, operands: list[Marks], scope: Scope) -> Marks:
    """Follows what depends on a gradient, and what is a weight that no factor has changed."""
    name, marks = jaxprs.name_of(equation), joined(operands)
    # In a loop the marks of several values run together, so a sum there proves nothing.
    if name in _SUMS and marks == {"gradient", "weight"} and not is_in_a_loop(scope):
        raise ValueError(
            "The optimizer adds its step to the parameters itself, as one does that tracks its "
            "own iterates or an average of the weights. adaptive_batch would then multiply its "
            "updates, so the parameters would not arrive where it expects them. Pass power=0 and "
            "no lr_multiplier to adaptive_batch, or keep the average outside the optimizer."
        )
    return marks if name in _KEEP_THE_SIZE else marks - {"weight"}
