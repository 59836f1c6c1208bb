"""Slow trouble, which shows in a run's history and in no single step."""

import numpy as np

from gradjax.pipeline.pipeline import Stages
from gradjax.reporting.early_warnings import early_warnings
from gradjax.reporting.finding import Finding
from gradjax.reporting.history import History
from gradjax.reporting.rising_loss import LASTING, rising_loss, subject
from gradjax.reporting.spike_rate import frequent_spikes

# A loss scale is given this many steps to find its level, and may then lose this many halvings.
_SEARCH_STEPS = 50
_HALVINGS = 5
_MOST_GROUPS = 4
_ROWS_WITHOUT_GRADIENT = 50


def slow_trouble(history: History, state: Stages) -> list[Finding]:
    """The findings, with causes before their symptoms. `state` may have no stage at all."""
    has_dynamic_scale = "loss_scale" in history
    if state.loss_scale is not None:
        has_dynamic_scale = state.loss_scale.scale_factor != 1
    watches_loss = not state.spikes or state.spikes.loss_window.window_length > 0
    keys = ["loss"] if "loss" in history else loss_keys(history)
    found = early_warnings(history, has_dynamic_scale)
    found += [rising_loss(history, key) for key in keys]
    found += [frequent_spikes(history, watches_loss, has_cause=any(found))]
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
