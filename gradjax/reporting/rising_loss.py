"""Whether a loss has risen and stayed up, by more than its own noise can explain.

The series is cut into blocks, and each block's level is a mean that outliers do not move. The loss
has risen if its latest levels all lie above its best by more than each of these:

- a tenth of the best level,
- what the noise within a block could do,
- and what the levels themselves have done elsewhere and then undone, which covers slow noise.
"""

import numpy as np

from gradjax.reporting.finding import Finding
from gradjax.reporting.history import History

# A rise must have lasted for this many blocks, which is a tenth of a run of up to 5,000 rows.
LASTING = 5
_BLOCKS = 50
_SHORTEST_BLOCK = 3
_LONGEST_BLOCK = 100
_LEAST_RISE = 0.1
_STANDARD_ERRORS = 5
_EXCURSIONS = 2.5
# A rise by less than this share of the whole fall is the jitter of a run that has converged.
_JITTER = 1e-3
# A loss that starts below this, as that of GRPO does, is not meant to fall.
_NEARLY_ZERO = 1e-4
_MOST_GROUPS = 4
_MOST_ROWS = 500


def subject(key: str) -> str:
    """How a sentence starts that is about the loss under this key."""
    return "The loss" if key == "loss" else f"The loss '{key}'"


def rising_loss(history: History, key: str) -> Finding | None:
    """The finding for the loss under one key, if it has risen."""
    losses = history[key]
    # The loss of a batch is 0 where it was not given.
    is_given = np.isfinite(losses) & ((losses != 0) | ("batch_loss" not in key))
    rows = np.flatnonzero(is_given & history.is_current & ~history.overflows)
    if len(rows) < (LASTING + 1) * _SHORTEST_BLOCK:
        return None
    starts, levels, errors = _in_blocks(losses, rows)
    best = int(levels.argmin())
    noise = _noise(levels, errors, best)
    fall = levels[: best + 1].max() - levels[best]
    margin = max(_LEAST_RISE * abs(levels[best]), _JITTER * fall, noise)
    if levels[-LASTING:].min() <= levels[best] + margin or abs(levels[0]) < _NEARLY_ZERO:
        return None

    now = np.median(levels[-LASTING:])
    # It began when the loss last lay within its noise, or a twentieth of the rise, of its best.
    # Of a rise by orders of magnitude, a twentieth would be far above the margin.
    is_low = levels <= levels[best] + max(min(0.05 * (now - levels[best]), margin), 0.6 * noise)
    first = int(np.flatnonzero(is_low)[-1] + 1)
    halfway = first + int(np.argmax(levels[first:] >= (now + levels[best]) / 2))
    start = int(starts[first])

    def blocks(first: int, last: int) -> History:
        """The history of the blocks from `first` to `last`, thinned out if it is long."""
        stop = [*starts[1:], len(history.rows)][last]
        return history.between(starts[first], stop, -((starts[first] - stop) // _MOST_ROWS))

    # What has grown by the time of half the rise is a suspect. Later, everything grows.
    groups, growth = _growth(blocks(best, best), blocks(first - 1, halfway), blocks(-1, -1))
    text = (
        f"{subject(key)} began to rise at about {history.when(start)}, and has stayed "
        f"well above its best: it is {now:.3g}, and was {levels[best]:.3g}.\n{growth}"
        "No single batch is to blame for a slow rise. Go back to a checkpoint from before it, with "
        "a lower learning rate or more weight decay."
    )
    if not history.groups("activation_max"):
        text += (
            " To see whether attention logits grow, add gradjax.activation_stats to the history."
        )
    return Finding("rising_loss", history.step_at(start), groups, text)


def _in_blocks(values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each block's first row, its level, and the standard error of that. The last ends the rows."""
    size = int(np.clip(len(rows) // _BLOCKS, _SHORTEST_BLOCK, _LONGEST_BLOCK))
    blocks = rows[len(rows) % size :].reshape(-1, size)
    # A median would jump between two tasks that the batches come from at random.
    outliers = -(-size // 10)
    bounds = np.sort(values[blocks])[:, [outliers, -1 - outliers]]
    clipped = np.clip(values[blocks], bounds[:, :1], bounds[:, 1:])
    # Differences between neighbours show the noise, and not the trend.
    errors = np.median(abs(np.diff(values[blocks])), axis=1)
    errors = np.maximum(errors, np.sqrt(np.mean(np.diff(clipped) ** 2, axis=1) / 2))
    return blocks[:, 0], clipped.mean(1), errors / np.sqrt(size)


def _noise(levels: np.ndarray, errors: np.ndarray, best: int) -> float:
    """How far above its best level a loss may lie by chance."""
    near_best = slice(max(best - LASTING, 0), max(best, LASTING) + 1)
    # The lowest level so far on the way down, and the lowest still to come on the way up.
    lows = np.minimum.accumulate(levels[:best]), np.minimum.accumulate(levels[best:][::-1])[::-1]
    floor = np.concatenate(lows)
    # Noise grows with a positive loss, and a great rise must not hide in its own.
    scale = levels[best] / floor if levels[best] > 0 else np.ones_like(floor)
    errors = errors * scale
    error = max(np.median(errors[near_best]), np.median(errors[near_best.start :]))
    excursion = np.quantile((levels - floor) * scale, 0.75)
    return float(max(_STANDARD_ERRORS * error, _EXCURSIONS * excursion))


def _growth(before: History, rise: History, now: History) -> tuple[tuple[str, ...], str]:
    """The groups that have changed most from the time of the best loss on, and lines on them."""
    if not before.groups("param_norm") and not before.groups("grad_norm"):
        return (), "To learn which layers grew, put gradjax.track_layers around the optimizer.\n"

    def ratios(metric: str, upper: History, lower: History, share: float) -> dict[str, float]:
        keys = before.groups(metric).items()
        return {name: _level(upper[key], share) / _level(lower[key], share) for name, key in keys}

    # A group's gradient often jumps on some steps only, so its high values are compared.
    changes = [
        ("weights of these groups grew most", ratios("param_norm", rise, before, 0.95), 1.1),
        ("gradients of these groups grew most", ratios("grad_norm", rise, before, 0.9), 2),
        ("gradients of these groups have since shrunk", ratios("grad_norm", before, now, 0.5), 100),
    ]
    groups = []
    text = ""
    for what, factors, least in changes:
        names = sorted((n for n in factors if factors[n] > least), key=lambda n: -factors[n])
        listed = ", ".join(f"{name} ({factors[name]:.3g} times)" for name in names[:_MOST_GROUPS])
        text += f"The {what}: {listed}.\n" if names else ""
        groups += names[:_MOST_GROUPS]
    return tuple(dict.fromkeys(groups)), text


def _level(values: np.ndarray, share: float) -> float:
    """The value that this share of the known, positive ones does not exceed."""
    known = np.sort(values[np.isfinite(values) & (values > 0)])
    return float(known[int(share * len(known))]) if len(known) else np.nan
