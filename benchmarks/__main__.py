"""Times gradjax beside optax and torch in one run, and prints Markdown tables.

Every ratio is gradjax's time over the other's, so below 1 means that gradjax is faster.
"""

import argparse
import importlib.metadata
import importlib.util
import os

# torch shares the GPU with JAX.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks import (
    activations,
    compiling,
    explaining,
    growth,
    host,
    monitoring,
    operations,
    rounding,
    supervising,
    training_step,
    trees,
    wrappers,
)

PARTS = {
    "operations": operations.report,
    "wrappers": wrappers.report,
    "rounding": rounding.report,
    "activations": activations.report,
    "explain": explaining.report,
    "compile": compiling.report,
    "host": host.report,
    "scaling": growth.report,
    "step": training_step.report,
    "monitor": monitoring.report,
    "supervise": supervising.report,
}


def parse(argv: list[str] | None) -> argparse.Namespace:
    on_cpu = jax.default_backend() == "cpu"
    large_trees = ["gpt2-25m"] if on_cpu else ["gpt2-small", "gpt2-large"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)

    def choose(flag: str, choices: list[str], default: list[str] | None = None) -> None:
        parser.add_argument(flag, nargs="+", choices=choices, default=default or choices)

    choose("--parts", list(PARTS))
    choose("--trees", list(trees.TREES), [*large_trees, "resnet50", "1000-leaves"])
    choose("--dtypes", ["float32", "bfloat16"])
    choose("--operations", list(operations.TRAFFIC))
    choose("--models", list(training_step.MODELS), ["demo", "larger"] if on_cpu else ["gpt2-small"])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--brief", action="store_true", help="only three rows of the step")
    parser.add_argument("--quick", action="store_true", help="only check that everything runs")
    args = parser.parse_args(argv)
    if args.quick:
        args.trees = args.models = ["tiny"]
        args.dtypes = ["float32"]
        args.rounds = 1
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    packages = filter(importlib.util.find_spec, ["jax", "optax", "flax", "torch"])
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores; {versions}.")
    for part in args.parts:
        PARTS[part](args)


if __name__ == "__main__":
    main()
