"""What the figures of `activation_stats` in a history warn of. Growth counts, and not size."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradjax.core.numerics import LARGEST_FLOAT16
from gradjax.reporting.finding import Finding
from gradjax.reporting.history import History

# Rows within this many steps, or a tenth of a shorter history, count by their median. So one odd
# batch is no alarm.
_STEPS_OF_A_LEVEL = 20
# Neither logits nor activations are a worry below this.
_LARGE = 100.0
# A level still counts as usual up to this many times the lowest.
_USUAL = 1.5
_LEAST_HEADROOM = 4.0
_MOST_LAYERS = 3


class _Levels(NamedTuple):
    """One layer's figure over a run: the first row of each level, its step, and its value."""

    rows: np.ndarray
    steps: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, history: History, values: np.ndarray, rows: np.ndarray) -> "_Levels":
        steps = history.steps[rows]
        width = np.clip(np.ptp(steps) // 10, 1, _STEPS_OF_A_LEVEL)
        starts = np.unique((steps - steps[-1] - 1) // width, return_index=True)[1]
        medians = [np.median(part) for part in np.split(values[rows], starts[1:])]
        return cls(rows[starts], steps[starts], np.array(medians))

    def onset(self, usual: float) -> int:
        """The first row after the last level that was at most `usual`."""
        return self.rows[max(np.flatnonzero(self.values[:-1] <= usual), default=-1) + 1]


def early_warnings(history: History, has_dynamic_scale: bool) -> list[Finding | None]:
    """The findings on attention logits, on activations and on fp16."""
    headrooms = history.groups("headroom")
    if has_dynamic_scale:
        # Such a scale keeps the gradients near the limit on purpose, so only the values count.
        sizes = history.groups("activation_max")
        headrooms = {layer: sizes.get(layer, key) for layer, key in headrooms.items()}
    return [
        _finding(
            "attention_logits",
            _troubled(history, history.groups("attention_logit"), _runaway_logits),
            history,
            "Attention logits have been growing since about {}, and have passed 100",
            "A softmax of such logits attends to one position, and stops learning. Go back to a "
            "checkpoint from before, with a lower learning rate, or normalize the queries and keys "
            "(QK-norm).",
        ),
        _finding(
            "activations",
            _troubled(history, history.groups("activation_max"), _runaway_activations),
            history,
            "Activations have kept growing by orders of magnitude since about {}",
            "Go back to a checkpoint from before, with a lower learning rate or more weight decay, "
            "or put a normalization before these layers.",
        ),
        _finding(
            "headroom",
            _troubled(history, headrooms, _near_overflow),
            history,
            "Since about {}, fp16 layers have been close to overflowing at 65504",
            "Compute them in bfloat16 or float32. If their activation_max is far lower, it is "
            "their gradient that comes close, and a lower loss scale helps.",
        ),
    ]


# Takes a layer's levels, and gives the level up to which it was healthy, or `None` if it still is.
_Rule = Callable[[_Levels], float | None]


def _runaway_logits(levels: _Levels) -> float | None:
    """In a healthy run they grow too, from about 3 to about 20."""
    lowest = max(levels.values.min(), 1)
    # A long run may have been steady at a higher level than a short one reaches.
    steady = np.clip(_USUAL * np.quantile(levels.values, 0.1, method="lower"), 25, 50)
    return max(_USUAL * lowest, steady) if levels.values[-1] >= 4 * lowest else None


def _runaway_activations(levels: _Levels) -> float | None:
    """A layer that starts at zero grows a hundredfold too, but not tenfold in the second half."""
    middle = np.flatnonzero(levels.steps <= levels.steps[[0, -1]].mean())[-1]
    lowest = levels.values.min()
    has_grown = levels.values[-1] >= max(100 * lowest, 10 * levels.values[middle:].min())
    return 2 * _USUAL * max(lowest, levels.values[middle:].min() / 10) if has_grown else None


def _near_overflow(levels: _Levels) -> float | None:
    limit = LARGEST_FLOAT16 / _LEAST_HEADROOM
    return limit if levels.values[-1] > limit else None


def _troubled(
    history: History, keys: dict[str, str], rule: _Rule
) -> list[tuple[str, int, _Levels]]:
    """The layers that the rule finds, the largest first, each with the row at which it began."""
    # The figures of a batch that was dropped say more about it than about the model.
    is_applied = history.is_current & ~history.overflows & ~history.spikes
    found = []
    for layer, key in keys.items():
        with np.errstate(divide="ignore"):
            sizes = LARGEST_FLOAT16 / history[key] if "headroom/" in key else history[key]
        rows = np.flatnonzero(is_applied & ~np.isnan(sizes))
        if not (sizes[rows] > _LARGE).any():
            continue
        levels = _Levels.of(history, sizes, rows)
        if levels.values[-1] > _LARGE and (usual := rule(levels)) is not None:
            found.append((layer, levels.onset(usual), levels))
    return sorted(found, key=lambda own: -own[2].values[-1])


def _finding(
    kind: str, troubled: list[tuple[str, int, _Levels]], history: History, what: str, advice: str
) -> Finding | None:
    if not troubled:
        return None
    start = min(row for _, row, _ in troubled)
    listed = ", ".join(
        f"{layer} (from {levels.values.min():.3g} to {levels.values[-1]:.5g})"
        for layer, _, levels in troubled[:_MOST_LAYERS]
    )
    more = f" and {len(troubled) - _MOST_LAYERS} more" * (len(troubled) > _MOST_LAYERS)
    text = f"{what.format(history.when(start))}: {listed}{more}.\n{advice}"
    return Finding(kind, history.step_at(start), tuple(layer for layer, _, _ in troubled), text)
