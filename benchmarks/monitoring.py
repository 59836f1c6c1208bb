"""What `monitor` adds to a training step, on calls that log nothing and on calls that log."""

import argparse
from typing import Any

import jax
import optax

import gradjax
from benchmarks.jax_cases import CHAIN
from benchmarks.timing import compiled, milliseconds, race_in_cycles, ratio, row, start_table
from benchmarks.training_step import CYCLE, MODELS, Task

PEER = "without monitor"
NEVER = 2**30


def report(args: argparse.Namespace) -> None:
    task = MODELS[args.models[0]]()
    # A modest scale, so that no step is skipped, which would be logged.
    scale = gradjax.dynamic_loss_scale(256.0)
    guard = gradjax.skip_nonfinite(
        optax.chain(gradjax.track_noise_scale(), CHAIN), loss_scale=scale
    )
    optimizers = {
        PEER: guard,
        "a call that logs nothing": gradjax.monitor(guard, _discard, every=NEVER),
        "a call that logs": gradjax.monitor(guard, _discard, every=1),
    }
    field = {who: compiled(*_case(task, tx), task.batch, loop=1) for who, tx in optimizers.items()}
    # A second contender that runs the same program shows how sharp the measurement is.
    field[f"{PEER}, again"] = field[PEER].twin()
    seconds = race_in_cycles(field, args.rounds, CYCLE)

    header = ["", "ms", f"÷ {PEER}", "compile s", f"temporaries ÷ {PEER}"]
    start_table(f"monitor. {task.title} tokens", header)
    for who, contender in field.items():
        time = ratio(seconds[who], seconds[PEER], digits=3)
        compiling = f"{contender.compile_seconds:.1f}"
        temporaries = f"{contender.temporary_bytes / field[PEER].temporary_bytes:.3f}"
        row([who, milliseconds(seconds[who]), time, compiling, temporaries])


def _discard(step: int, metrics: dict[str, Any]) -> None:
    """A log that takes no time of its own."""


def _case(task: Task, tx: optax.GradientTransformation) -> tuple:
    def step(carry: tuple, batch: Any) -> tuple:
        params, state = carry
        grad_fn = gradjax.value_and_grad(task.loss_fn, microbatches=task.microbatches)
        _, grads, stats = grad_fn(params, batch, state=state)
        updates, state = tx.update(grads, state, params, stats=stats)
        return optax.apply_updates(params, updates), state

    return step, (task.params, jax.jit(tx.init)(task.params))
