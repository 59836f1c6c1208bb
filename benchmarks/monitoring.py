"""What `monitor` adds to a training step, on calls that log nothing and on calls that log."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import optax

import gradjax
from benchmarks.jax_cases import CHAIN
from benchmarks.timing import compiled, milliseconds, race_in_cycles, ratio, row, start_table
from benchmarks.training_step import CYCLE, MODELS

PEER = "without monitor"
# A modest scale, so that no step is skipped, which would be logged.
INIT_SCALE = 256.0


def report(args: argparse.Namespace) -> None:
    task = MODELS[args.models[0]]()
    grad_fn = gradjax.value_and_grad(
        task.loss_fn, microbatches=task.microbatches, weight_fn=task.weight_fn
    )

    def update(tx: Any, carry: tuple, grads: Any, stats: gradjax.GradientStats) -> tuple:
        params, state = carry
        updates, state = tx.update(grads, state, params, stats=stats)
        return optax.apply_updates(params, updates), state

    def step(tx: Any, carry: tuple, batch: Any) -> tuple:
        params, state = carry
        _, grads, stats = grad_fn(params, batch, state=state)
        return update(tx, carry, grads, stats)

    tx = optax.chain(gradjax.track_noise_scale(), CHAIN)
    guard = gradjax.skip_nonfinite(tx, loss_scale=gradjax.dynamic_loss_scale(INIT_SCALE))
    carry = task.params, jax.jit(guard.init)(task.params)
    _table(f"{task.title} tokens", args.rounds, guard, step, carry, task.batch)
    # The price is the same without the gradients, and stands out more clearly from the noise.
    _, grads, stats = jax.jit(grad_fn)(task.params, task.batch, state=carry[1])
    title = f"That step's update alone, with {len(jax.tree.leaves(carry))} arrays of state"
    _table(title, args.rounds, guard, update, carry, grads, stats)


def _table(title: str, rounds: int, guard: Any, step: Callable[..., Any], *arguments: Any) -> None:
    optimizers = {
        PEER: guard,
        "a call that logs nothing": gradjax.monitor(guard, _discard, every=2**30),
        "a call that logs": gradjax.monitor(guard, _discard, every=1),
    }
    field = {
        who: compiled(functools.partial(step, tx), *arguments, loop=1)
        for who, tx in optimizers.items()
    }
    # A second contender that runs the same program shows how sharp the measurement is.
    field[f"{PEER}, again"] = field[PEER].twin()
    seconds = race_in_cycles(field, rounds, CYCLE)

    start_table(f"monitor. {title}", ["", "ms", f"÷ {PEER}", "compile s"])
    for who, contender in field.items():
        time = ratio(seconds[who], seconds[PEER], digits=3)
        row([who, milliseconds(seconds[who]), time, f"{contender.compile_seconds:.1f}"])


def _discard(step: int, metrics: dict[str, Any]) -> None:
    """A log that takes no time of its own."""
