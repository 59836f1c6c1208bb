"""Trouble that shows in the metrics of `activation_stats` before it shows in the loss."""

from collections.abc import Callable

import numpy as np

from gradjax.core.numerics import LARGEST_FLOAT16
from gradjax.reporting.finding import Finding
from gradjax.reporting.history import History

# Activations and logits within this many steps, or a tenth of a shorter history, count by their
# median, which is their level. So one odd batch is no alarm.
_STEPS_OF_A_LEVEL = 20
# Neither logits nor activations are a worry below this.
_LARGE = 100.0
# A level still counts as usual up to this many times the lowest.
_USUAL = 1.5
_LEAST_HEADROOM = 4.0
_MOST_LAYERS = 3

# Takes a layer's levels and their steps. It gives the level up to which the layer was healthy, or
# `None` if it still is.
_Rule = Callable[[np.ndarray, np.ndarray], float | None]


def early_warnings(history: History, has_dynamic_scale: bool) -> list[Finding | None]:
    """What the metrics of `activation_stats` warn of. Growth counts, and not size."""
    headrooms = history.groups("headroom")
    if has_dynamic_scale:
        # Such a scale keeps the gradients near the limit on purpose, so only the values count.
        sizes = history.groups("activation_max")
        headrooms = {layer: sizes.get(layer, key) for layer, key in headrooms.items()}
    logits = _growth(
        history,
        history.groups("attention_logit"),
        _runaway_logits,
        "attention_logits",
        "Attention logits have been growing since about {since}, and have passed 100: {layers}.\n"
        "A softmax of such logits attends to one position, and stops learning. Go back to a "
        "checkpoint from before, with a lower learning rate, or normalize the queries and keys "
        "(QK-norm).",
    )
    activations = _growth(
        history,
        history.groups("activation_max"),
        _runaway_activations,
        "activations",
        "Activations have kept growing by orders of magnitude since about {since}: {layers}.\n"
        "Go back to a checkpoint from before, with a lower learning rate or more weight decay, "
        "or put a normalization before these layers.",
    )
    headroom = _growth(
        history,
        headrooms,
        _near_overflow,
        "headroom",
        "Since about {since}, fp16 layers have been close to overflowing at 65504: {layers}.\n"
        "Compute them in bfloat16 or float32. If their activation_max is far lower, it is "
        "their gradient that comes close, and a lower loss scale helps.",
    )
    return [logits, activations, headroom]


def _runaway_logits(levels: np.ndarray, steps: np.ndarray) -> float | None:
    """In a healthy run they grow too, from about 3 to about 20."""
    lowest = max(levels.min(), 1)
    # A long run may have been steady at a higher level than a short one reaches.
    steady = np.clip(_USUAL * np.quantile(levels, 0.1, method="lower"), 25, 50)
    return max(_USUAL * lowest, steady) if levels[-1] >= 4 * lowest else None


def _runaway_activations(levels: np.ndarray, steps: np.ndarray) -> float | None:
    """A layer that starts at zero grows a hundredfold too, but not tenfold in the second half."""
    middle = np.flatnonzero(steps <= steps[[0, -1]].mean())[-1]
    lowest = levels.min()
    has_grown = levels[-1] >= max(100 * lowest, 10 * levels[middle:].min())
    return 2 * _USUAL * max(lowest, levels[middle:].min() / 10) if has_grown else None


def _near_overflow(levels: np.ndarray, steps: np.ndarray) -> float | None:
    limit = LARGEST_FLOAT16 / _LEAST_HEADROOM
    return limit if levels[-1] > limit else None


def _growth(
    history: History, keys: dict[str, str], rule: _Rule, kind: str, text: str
) -> Finding | None:
    """The finding on the layers that the rule finds, the largest first."""
    # The metrics of a batch that was dropped say more about it than about the model.
    is_applied = history.is_current & ~history.overflows & ~history.spikes
    troubled = {}
    onsets = []
    for layer, key in keys.items():
        with np.errstate(divide="ignore"):
            sizes = LARGEST_FLOAT16 / history[key] if "headroom/" in key else history[key]
        rows = np.flatnonzero(is_applied & ~np.isnan(sizes))
        if not (sizes[rows] > _LARGE).any():
            continue
        steps = history.steps[rows]
        width = np.clip(np.ptp(steps) // 10, 1, _STEPS_OF_A_LEVEL)
        starts = np.unique((steps - steps[-1] - 1) // width, return_index=True)[1]
        levels = np.array([np.median(part) for part in np.split(sizes[rows], starts[1:])])
        if levels[-1] > _LARGE and (usual := rule(levels, steps[starts])) is not None:
            last_usual = max(np.flatnonzero(levels[:-1] <= usual), default=-1)
            onsets.append(rows[starts[last_usual + 1]])
            troubled[layer] = levels
    if not troubled:
        return None
    layers = sorted(troubled, key=lambda layer: -troubled[layer][-1])
    listed = ", ".join(
        f"{layer} (from {troubled[layer].min():.3g} to {troubled[layer][-1]:.5g})"
        for layer in layers[:_MOST_LAYERS]
    )
    if len(layers) > _MOST_LAYERS:
        listed += f" and {len(layers) - _MOST_LAYERS} more"
    text = text.format(since=history.when(min(onsets)), layers=listed)
    return Finding(kind, history.step_at(min(onsets)), tuple(layers), text)
