"""Slow trouble, which shows in a run's history and in no single step."""

from collections.abc import Callable

import numpy as np

from gradjax.core.numerics import LARGEST_FLOAT16
from gradjax.pipeline.pipeline import Stages
from gradjax.reporting.finding import Finding
from gradjax.reporting.history import History
from gradjax.reporting.rising_loss import LASTING, rising_loss, subject

# A loss scale is given this many steps to find its level, and may then lose this many halvings.
_SEARCH_STEPS = 50
_HALVINGS = 5
_MOST_GROUPS = 4
_ROWS_WITHOUT_GRADIENT = 50
# Activations and logits within this many steps, or a tenth of a shorter history, count by their
# median, which is their level. So one odd batch is no alarm.
_STEPS_OF_A_LEVEL = 20
# Neither logits nor activations are a worry below this.
_LARGE = 100.0
# A level still counts as usual up to this many times the lowest.
_USUAL = 1.5
_LEAST_HEADROOM = 4.0
_MOST_LAYERS = 3
# Spikes are frequent from this number and this share of the batches on.
_FEWEST_SPIKES = 5
_FREQUENT_SHARE = 0.03
# By chance, the logarithm of the odds for a change of rate seldom passes this.
_NO_CHANCE = 6.0

# Takes a layer's levels and their steps. It gives the level up to which the layer was healthy, or
# `None` if it still is.
_Rule = Callable[[np.ndarray, np.ndarray], float | None]


def slow_trouble(history: History, state: Stages) -> list[Finding]:
    """The findings, with causes before their symptoms. `state` may have no stage at all."""
    has_dynamic_scale = "loss_scale" in history
    if state.loss_scale is not None:
        has_dynamic_scale = state.loss_scale.scale_factor != 1
    watches_loss = not state.spikes or state.spikes.loss_window.window_length > 0
    keys = ["loss"] if "loss" in history else loss_keys(history)
    found = _early_warnings(history, has_dynamic_scale)
    found += [rising_loss(history, key) for key in keys]
    found += [_frequent_spikes(history, watches_loss, has_cause=any(found))]
    found += [rule(history) for rule in (_falling_scale, _lost_gradients, _lost_updates)]
    return list(filter(None, found))


def lost_losses(history: History) -> list[Finding]:
    """A finding for each loss that is still logged, but has long been NaN or infinite."""
    return list(filter(None, (_lost_loss(history, key) for key in loss_keys(history))))


def loss_keys(history: History) -> list[str]:
    """The keys that look like those of a loss."""
    return [key for key in history.columns if f"/{key}".endswith(("/loss", "_loss"))]


def _lost_loss(history: History, key: str) -> Finding | None:
    logged = np.flatnonzero(history.has_value(key) & history.is_current)
    finite = np.flatnonzero(np.isfinite(history[key][logged]))
    lost = logged[max(finite, default=-1) + 1 :]
    # In an array, NaN may stand for the usual gaps between two values.
    spacing = np.median(np.diff(finite)) if len(finite) > 1 else 1
    if len(lost) < LASTING * spacing:
        return None
    text = f"{subject(key)} has not been finite since {history.when(lost[0])}."
    return Finding("nonfinite_loss", history.step_at(lost[0]), (key,), text)


