"""Slow trouble, which shows in a run's history and in no single step."""

from typing import NamedTuple

import numpy as np

from gradjax.reporting.history import History
from gradjax.reporting.spike_rate import frequent_spikes

# A series is judged by the medians of blocks of rows, which a few outliers do not move.
_BLOCKS = 50
_SHORTEST_BLOCK = 3
_LONGEST_BLOCK = 100
# Trouble must have lasted for this many blocks, which is a tenth of a run of up to 5,000 rows.
_LASTING = 5
# The noise of a loss counts as at most this many times what it was at the loss's best.
_MOST_GROWTH_OF_NOISE = 5
# A loss scale is given this many steps to find its level, and may then lose this many halvings.
_SEARCH_STEPS = 50
_HALVINGS = 5
_MOST_GROUPS = 4
_MOST_ROWS = 500
_ROWS_WITHOUT_GRADIENT = 50


def slow_trouble(history: History) -> list[str]:
    """A paragraph for each finding, the gravest first."""
    found = [_risen_loss(history, key) for key in loss_keys(history)]
    rules = (frequent_spikes, _falling_scale, _lost_gradients, _lost_updates)
    found += [rule(history) for rule in rules]
    return [text for text in found if text]


def lost_losses(history: History) -> list[str]:
    """A line for each loss that is still logged, but has long been NaN or infinite."""
    return list(filter(None, (_lost_loss(history, key) for key in loss_keys(history))))


def loss_keys(history: History) -> list[str]:
    """The keys that hold a loss: `loss`, or else all that look like one."""
    if "loss" in history:
        return ["loss"]
    return [key for key in history.columns if key.endswith(("/loss", "_loss"))]


