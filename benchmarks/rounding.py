"""What the wrappers for 16-bit parameters cost, against AdamW on float32 ones."""

import argparse

import jax.numpy as jnp

import gradjax
from benchmarks import trees
from benchmarks.jax_cases import ADAMW, plain
from benchmarks.timing import compiled, milliseconds, race, ratio, row, start_table

PEER = "float32 AdamW"
WRAPPED = {
    "stochastic_rounding": gradjax.stochastic_rounding(ADAMW),
    "with bf16 moments": gradjax.stochastic_rounding(ADAMW, state_dtype=jnp.bfloat16),
    "master_weights": gradjax.master_weights(ADAMW),
}


def report(args: argparse.Namespace) -> None:
    name = args.trees[0]
    wide, narrow = (
        [trees.fill(trees.TREES[name], dtype, seed) for seed in range(2)]
        for dtype in ("float32", "bfloat16")
    )
    cases = {PEER: plain(ADAMW, *wide)} | {who: plain(tx, *narrow) for who, tx in WRAPPED.items()}
    field = {who: compiled(*case) for who, case in cases.items()}
    seconds = race(field, args.rounds)
    start_table(f"16-bit parameters on {name}", ["", "ms", f"÷ {PEER}", "compile s", "temporaries"])
    for who, contender in field.items():
        against = ratio(seconds[who], seconds[PEER]) if who != PEER else ""
        temporaries = f"{contender.temporary_bytes / trees.size_in_bytes(wide[0]):.1%}"
        row(
            [
                who,
                milliseconds(seconds[who]),
                against,
                f"{contender.compile_seconds:.1f}",
                temporaries,
            ]
        )
