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
    header = ["", "ms", f"÷ {PEER}", "compile s", f"compile ÷ {PEER}", "temporaries"]
    start_table(f"16-bit parameters on {name}", header)
    peer = compiled(*plain(ADAMW, *wide))
    for who, tx in WRAPPED.items():
        own = compiled(*plain(tx, *narrow))
        seconds = race({PEER: peer, who: own}, args.rounds)
        times = [milliseconds(seconds[who]), ratio(seconds[who], seconds[PEER])]
        compiling = [own.compile_seconds, own.compile_seconds / peer.compile_seconds]
        temporaries = f"{own.temporary_bytes / trees.size_in_bytes(wide[0]):.1%}"
        row([who, *times, *(f"{figure:.1f}" for figure in compiling), temporaries])
