"""Counts each operation's kernels and collectives as XLA compiles it for GPUs that are not there.

It needs JAX's CUDA plugin, as in the environment of `make test-cuda-compile`. It times nothing.
For other GPUs than the H100, see the `.txtpb` files in xla/backends/gpu/target_config/specs.
"""

import argparse
import collections
import re
from pathlib import Path
from typing import Any

import jax
import optax
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradjax
from benchmarks import jax_cases, trees
from benchmarks.timing import row, start_table

KERNEL = re.compile(r" (?:fusion|custom-call|copy)\(")
COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)
# The number of devices on the one Auto axis, and whether matrices are split over it.
LAYOUTS = {"one": (1, False), "data-parallel": (8, False), "fsdp": (8, True)}
OPERATIONS = ["norm", "leaf norms", "clip", "AGC", "AdaGC", "update"]
CONTENDERS = ["gradjax", "optax", "bare AdamW"]


def clean_step(text: str) -> str:
    """The entry computation, and the branches that a step with finite gradients takes."""
    bodies = dict(re.findall(r"^(ENTRY|%\S+) .*\{\n((?:  .*\n)*)", text, re.MULTILINE))
    pattern = r"branch_computations=\{\S+, (\S+?)\}|true_computation=(\S+?),"
    taken = map("".join, re.findall(pattern, bodies["ENTRY"]))
    return "".join(bodies[name] for name in ["ENTRY", *taken])


def counts(case: jax_cases.Case, mesh: Mesh, splits: bool, size: int) -> str:
    """The kernels, the temporaries as a share of `size`, and the collectives of one device."""

    def placed(leaf: Any) -> jax.ShapeDtypeStruct:
        spec = P(*[None] * (leaf.ndim - 1), "data") if splits and leaf.ndim > 1 else P()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    step, *values = case
    values = jax.tree.map(placed, values)
    shardings = jax.tree.map(lambda leaf: leaf.sharding, values[0])
    program = jax.jit(step, donate_argnums=0, out_shardings=shardings).lower(*values).compile()
    text = clean_step(program.as_text())
    temporaries = program.memory_analysis().temp_size_in_bytes / size
    found = collections.Counter(COLLECTIVE.findall(text))
    collectives = [f"{count} {kind}" for kind, count in found.items()]
    return ", ".join([f"{len(KERNEL.findall(text))} ({temporaries:.1%})", *collectives])


def cases(operation: str, tree: trees.Tree) -> dict[str, jax_cases.Case]:
    if operation == "AdaGC":
        tx = optax.chain(gradjax.clip_by_leaf_history(), jax_cases.ADAMW)
        return {"gradjax": jax_cases.guarded(tx, tree, tree)}
    return jax_cases.cases(operation, tree, tree)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--spec", type=Path, default=Path(__file__).with_name("h100.txtpb"))
    parser.add_argument("--trees", nargs="+", choices=trees.TREES, default=["gpt2-small"])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    args = parser.parse_args()
    jax.devices()  # This loads the CUDA plugin.
    devices = topologies.get_topology_desc(
        "gpu", "cuda", target_config=args.spec.read_text(), topology="1x1x8"
    ).devices
    for name in args.trees:
        tree = trees.fill(trees.TREES[name], "float32", 0)
        for layout in args.layouts:
            count, splits = LAYOUTS[layout]
            mesh = Mesh(devices[:count], ("data",), (AxisType.Auto,))
            size = trees.size_in_bytes(tree) // (count if splits else 1)
            title = f"{name}, {layout}, on {count} × {devices[0].device_kind}"
            start_table(f"{title}: kernels (temporaries), collectives", ["", *CONTENDERS])
            for operation in args.operations:
                field = cases(operation, tree)
                cells = {who: counts(case, mesh, splits, size) for who, case in field.items()}
                row([operation, *(cells.get(who, "") for who in CONTENDERS)])


if __name__ == "__main__":
    main()