class _Blocks(NamedTuple):
    """A series in blocks, of which the last ends with it.

    Attributes:
        starts: Each block's first row.
        noise: The standard error of a block's median.
    """

    starts: np.ndarray
    medians: np.ndarray
    noise: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, is_used: np.ndarray) -> "_Blocks | None":
        rows = np.flatnonzero(is_used & np.isfinite(values))
        size = int(np.clip(len(rows) // _BLOCKS, _SHORTEST_BLOCK, _LONGEST_BLOCK))
        if len(rows) // size <= _LASTING:
            return None
        blocks = rows[len(rows) % size :].reshape(-1, size)
        # Differences between neighbours show the noise, and not the trend.
        noise = np.median(abs(np.diff(values[blocks])), axis=1) * 1.3 / np.sqrt(size)
        return cls(blocks[:, 0], np.median(values[blocks], axis=1), noise)

    def rows_of(self, history: History, first: int, last: int) -> History:
        """The history of the blocks from `first` to `last`, thinned out if it is long."""
        stop = [*self.starts[1:], len(history.rows)][last]
        stride = -((self.starts[first] - stop) // _MOST_ROWS)
        return history.between(self.starts[first], stop, stride)


def _subject(key: str) -> str:
    return "The loss" if key == "loss" else f"The loss '{key}'"


def _lost_loss(history: History, key: str) -> str | None:
    logged = np.flatnonzero(history.has_value(key))
    finite = np.flatnonzero(np.isfinite(history[key]))
    lost = logged[logged > finite[-1]] if len(finite) else logged
    if len(lost) < _LASTING:
        return None
    return f"{_subject(key)} has not been finite since {history.when(lost[0])}."


def _risen_loss(history: History, key: str) -> str | None:
    losses = history[key]
    # The loss of a batch is 0 where it was not given.
    is_used = ~history.overflows & ((losses != 0) | ("batch_loss" not in key))
    blocks = _Blocks.of(losses, is_used)
    if blocks is None:
        return None
    levels = blocks.medians
    best = int(levels.argmin())
    # The noise grows with the loss, and a great rise must not hide in its own.
    noise = np.median(blocks.noise[max(best - _LASTING, 0) :])
    early_noise = np.median(blocks.noise[max(best - _LASTING, 0) : max(best, _LASTING) + 1])
    noise = min(noise, _MOST_GROWTH_OF_NOISE * early_noise)
    progress = levels[: best + 1].max() - levels[best]
    margin = max(0.1 * progress, 0.15 * abs(levels[best]), 6 * noise)
    if levels[-_LASTING:].min() <= levels[best] + margin:
        return None

    now = np.median(levels[-_LASTING:])
    # It began when the loss last lay within its noise, or a twentieth of the rise, of its best.
    # Of a rise by orders of magnitude, a twentieth would be far above the margin.
    is_low = levels <= levels[best] + max(min(0.05 * (now - levels[best]), margin), 3 * noise)
    first = int(np.flatnonzero(is_low)[-1] + 1)
    halfway = first + int(np.argmax(levels[first:] >= (now + levels[best]) / 2))
    start = int(blocks.starts[first])
    # What has grown by the time of half the rise is a suspect. Later, everything grows.
    growth = _growth(
        before=blocks.rows_of(history, best, best),
        rise=blocks.rows_of(history, first - 1, halfway),
        now=blocks.rows_of(history, -1, -1),
    )
    return (
        f"{_subject(key)} began to rise at about {history.when(start)}, and has stayed "
        f"well above its best: it is {now:.3g}, and was {levels[best]:.3g}.\n{growth}"
        "No single batch is to blame for a slow rise. Go back to a checkpoint from before it, with "
        "a lower learning rate or more weight decay. If these groups feed a softmax, as in "
        "attention, normalize or cap its logits. The peaks of "
        "gradjax.check_numerics(train_step)(state, batch) show the lines with the largest values."
    )


def _growth(before: History, rise: History, now: History) -> str:
    """The groups that have changed most, from the time of the best loss on."""
    if not before.groups("param_norm") and not before.groups("grad_norm"):
        return "To learn which layers grew, put gradjax.track_layers around the optimizer.\n"

    def ratios(metric: str, upper: History, lower: History, share: float) -> dict[str, float]:
        keys = before.groups(metric).items()
        return {name: _level(upper[key], share) / _level(lower[key], share) for name, key in keys}

    # A group's gradient often jumps on some steps only, so its high values are compared.
    changes = [
        ("weights of these groups grew most", ratios("param_norm", rise, before, 0.95), 1.1),
        ("gradients of these groups grew most", ratios("grad_norm", rise, before, 0.9), 2),
        ("gradients of these groups have since shrunk", ratios("grad_norm", before, now, 0.5), 100),
    ]
    text = ""
    for what, factors, least in changes:
        names = sorted((n for n in factors if factors[n] > least), key=lambda n: -factors[n])
        listed = ", ".join(f"{name} ({factors[name]:.3g} times)" for name in names[:_MOST_GROUPS])
        text += f"The {what}: {listed}.\n" if names else ""
    return text


def _level(values: np.ndarray, share: float = 0.5) -> float:
    """The value that this share of the known, positive ones does not exceed."""
    known = np.sort(values[np.isfinite(values) & (values > 0)])
    return float(known[int(share * len(known))]) if len(known) else np.nan


def _falling_scale(history: History) -> str | None:
    if "loss_scale" not in history or not len(history.rows):
        return None
    scales = history["loss_scale"]
    rows = np.flatnonzero((scales > 0) & (history.steps >= history.steps[0] + _SEARCH_STEPS))
    if len(rows) < 2:
        return None
    levels = np.log2(scales[rows])
    # A healthy scale goes up and down by one doubling.
    start = int(np.flatnonzero(levels >= levels.max() - 1)[-1])
    still_falls = levels[-1] < levels[(start + len(rows)) // 2] or levels[-1] < 0
    if levels.max() - levels[-1] < _HALVINGS or not still_falls:
        return None
    return (
        f"The loss scale has kept falling since about {history.when(rows[start])}, from "
        f"{scales[rows[start]]:g} to {scales[rows[-1]]:g}. Either some gradient keeps growing, "
        "which the peaks of gradjax.check_numerics(train_step)(state, batch) show, or bad batches "
        "drive it down, as they do under keep_on_bad_loss=False or if many come in a row."
    )


def _lost_gradients(history: History) -> str | None:
    """The groups that once had a gradient, and have long had none."""
    latest = history.between(-_ROWS_WITHOUT_GRADIENT, None)
    since = {}
    for group, key in history.groups("grad_norm").items():
        if len(history.rows) > len(latest.rows) and (latest[key] == 0).all():
            had_one = np.flatnonzero(history[key] > 0)
            if len(had_one):
                since[group] = history.when(had_one[-1])
            if len(since) == _MOST_GROUPS:
                break
    listed = ", ".join(f"{group} (since {when})" for group, when in since.items())
    text = (
        f"These groups have stopped getting a gradient: {listed}. Look for units that have died or "
        "saturated, or for a router that no longer picks them."
    )
    return text if since else None


def _lost_updates(history: History) -> str | None:
    """A run whose weights once moved, and have long stood still although they get gradients."""
    latest = history.between(-_ROWS_WITHOUT_GRADIENT, None)
    keys = history.groups("update_norm").values()
    if not keys or not all((latest[key] == 0).all() for key in keys):
        return None
    norms = np.sum([history[key] for key in keys], axis=0)
    moved = np.flatnonzero(norms > 0)
    has_gradients = any((latest[key] > 0).any() for key in history.groups("grad_norm").values())
    if not len(moved) or not has_gradients:
        return None
    # A norm holds until the next is taken, and a single 0 may be that of a dropped batch.
    rows_of_one_norm = np.sum(norms == norms[moved[-1]])
    if np.sum(norms[moved[-1] :] == 0) < _LASTING * rows_of_one_norm:
        return None
    return (
        f"No weight has moved since about {history.when(moved[-1])}, although there are "
        "gradients. Look for a schedule that has taken the learning rate to 0, or near it."
    )
