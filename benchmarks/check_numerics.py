"""`check_numerics` on the pretrained Flan-T5, against compiling and running the same step once.

`python -m benchmarks.check_numerics` downloads the model. Each measurement has a fresh process, so
nothing is compiled beforehand. Memory is the process's peak, less what its imports take.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import gradjax
from benchmarks.timing import row, start_table

CASES = ["encoder, overflowing", "encoder, healthy", "step, overflowing", "step, healthy"]
ROWS = 8


def measure(case: str, is_checked: bool) -> tuple[float, float]:
    """The seconds and the megabytes of one first call."""
    sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
    import find_overflow

    imported = _peak_megabytes()
    text = " ".join(find_overflow.TEXTS * 2)
    params, tokens = find_overflow.load(find_overflow.MODEL, [text] * ROWS)
    encode = find_overflow.repaired if "healthy" in case else find_overflow.in_fp16
    fn, first = _training_step(encode, params) if "step" in case else (encode, params)
    jax.block_until_ready(first)
    started = time.perf_counter()
    if is_checked:
        origin = gradjax.check_numerics(fn)(first, tokens).origin
        assert (origin is None) == ("healthy" in case), origin
    else:
        jax.block_until_ready(fn(first, tokens))
    return time.perf_counter() - started, _peak_megabytes() - imported


def _training_step(encode: Callable[..., Array], params: Any) -> tuple[Any, gradjax.TrainState]:
    """A donating step of clipped AdamW under a loss scale, and its first state."""

    def loss_fn(params: Any, tokens: Array) -> Array:
        return jnp.mean(jnp.square(encode(params, tokens).astype(jnp.float32)))

    def train_step(state: gradjax.TrainState, tokens: Array) -> tuple[gradjax.TrainState, Array]:
        loss, grads, stats = gradjax.value_and_grad(loss_fn)(state.params, tokens, state=state)
        return state.apply_gradients(grads=grads, stats=stats), loss

    tx = optax.chain(gradjax.clip_by_global_norm(1.0), optax.adamw(1e-4))
    scale = gradjax.dynamic_loss_scale(1024.0)
    state = gradjax.TrainState.create(apply_fn=None, params=params, tx=tx, loss_scale=scale)
    return jax.jit(train_step, donate_argnums=0), state


def _peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def _in_fresh_process(case: str, is_checked: bool) -> list[float]:
    call = f"measure({case!r}, {is_checked})"
    program = f"from benchmarks.check_numerics import measure; print(list({call}))"
    output = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, check=True)
    return json.loads(output.stdout)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="how many runs a median is taken of")
    rounds = parser.parse_args(argv).rounds
    columns = ["", "first call", "check", "ratio", "memory of the call", "of the check", "ratio"]
    start_table(f"check_numerics on Flan-T5 small in fp16, JAX {jax.__version__}", columns)
    for case in CASES:
        runs = [[_in_fresh_process(case, way) for way in (False, True)] for _ in range(rounds)]
        seconds, megabytes = np.median(runs, axis=0).T
        times = [f"{seconds[0]:.1f} s", f"{seconds[1]:.1f} s", f"{seconds[1] / seconds[0]:.1f}"]
        sizes = [f"{size:.0f} MB" for size in megabytes]
        row([case, *times, *sizes, f"{megabytes[1] / megabytes[0]:.1f}"])


if __name__ == "__main__":
    main()
