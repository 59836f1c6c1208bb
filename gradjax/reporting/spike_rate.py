"""Whether spikes have become frequent, read from a history that may have gaps."""

import numpy as np

from gradjax.reporting.finding import Finding
from gradjax.reporting.history import History

# Spikes are frequent from this number and this share of the batches on.
_FEWEST_SPIKES = 5
_FREQUENT_SHARE = 0.03
# By chance, the logarithm of the odds for a change of rate seldom passes this.
_NO_CHANCE = 6.0


def frequent_spikes(history: History, watches_loss: bool, has_cause: bool) -> Finding | None:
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
    last_third = start + (len(rows) - 1 - start) * 2 // 3
    count = spikes[-1] - spikes[start]
    share = share_from(start)
    if count < _FEWEST_SPIKES or min(share, share_from(last_third)) < _FREQUENT_SHARE:
        return None
    when = history.when(rows[start])
    if start:
        text = f"Spikes have been frequent since about {when}: "
    else:
        text = f"Spikes have been frequent, with no clear onset after {when}: "
    text += f"skip_spikes has dropped {count:.0f} batches since then, which is {share:.0%} of them."
    if not has_cause:
        text += (
            " So many are seldom bad examples. If only a few batches have much of a gradient, as "
            "under sparse rewards, these are the ones to learn from: clip in place of skip_spikes. "
            "Otherwise lower the learning rate, or look at what has changed in the data."
        )
        if watches_loss:
            text += " If the loss is noisy by nature, do not pass it as value=."
    if not history.tells_steps:
        text += (
            "\nThe history has fewer rows than the run has steps. If it has gaps, that share may "
            "be far too high: give it the key 'step', with the number of calls so far."
        )
    onset = history.step_at(rows[start]) if start else None
    return Finding("frequent_spikes", onset, (), text)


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
