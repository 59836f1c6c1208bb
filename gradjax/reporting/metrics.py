"""Collecting what the parts of a state say about themselves."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradjax.core import checks
from gradjax.core.decision import decision_of
from gradjax.core.registry import Flow, Rank, is_from_optax
from gradjax.core.sharding.types import on_host
from gradjax.core.states import Node, input_norm, read, receivers, walk
from gradjax.core.trees import Tree, name_of


def metrics(state: Tree) -> dict[str, Array]:
    """The figures of the last step, from everything in `state` that tracks one.

    The keys depend only on the state's structure, so they are the same at every step and under
    `jit`. Where two parts use one key, the outermost or first keeps it and the other gets its
    path as a prefix. A dict of states gives the keys of each under `<name>/` too. A transform
    keeps its old figures on a call that does not reach it.

    Outside `jit`, the figures of `track_layers` come to the host in one transfer, as NumPy scalars.
    That waits for the step, but is far cheaper than returning hundreds of arrays from it.

    Args:
        state: A `TrainState`, an optax state, an `nnx.Optimizer`, a `LossScale` or a tree of them.
            It may also be an `nnx.State`, or a checkpoint that was restored as plain dicts.
            Those do not show a clip's options, so its `grad_norm` is taken for a Euclidean norm,
            and is left out if a wrapper further out reports that.

    Examples:
        >>> tx = gradjax.skip_nonfinite(gradjax.clip_by_global_norm(1.0))
        >>> _, state = tx.update(jnp.array([0.0, 4.0]), tx.init(jnp.zeros(2)))
        >>> metrics = gradjax.metrics(state)
        >>> sorted(metrics)
        ['clip_factor', 'diverged', 'dropped', 'grad_norm', 'skipped', 'skipped_steps']
        >>> float(metrics["clip_factor"])
        0.25
    """
    nodes = read(state)
    figures = [(node, values) for node, values in _figures(nodes) if values]
    if not figures:
        checks.has_arrays("state", state)
    found = _keyed(figures, depth=0)
    if isinstance(state, Mapping) and not nodes[0].place and nodes[0].kind.cls is None:
        for name in dict.fromkeys(node.place[0] for node, _ in figures):
            own = [(node, values) for node, values in figures if node.place[0] == name]
            found = {f"{name}/{key}": x for key, x in _keyed(own, depth=1).items()} | found
    return found


def _keyed(figures: list[tuple[Node, dict[str, Any]]], depth: int) -> dict[str, Any]:
    """All figures in one dict. A path in a key leaves out its first `depth` names."""
    found: dict[str, Any] = {}
    for node, values in figures:
        place = node.place[depth:]
        for key, value in values.items():
            if not key.endswith("/"):
                found["/".join((*place, key)) if key in found else key] = value
            elif place or not depth:
                found[key + name_of(place)] = value
    return found


def _figures(nodes: list[Node]) -> Iterator[tuple[Node, dict[str, Any]]]:
    """Each state's own figures. A key that ends with a slash is to go on with the state's path."""
    # The states that receive the very gradients whose norm a wrapper has reported.
    repeats: list[Node] = []
    for node in walk(nodes):
        if node.kind.cls is None or (is_from_optax(node.kind.cls) and not node.kind.decision):
            continue
        values = node.kind.metrics(node.state)
        if "grad_norm" in values and node.kind.flow is Flow.WRAPS:
            # A released key stays, and behind one of optax's wrappers a repeat has always had one.
            repeats += itertools.takewhile(
                lambda inner: inner.kind.cls and not is_from_optax(inner.kind.cls),
                receivers(node.inside),
            )
        if node in repeats and node.kind.plain_norm:
            values.pop("grad_norm", None)
        if node.kind.decision and not any(outer.kind.decision for outer in node.outer):
            values |= _of_all_inside(node)
        # A copy outlives the donation of the state.
        yield node, {key: jnp.array(value) for key, value in values.items()} | _by_group(node)


def _of_all_inside(outermost: Node) -> dict[str, Any]:
    """The figures that do not depend on how the wrappers in the outermost one are nested."""
    decision = decision_of(outermost)
    values = {"dropped": decision.dropped}
    batch_norms: list[Any] = []
    for node in walk([outermost]):
        if node.rank is Rank.SPIKES and node.kind.decision:
            values["spikes"] = values.get("spikes", 0) + node.kind.decision(node.state).drops
        # Of nested batches, the innermost is the one that the optimizer gets.
        if node.kind.gathered and not any(inner.kind.gathered for inner in walk(node.inside)):
            values["updated"] = decision.applied
            values["batch_loss"] = node.kind.gathered(node.state)[1]
            # Each group of a partition may gather its own part of the gradients.
            batch_norms = [*(batch_norms if node.is_masked else []), _batch_norm(node)]
    if batch_norms and all(norm is not None for norm in batch_norms):
        values["batch_grad_norm"] = functools.reduce(jnp.hypot, batch_norms)
    return {key: value for key, value in values.items() if value is not None}


def _batch_norm(gatherer: Node) -> Array | None:
    norm = input_norm(gatherer.inside)
    for node in receivers(gatherer.inside):
        groups = node.kind.by_group(node.state)[1] if node.kind.by_group else {}
        if norm is None and "grad_norm" in groups:
            norm = jnp.linalg.norm(groups["grad_norm"], axis=-1)
    return norm


def _by_group(node: Node) -> dict[str, Any]:
    """One scalar for each figure and group."""
    names, vectors = node.kind.by_group(node.state) if node.kind.by_group else ((), {})
    found: dict[str, Any] = {}
    for key, vector in vectors.items():
        if checks.is_traced(vector):
            scalars: Any = jnp.unstack(vector, axis=-1)
        else:
            scalars = np.moveaxis(on_host(vector), -1, 0).copy()
        found.update(zip([f"{key}/{name}" for name in names], scalars, strict=True))
    return found
