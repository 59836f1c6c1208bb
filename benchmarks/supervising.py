"""What `supervise` adds to a healthy training loop."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import gradjax
from benchmarks.jax_cases import CHAIN
from benchmarks.timing import Contender, milliseconds, race_in_cycles, ratio, row, start_table
from benchmarks.training_step import MODELS, Task

# The default of `supervise`. A cycle of this many calls has one row and one snapshot.
EVERY = 50


def report(args: argparse.Namespace) -> None:
    for name in args.models:
        task = MODELS[name]()
        field = _contenders(task)
        seconds = race_in_cycles(field, max(args.rounds // 3, 1), EVERY)
        start_table(f"supervise. {task.title} tokens", ["", "ms", "÷ bare"])
        for who in field:
            row([who, milliseconds(seconds[who]), ratio(seconds[who], seconds["bare"], digits=3)])


def _contenders(task: Task) -> dict[str, Contender]:
    options = {"microbatches": task.microbatches, "weight_fn": task.weight_fn}
    grad_fn = gradjax.value_and_grad(task.loss_fn, **options)
    stats = gradjax.activation_stats(task.loss_fn)
    # With this threshold and this scale, no step is dropped.
    tx = gradjax.skip_spikes(optax.chain(CHAIN, gradjax.rate_factor()), threshold=1e9)
    scale = gradjax.dynamic_loss_scale(256.0)

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(state: gradjax.TrainState, batch: Any) -> tuple:
        loss, grads, stats = grad_fn(state.params, batch, state=state)
        return state.apply_gradients(grads=grads, stats=stats), loss

    def probe(state: gradjax.TrainState, batch: Any) -> dict[str, Any]:
        return stats(state.params, batch, state=state)

    def looping(step: Callable[..., Any]) -> Contender:
        params = jax.tree.map(jnp.copy, task.params)
        state = gradjax.TrainState.create(apply_fn=None, params=params, tx=tx, loss_scale=scale)

        def run() -> None:
            nonlocal state
            state, _ = jax.block_until_ready(step(state, task.batch))

        return Contender(run)

    return {
        "bare": looping(train_step),
        "bare, again": looping(train_step),
        "supervised": looping(gradjax.supervise(train_step)),
        "with activation_stats as the probe": looping(gradjax.supervise(train_step, probe)),
    }
