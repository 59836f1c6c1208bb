"""Which trouble calls for a rollback, and how far back that must go.

A false rollback harms a healthy run. A loss also rises in a curriculum, after a warm restart and in
a GAN, and spikes are also frequent under sparse rewards. So those findings are only logged. What
counts is what no change of the data can explain: weights that are broken, and growth that also
shows on the first batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradjax.reporting.finding import Finding
from gradjax.supervision.snapshots import Snapshot
from gradjax.supervision.state import State

_BROKEN = ("diverged", "nonfinite_parameters", "nonfinite_moments", "leapt_weights", "explosion")
_SIGNS = ("attention_logits", "activations", "rising_loss")
# Logits that pass this soon after a rollback show that the rate is still too high.
_RELAPSE = 35


class Trouble(NamedTuple):
    """A reason to roll back. It is slow if the run could go on, but would end worse."""

    is_slow: bool
    onset: int
    kinds: list[str]
    text: str


def relapse(row: dict[str, Any], start: Snapshot) -> list[Finding]:
    """The finding on logits that have tripled since the run went back to `start`.

    To wait until they pass 100 again would waste many calls, or leave the rate too high for good.
    """
    logits = [key for key in row if "attention_logit/" in key]
    risen = [key for key in logits if row[key] > max(_RELAPSE, 3 * start.row.get(key, np.inf))]
    text = f"Attention logits are growing again, and have passed {_RELAPSE}."
    return [Finding("relapse", start.step + 1, tuple(risen), text)] if risen else []


def trouble_in(
    state: State,
    found: list[Finding],
    is_back: bool,
    on_first_batch: Callable[[], list[Finding]] | None,
) -> Trouble | None:
    """The trouble among the findings, on which all processes agree.

    Args:
        state: The state that they are about.
        found: This process's findings.
        is_back: Whether the run has been rolled back lately. The last snapshot was then not early
            enough, so the first sign of any kind counts as the onset.
        on_first_batch: Gives the findings once the probe has been run on the run's first batch.
            Growth that this does not show lies in the data. It is `None` to ignore slow trouble.
    """
    causes = [own for own in found if own.kind in _BROKEN]
    is_broken, is_growing = state.agreed(bool(causes), bool(_growth_in(found)))
    if not is_broken:
        if not is_growing or on_first_batch is None:
            return None
        causes = _growth_in(on_first_batch())
    signs = [own for own in found if is_back and own.kind in _SIGNS]
    # No snapshot is taken during a streak of drops, so the start of a divergence does not matter.
    onsets = [own.step for own in causes + signs if own.step and own.kind != "diverged"]
    onset = min(onsets, default=state.counters.step)
    has_cause, negated_onset = state.agreed(bool(causes), -onset)
    # The further lines of a finding advise what a rollback does.
    first_lines = [own.text.partition(".\n")[0].removesuffix(".") + "." for own in causes]
    text = "\n".join(first_lines) or "Another process has found trouble."
    kinds = [own.kind for own in causes]
    return Trouble(not is_broken, -negated_onset, kinds, text) if has_cause else None


def _growth_in(found: list[Finding]) -> list[Finding]:
    """Activations count only beside a rising loss, since a regression must grow to its targets."""
    kinds = ["attention_logits", "relapse"]
    if any(own.kind == "rising_loss" for own in found):
        kinds.append("activations")
    return [own for own in found if own.kind in kinds]
