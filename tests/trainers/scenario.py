"""One least-squares run with a NaN batch and a spike, which each trainer is put through."""

import re

import numpy as np
import optax

import gradjax
from tests.helpers import ROOT, close, f64

STEPS, ROWS, FEATURES = 12, 16, 3
# Steps count from 1. The checkpoint comes just before the spike, so a lost window would miss it.
NAN_STEP, SAVED_STEP, SPIKE_STEP = 3, 6, 7
RATE, MOMENTUM = 0.02, 0.5
INPUTS = np.float32(np.random.default_rng(0).normal(size=(STEPS, ROWS, FEATURES)))
CLEAN = INPUTS @ np.float32([[1], [-2], [3]])
TARGETS = CLEAN.copy()
TARGETS[NAN_STEP - 1, 0] = np.nan
TARGETS[SPIKE_STEP - 1] *= 1000
# From step 3 on every batch is bad, so that step 5 is the third drop in a row.
DIVERGING = np.concatenate([CLEAN[:2], np.nan * CLEAN[2:]])
END = "3 steps in a row were dropped.*\nThe last overflow was at step 5"

PLAIN = optax.sgd(RATE, MOMENTUM)


def monitored(log, **options):
    spikes = gradjax.skip_spikes(PLAIN, window=8, threshold=50.0, loss_key=None)
    guard = gradjax.skip_nonfinite(spikes, max_consecutive_skips=3, **options)
    return gradjax.monitor(guard, log, every=5)


def expected(targets=TARGETS, dropped=(NAN_STEP, SPIKE_STEP)):
    """The weights, which start at zero, and the gradient's norm at each step."""
    weights = momentum = np.zeros((FEATURES, 1))
    norms = {}
    for step, (x, y) in enumerate(zip(f64(INPUTS), f64(targets), strict=True), 1):
        gradient = 2 * x.T @ (x @ weights - y) / ROWS
        norms[step] = np.linalg.norm(gradient)
        if step not in dropped:
            momentum = MOMENTUM * momentum + gradient
            weights = weights - RATE * momentum
    return weights, norms


def check(weights, log):
    """Holds a run over `TARGETS` against NumPy."""
    wanted, norms = expected()
    close(weights, wanted)
    assert log.steps() == [NAN_STEP, 5, SPIKE_STEP, 10]
    assert log.steps("dropped") == [NAN_STEP, SPIKE_STEP]
    assert log.steps("skipped") == [NAN_STEP]
    close([x["grad_norm"] for _, x in log[1:]], [norms[step] for step in log.steps()[1:]])
    assert (log[-1][1]["skipped_steps"], log[-1][1]["spikes"]) == (1, 1)


def from_the_page(word, **names):
    """Runs the docs' lines for one trainer, which hold `word`. Returns the names after them."""
    page = (ROOT / "docs" / "other-trainers.md").read_text()
    blocks = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (block,) = (block for block in blocks if word in block)
    exec(block, names)
    return names
