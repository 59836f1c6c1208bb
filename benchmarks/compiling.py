"""The time to trace and compile an update with every wrapper, beside the nearest that optax has."""

import argparse

import numpy as np
import optax

import gradjax
from benchmarks import trees
from benchmarks.jax_cases import CHAIN, OPTAX_CHAIN, guarded, plain
from benchmarks.timing import compiled, row, start_table

TREES = {
    "200 small leaves": trees.small_leaves(200),
    "a GPT-2 of 196 leaves": trees.gpt2(192, 16, 1000),
}


def report(args: argparse.Namespace) -> None:
    ours = gradjax.adaptive_batch(gradjax.track_layers(gradjax.skip_spikes(CHAIN)), max_every=8)
    theirs = optax.apply_if_finite(optax.MultiSteps(OPTAX_CHAIN, 4), 100)
    start_table("Tracing and compiling", ["", "gradjax s", "optax s", "ratio (range)"])
    for name, shapes in ({"tiny": trees.TREES["tiny"]} if args.quick else TREES).items():
        params = trees.fill(shapes, "float32", 0)
        cases = [guarded(ours, params, params), plain(theirs, params, params)]
        rounds = range(-(-args.rounds // 5))
        seconds = np.array([[compiled(*case).compile_seconds for case in cases] for _ in rounds])
        ratios = seconds[:, 0] / seconds[:, 1]
        ratio = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        row([name, *(f"{median:.1f}" for median in np.median(seconds, 0)), ratio])
