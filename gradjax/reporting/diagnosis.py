"""Saying when a step was dropped and why, and why a run diverged."""

import jax
import numpy as np

from gradjax.core import checks
from gradjax.core.loss_scale import LossScale
from gradjax.core.registry import Rank
from gradjax.core.sharding.types import on_host
from gradjax.core.states import Node, outermost, read, walk
from gradjax.core.trees import Tree
from gradjax.transforms.guard_state import GuardState

_USE_METRICS = "Call it outside jit, or return metrics(state)['diverged']."


def explain(state: Tree) -> str:
    """Says when a step was last dropped and why, and what to try. Call it on the host at any time.

    It names the leaves that overflowed. With `track_layers` around `skip_spikes`, it also names
    the groups that stood highest above their usual norm in the last spike.

    Args:
        state: A `TrainState`, an optax state, an `nnx.Optimizer` or any tree that holds one.

    Examples:
        >>> tx = gradjax.skip_nonfinite(optax.sgd(0.1))
        >>> print(gradjax.explain(tx.init(jnp.zeros(2))))
        No step has been dropped.
    """
    checks.on_host("explain", state, _USE_METRICS)
    watchers = list(outermost(read(state), lambda node: node.kind.incident or _can_mark(node)))
    if not watchers:
        raise ValueError(
            "state holds nothing that drops steps, so there is nothing to explain. Use "
            "gradjax.TrainState, gradjax.skip_nonfinite or gradjax.skip_spikes."
        )
    texts = [_explain(node) for node in watchers]
    if len(texts) == 1:
        return texts[0]
    places = ["/".join(node.place) for node in watchers]
    return "\n\n".join(f"In {place}:\n{text}" for place, text in zip(places, texts, strict=True))


def raise_if_diverged(state: Tree) -> None:
    """Raises `FloatingPointError`, with the text of `explain`, if the run is marked as diverged.

    Call it on the host. It waits for the device, so in a fast loop call it when you log.

    Args:
        state: A `TrainState`, the state of `skip_nonfinite`, a `LossScale` or any tree that holds
            one.
    """
    checks.on_host("raise_if_diverged", state, _USE_METRICS)
    marked = list(filter(_can_mark, walk(read(state))))
    if not marked:
        raise ValueError(
            "state has no guard, so nothing marks divergence. Use gradjax.TrainState or "
            "gradjax.skip_nonfinite."
        )
    for node in marked:
        if _marks(node).any():
            raise FloatingPointError(_explain(node))


def _can_mark(node: Node) -> bool:
    return node.rank is Rank.GUARD or node.is_a(LossScale)


def _marks(run: Node) -> np.ndarray:
    """Whether it has diverged. Under `pmap`, or with independent models, there are several."""
    if _can_mark(run):
        return on_host(run.state.guard.diverged if run.rank else run.state.hit_minimum)
    return np.zeros_like(on_host(min(jax.tree.leaves(run.source), key=np.ndim)), bool)


def _explain(whole: Node) -> str:
    """The text for the first device that has diverged, or else for the first of all."""
    marks = _marks(whole)
    place = np.unravel_index(marks.argmax(), marks.shape)
    run = read(whole.source, view=lambda leaf: on_host(leaf)[place[: np.ndim(leaf)]])[0]
    guard = run.state.guard if run.rank is Rank.GUARD else None
    loss_scale = next((node.state for node in walk([run]) if node.is_a(LossScale)), None)

    incidents = filter(None, (node.incident() for node in walk([run])))
    lines = [incident.text for incident in sorted(incidents, key=lambda own: -own.step)]
    if marks.any():
        lines.insert(0, f"Training diverged: {_cause(guard, loss_scale)}.")
    elif not lines:
        lines.append("No step has been dropped.")
    if loss_scale is not None and loss_scale.scale < 1:
        lines.append(
            f"The loss scale is {loss_scale.scale:g}. Below 1 it makes small gradients vanish "
            "in fp16. If bad batches drove it down, use dynamic_loss_scale(keep_on_bad_loss=True)."
        )
    if marks.any():
        lines.append("Once the cause is removed, gradjax.reset_guard(state) clears the mark.")
    return "\n".join(lines)


def _cause(guard: GuardState | None, loss_scale: LossScale | None) -> str:
    if loss_scale is not None and loss_scale.hit_minimum:
        minimum = loss_scale.min_loss_scale
        return "the loss scale fell to its minimum" + (f" of {minimum:g}" if minimum else "")
    if guard is not None and guard.consecutive_skips > 0:
        return f"{guard.consecutive_skips} steps in a row were dropped (max_consecutive_skips)"
    return "it was marked so at an earlier step, and the mark stays"