def _falling_scale(history: History) -> Finding | None:
    if "loss_scale" not in history or not len(history.rows):
        return None
    scales = history["loss_scale"]
    is_settled = history.is_current & (history.steps >= history.steps[0] + _SEARCH_STEPS)
    rows = np.flatnonzero((scales > 0) & is_settled)
    if len(rows) < 2:
        return None
    levels = np.log2(scales[rows])
    # A healthy scale goes up and down by one doubling.
    start = int(np.flatnonzero(levels >= levels.max() - 1)[-1])
    still_falls = levels[-1] < levels[(start + len(rows)) // 2] or levels[-1] < 0
    if levels.max() - levels[-1] < _HALVINGS or not still_falls:
        return None
    text = (
        f"The loss scale has kept falling since about {history.when(rows[start])}, from "
        f"{scales[rows[start]]:g} to {scales[rows[-1]]:g}. Either some gradient keeps growing, "
        "which the peaks of gradjax.check_numerics(train_step)(state, batch) show, or bad batches "
        "drive it down, as they do under keep_on_bad_loss=False or if many come in a row."
    )
    return Finding("loss_scale", history.step_at(rows[start]), (), text)


def _lost_gradients(history: History) -> Finding | None:
    """The groups that once had a gradient, and have long had none."""
    latest = history.between(-_ROWS_WITHOUT_GRADIENT, None)
    since = {}
    for group, key in history.groups("grad_norm").items():
        if len(history.rows) > len(latest.rows) and (latest[key] == 0).all():
            had_one = np.flatnonzero(history[key] > 0)
            if len(had_one):
                since[group] = had_one[-1]
            if len(since) == _MOST_GROUPS:
                break
    if not since:
        return None
    listed = ", ".join(f"{group} (since {history.when(row)})" for group, row in since.items())
    text = (
        f"These groups have stopped getting a gradient: {listed}. Look for units that have died or "
        "saturated, or for a router that no longer picks them."
    )
    return Finding("no_gradient", history.step_at(min(since.values())), tuple(since), text)


def _lost_updates(history: History) -> Finding | None:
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
    if np.sum(norms[moved[-1] :] == 0) < LASTING * rows_of_one_norm:
        return None
    text = (
        f"No weight has moved since about {history.when(moved[-1])}, although there are "
        "gradients. Look for a schedule that has taken the learning rate to 0, or near it."
    )
    return Finding("no_updates", history.step_at(moved[-1]), (), text)


def _early_warnings(history: History, has_dynamic_scale: bool) -> list[Finding | None]:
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


def _frequent_spikes(history: History, watches_loss: bool, has_cause: bool) -> Finding | None:
    """The finding on frequent spikes, if they last up to the end of the history."""
    # The counter also tells of the steps that were not logged.
    is_counted = "spikes" in history
    spikes = history["spikes"] if is_counted else np.cumsum(history.spikes)
    rows = np.flatnonzero(np.isfinite(spikes) & history.is_current)
    if len(rows) < 2:
        return None
    spikes = spikes[rows]
    calls = history.steps[rows] * _calls_in_a_row(history) if is_counted else rows
    sizes = history["calls_per_update"] if "calls_per_update" in history else np.zeros(0)
    batches = calls / (np.median(sizes[sizes > 0]) if (sizes > 0).any() else 1.0)
    # The rows that end a batch tell more than the steps if a loop logs once a batch.
    ends = history.spikes | (history["updated"] > 0 if "updated" in history else False)
    logged_batches = np.cumsum(ends)[rows]

    def share_from(index: int) -> float:
        elapsed = [own[-1] - own[index] for own in (batches, logged_batches)]
        return (spikes[-1] - spikes[index]) / max(*elapsed, 1)

    start = _onset(spikes - spikes[0], batches - batches[0])
    last_third = start + (len(rows) - start) * 2 // 3
    count = spikes[-1] - spikes[start]
    share = share_from(start)
    if count < _FEWEST_SPIKES or min(share, share_from(last_third)) < _FREQUENT_SHARE:
        return None
    text = (
        f"Spikes have been frequent since about {history.when(rows[start])}: skip_spikes "
        f"has dropped {count:.0f} batches since then, which is {share:.0%} of them."
    )
    if not has_cause:
        text += (
            " So many are seldom bad examples. Lower the learning rate, or look at what changed in "
            "the data then."
        )
        if watches_loss:
            text += " If the loss is noisy by nature, do not pass it as value=."
    if not history.tells_steps:
        text += (
            "\nThe history has fewer rows than the run has steps. If it has gaps, that share may "
            "be far too high: give it the key 'step', with the number of calls so far."
        )
    return Finding("frequent_spikes", history.step_at(rows[start]), (), text)


def _onset(spikes: np.ndarray, batches: np.ndarray) -> int:
    """In running counts, the likeliest index of a rise in the rate of spikes, or else 0."""
    expected = spikes[-1] * batches / max(batches[-1], 1)

    def surprise(count: np.ndarray, mean: np.ndarray) -> np.ndarray:
        return count * np.log(np.maximum(count, 1e-9) / np.maximum(mean, 1e-9))

    evidence = surprise(spikes, expected) + surprise(spikes[-1] - spikes, spikes[-1] - expected)
    evidence = np.where(spikes < expected, evidence, 0)
    if evidence.max() > _NO_CHANCE:
        return int(evidence.argmax())
    # At a steady rate, the first spike comes this late in 1 of 20 runs.
    first = int(np.sum(spikes == 0)) - 1
    return first if expected[first] > 3 else 0


def _calls_in_a_row(history: History) -> float:
    """Without the key `step`, the gaps between rows show in the spikes that no row has a flag for.

    The estimate is at most what it would be if the rows covered the whole run.
    """
    if "step" in history or "dropped" not in history:
        return 1.0
    counted = np.nanmax(history["spikes"]) - np.nanmin(history["spikes"])
    # Rows without the metrics have no flags, and yet they are no gaps.
    share_with_flags = np.isfinite(history["dropped"]).mean()
    estimate = np.round(share_with_flags * counted / max(history.spikes[1:].sum(), 1))
    return max(min(estimate, (history.calls or np.inf) / len(history.rows)), 1.0)
