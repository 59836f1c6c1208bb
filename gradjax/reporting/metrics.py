"""Collecting what the parts of a state say about themselves."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradjax.core import checks
from gradjax.core.registry import is_from_optax
from gradjax.core.states import Node, declared_kind, read, receivers
from gradjax.core.trees import Path, Tree, name_of
from gradjax.pipeline.pipeline import Stages, unpack
from gradjax.transforms.clipping import input_norm, measures_input

# Several parts measure these, each at its own point in a chain.
_SHARED_KEYS = {"grad_norm", "noise_scale"}


def metrics(state: Tree) -> dict[str, Array]:
    """The metrics of the last step, from everything in `state` that tracks one.

    The keys depend only on the state's structure, so they are the same at every step and under
    `jit`. If two transforms use the same keys, the first keeps them, and those of the second get
    its position in the chain or its partition label as a prefix. A dict of states gives the keys
    of each under `<name>/` too. A transform keeps its old metrics on a call that does not reach it.

    Outside `jit`, the metrics of `track_layers` come to the host in one transfer, as NumPy scalars.
    That waits for the step, but is far cheaper than returning hundreds of arrays from it.

    Args:
        state: A `TrainState`, an optax state, an `nnx.Optimizer`, a `LossScale` or a tree of them.
            It may also be an `nnx.State`, or a checkpoint that was restored as plain dicts.
            Those do not show a clip's options, so its `grad_norm` is taken for a Euclidean norm,
            and is left out if a wrapper reports that.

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
    found: dict[str, Any] = {}
    if isinstance(state, Mapping) and not nodes[0].path and nodes[0].kind.cls is None:
        for name in nodes[0].fields:
            own = [node for node in (*nodes[0].inside, *nodes[1:]) if node.path[0] == name]
            found |= {f"{name}/{key}": x for key, x in _collected({}, own, depth=1).items()}
    found |= _collected({}, nodes)
    if not found:
        checks.has_arrays("state", state)
    # A copy outlives the donation of the state.
    return {key: jnp.array(x) if isinstance(x, Array) else x for key, x in found.items()}


def pipeline_metrics(state: Stages) -> dict[str, Any]:
    """The metrics of a pipeline's stages, and of the transforms in its optimizer."""
    found: dict[str, Any] = {}
    for stage in filter(None, state[:-1]):
        kind = declared_kind(stage)
        found = (kind.metrics(stage) if kind else {}) | found
    if state.guard or state.accumulator or state.spikes:
        found["dropped"] = state.dropped
    nodes = read(state.optimizer)
    if state.accumulator:
        found["updated"] = state.applied
        if (norm := _batch_norm(state, nodes)) is not None:
            found["batch_grad_norm"] = norm
    # These get the very gradients whose norm a stage has reported.
    repeats = list(filter(measures_input, receivers(nodes))) if "grad_norm" in found else []
    return _collected(found, nodes, repeats=repeats)


def _batch_norm(state: Stages, optimizer: list[Node]) -> Array | None:
    """The norm of the last full batch, if anything has measured it."""
    if state.spikes:
        return state.spikes.spike_grad_norm
    norm = input_norm(optimizer)
    if norm is None and state.layers and state.layers.has_groups:
        return jnp.linalg.norm(state.layers.layers.layer_grad_norms, axis=-1)
    return norm


def _collected(
    found: dict[str, Any], nodes: list[Node], depth: int = 0, repeats: Any = ()
) -> dict[str, Any]:
    """Adds the nodes' metrics to `found`. Paths in keys leave out their first `depth` names."""
    for node in nodes:
        if node.kind.stage:
            _add(found, pipeline_metrics(unpack(node.source, node.view)), _prefix(node, depth))
            continue
        if node.kind.cls and not is_from_optax(node.kind.cls):
            own = node.kind.metrics(node.state)
            if node in repeats:
                del own["grad_norm"]
            if "normalizer" in own:
                # A model has many normalizers, so each always has its path in its key.
                key = f"normalizer/{name_of(node.path[depth:])}"
                own = {key: own["normalizer"]} if node.path[depth:] or not depth else {}
            _add(found, own, _prefix(node, depth))
        _collected(found, node.inside, depth, repeats)
    return found


def _add(found: dict[str, Any], own: dict[str, Any], prefix: Path) -> None:
    """Adds one part's metrics. If it is the second of its sort, all its keys get the prefix."""
    taken = own.keys() & found.keys()
    prefixed = own.keys() if taken - _SHARED_KEYS else taken
    if "diverged" in taken:
        # The plain key tells whether any guard has marked its run.
        has_same_members = jnp.shape(own["diverged"]) == jnp.shape(found["diverged"])
        found["diverged"] = found["diverged"] | own["diverged"].any(
            () if has_same_members else None
        )
    for key, value in own.items():
        found["/".join((*prefix, key)) if key in prefixed else key] = value


def _prefix(node: Node, depth: int) -> Path:
    """The node's positions in chains and its labels, without the fields that lead there."""
    fields = {len(outer.path) for outer in node.outer if outer.kind.cls}
    names = [name for index, name in enumerate(node.path) if index >= depth and index not in fields]
    return tuple(names) or ("0",)
