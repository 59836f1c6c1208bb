"""Seeded loss curves, healthy ones and ones that rise, on which the rule for a rise is measured.

`python -m tests.reporting.curves 0 100` prints the shares that it gets wrong.
"""

import collections
import json
import sys

import numpy as np
from scipy.signal import lfilter

import gradjax
from tests.helpers import ROOT

STATE = gradjax.static_loss_scale(1)
REAL = json.loads((ROOT / "tests/recorded/loss_curves.json").read_text())
HEALTHY = ["falling", "flat", "two tasks", "slow noise", "outliers", "bump", "near zero", "real"]
RISING = ["creeping", "jumping", "exploding", "settling higher", "real, then rising"]


def curve(kind, seed, most_rows=1_000_000):
    rng = np.random.default_rng(seed)
    rows = int(min(200 * 5000 ** (rng.random() ** 3), most_rows))
    if kind.startswith("real"):
        losses = np.array(list(REAL.values())[seed % len(REAL)])
        rows = len(losses)
    time = np.linspace(0, 1, rows)
    white = rng.normal(size=rows)
    if not kind.startswith("real"):
        fall = 10 ** rng.uniform(-0.5, 2) * (kind not in ("flat", "slow noise") or seed % 2)
        trend = 1 + fall * np.exp(-time * rng.uniform(15, 60))
        losses = 10 ** rng.uniform(-2, 1) * trend * np.exp(rng.uniform(0.01, 0.2) * white)

    since = np.maximum(time - rng.uniform(0.4, 0.75), 0)
    # The smallest rise is that from 2.5 to 3.2.
    rise = 0.28 * 10 ** rng.uniform(0, 1.5)
    memory = 1 - 1 / max(rows * 10 ** rng.uniform(-3, -1.3), 1)
    slow = lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=rows))
    factors = {
        "two tasks": np.where(rng.random(rows) < rng.uniform(0.1, 0.9), 1, rng.uniform(2, 5)),
        "slow noise": np.exp(rng.uniform(0.02, 0.15) * slow),
        "outliers": np.where(rng.random(rows) < 0.02, 100, 1),
        "bump": 1 + rise * np.exp(-(((time - 0.4) / 0.05) ** 2)),
        "near zero": 6e-8 * (1 + 10 ** rng.uniform(1, 4) * time) / losses[0],
        "creeping": 1 + rise * np.minimum(since / 0.1, 1),
        "jumping": 1 + rise * (since > 0),
        "exploding": np.exp(since * rng.uniform(10, 40)),
        "settling higher": 1 + (since > 0) * (rise + 5 * np.exp(-30 * since)),
        "real, then rising": 1 + (0.5 + rise) * (since > 0),
    }
    return losses * factors.get(kind, 1)


def mistakes(seeds, **options):
    """The number of curves of each kind that are judged wrongly."""
    wrong = collections.Counter()
    for seed in seeds:
        for kind in HEALTHY + RISING:
            found = gradjax.findings(STATE, history={"loss": curve(kind, seed, **options)})
            wrong[kind] += bool(found) != (kind in RISING)
    return wrong


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:]))
    wrong = mistakes(seeds)
    for name, kinds in (("False alarms", HEALTHY), ("Missed rises", RISING)):
        share = sum(wrong[kind] for kind in kinds) / (len(kinds) * len(seeds))
        print(
            f"{name}: {share:.1%} of {len(kinds) * len(seeds)}",
            {kind: wrong[kind] for kind in kinds},
        )
