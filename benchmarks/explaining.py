"""How long `explain` takes on a large state and a long history."""

import argparse

import numpy as np

import gradjax
from benchmarks import trees
from benchmarks.jax_cases import CHAIN, guarded
from benchmarks.timing import Contender, clock, row, start_table


def report(args: argparse.Namespace) -> None:
    name = args.trees[0]
    params = trees.fill(trees.TREES[name], "float32", 0)
    state = guarded(gradjax.track_layers(gradjax.skip_spikes(CHAIN)), params, params)[1]
    metrics = {key: float(value) for key, value in gradjax.metrics(state).items()}
    whole_model = {key: value for key, value in metrics.items() if "/" not in key}
    # The loss rises in the last third, so that there is something to find.
    steps = 100 if args.quick else 100_000
    losses = np.interp(np.arange(steps), [0, 2 * steps // 3, steps], [5, 2, 4]).tolist()
    history = [
        {"loss": loss, **(whole_model if step % 10 else metrics)}
        for step, loss in enumerate(losses)
    ]
    explain = Contender(lambda: gradjax.explain(state, history=history))
    start_table(f"explain on {name} and {steps:,} steps, every tenth with groups", ["", "s"])
    for call in ("the first call", "a later call"):
        row([call, f"{clock(explain):.2f}"])
