"""The whole picture on an accelerator in eight minutes: tests, operations, wrappers and a step.

Each stage runs in a process of its own and prints its results as they come. One that runs out of
time is stopped, and leaves what it has printed. Time that a stage saves goes to the next.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

# Their results depend on the platform's kernels and rounding.
TESTS = [
    "tests/core/test_norms.py",
    "tests/core/test_squares.py",
    "tests/transforms/test_clipping.py",
    "tests/transforms/test_adaptive.py",
    "tests/transforms/test_guard.py",
    "tests/training/test_train_state.py",
    "tests/training/test_fp8.py",
    "tests/transforms/test_layers.py",
    "tests/transforms/test_rounding.py",
    "tests/reporting/test_monitor.py",
    "tests/numerics/test_causes.py",
]


class Stage(NamedTuple):
    """`deadline` is in seconds from the start of the first stage."""

    name: str
    arguments: list[str]
    deadline: float


def stages(quick: bool) -> list[Stage]:
    benchmark = ["-m", "benchmarks", "--rounds", "5", *["--quick"] * quick, "--parts"]
    operations = ["operations", "--trees", "gpt2-small", "--dtypes", "float32"]
    step = ["step", "--models", "gpt2-small", "--brief"]
    workers = ["-n", "0" if quick else "8", "--dist", "worksteal"]
    tests = ["-m", "pytest", "-q", "--tb=line", *workers, *TESTS[: 1 if quick else None]]
    return [
        Stage("tests", tests, 130),
        Stage("operations", [*benchmark, *operations], 250),
        Stage("16-bit parameters", [*benchmark, "rounding", "--trees", "gpt2-small"], 310),
        Stage("whole step", [*benchmark, *step], 440),
        Stage("monitor", [*benchmark, "monitor", "--models", "demo"], 475),
    ]


def run(stages: list[Stage]) -> dict[str, str]:
    """What became of each stage."""
    started = time.monotonic()
    outcomes = {}
    for stage in stages:
        print(f"\n## {stage.name}, from {time.monotonic() - started:.0f} s", flush=True)
        try:
            code = subprocess.call(
                [sys.executable, "-u", *stage.arguments],
                cwd=Path(__file__).parent.parent,
                timeout=started + stage.deadline - time.monotonic(),
            )
            outcomes[stage.name] = "failed" if code else "finished"
        except subprocess.TimeoutExpired:
            outcomes[stage.name] = "ran out of time"
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, which a CPU can run")
    outcomes = run(stages(parser.parse_args().quick))
    print("\n" + "; ".join(f"{name}: {outcome}" for name, outcome in outcomes.items()) + ".")
    sys.exit(set(outcomes.values()) != {"finished"})


if __name__ == "__main__":
    main()
