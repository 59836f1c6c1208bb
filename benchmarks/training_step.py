"""A whole training step, bare and with everything on."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

import gradjax
from benchmarks.jax_cases import ADAMW, CHAIN, flax_state
from benchmarks.timing import (
    Contender,
    compiled,
    milliseconds,
    race_in_cycles,
    ratio,
    row,
    start_table,
)
from examples import byte_lm, gpt2

# One step in ten also takes the norms of the weights and updates.
CYCLE = 10
# XLA for CPUs gets fresh pages for its temporaries at each call, which a step in calls pays for.
IN_CALLS = "bare, with a call of MultiSteps for each microbatch"


class Task(NamedTuple):
    title: str
    loss_fn: Callable[[Any, Any], Array]
    params: Any
    batch: Any
    microbatches: int
    weight_fn: Callable[[Any], Array] | None = None


def byte_task(width: int, layers: int, precision: str, rows: int, microbatches: int) -> Task:
    model = byte_lm.Transformer(width, layers, byte_lm.DTYPES[precision])

    def loss_fn(params: optax.Params, windows: Array) -> Array:
        return byte_lm.next_byte_loss(model.apply(params, windows[:, :-1]), windows)

    return Task(
        f"The example's transformer, {layers} layers of width {width}, {precision}, {rows} × 64",
        loss_fn,
        params=jax.jit(model.init)(jax.random.key(0), np.zeros((1, 64), np.int32)),
        batch=jax.device_put(byte_lm.sample(byte_lm.load_text(None, 64)[0], rows, 64, 0)),
        microbatches=microbatches,
    )


def gpt2_task(config: gpt2.Config, rows: int, microbatches: int) -> Task:
    graph, params = nnx.split(nnx.jit(lambda: gpt2.GPT2(config, jnp.bfloat16, 0, nnx.Rngs(0)))())
    length = config.n_positions
    tokens = jax.random.randint(jax.random.key(0), (rows, length + 1), 0, config.vocab_size)
    return Task(
        f"GPT-2, {config.n_layer} layers of width {config.n_embd}, bf16, {rows} × {length}",
        lambda params, batch: gpt2.next_token_loss(nnx.merge(graph, params), batch),
        params=nnx.to_pure_dict(params),
        batch={"tokens": tokens, "is_target": jnp.ones((rows, length), bool)},
        microbatches=microbatches,
        weight_fn=lambda batch: batch["is_target"].sum(),
    )


MODELS = {
    "demo": functools.partial(byte_task, 96, 2, "fp16", 32, 2),
    "larger": functools.partial(byte_task, 256, 4, "fp32", 64, 4),
    "gpt2-small": functools.partial(gpt2_task, gpt2.Config(), 32, 4),
    "tiny": functools.partial(gpt2_task, gpt2.Config(32, 8, 8, 1, 2), 4, 2),
}


def report(args: argparse.Namespace) -> None:
    for name in args.models:
        task = MODELS[name]()
        title = f"{task.title} tokens in {task.microbatches} microbatches"
        start_table(title, ["", "ms", "÷ bare", "÷ bare in calls", "temporaries ÷ bare"])
        peers: dict[str, Contender] = {}
        # Each row is printed before the next program compiles, so a run that is cut short has some.
        for who, case in _cases(task, args.brief):
            contender = _contender(task, *case)
            if not peers:
                # A second contender that runs the same program shows how sharp the measurement is.
                peers[who] = contender.twin()
            _report_row(who, contender, peers, args.rounds)
            if who == IN_CALLS:
                peers[who] = contender


def _report_row(who: str, contender: Contender, peers: dict[str, Contender], rounds: int) -> None:
    seconds = race_in_cycles({**peers, "own": contender}, rounds, CYCLE)
    times = [ratio(seconds["own"], seconds[peer], digits=3) for peer in peers]
    temporaries = contender.temporary_bytes / peers["bare"].temporary_bytes
    row([who, milliseconds(seconds["own"]), *[*times, ""][:2], f"{temporaries:.3f}"])


def _contender(task: Task, step: Callable[..., Any], state: Any, calls: int = 1) -> Contender:
    """Its turn is the `calls` that together take the task's batch."""
    # A step is long enough to be timed from Python, even on an accelerator.
    one_call = compiled(step, state, task.batch, loop=1)
    return dataclasses.replace(one_call, run=lambda: [one_call.run() for _ in range(calls)])


def _cases(task: Task, brief: bool) -> list[tuple[str, tuple]]:
    value_and_grad = functools.partial(
        gradjax.value_and_grad, task.loss_fn, weight_fn=task.weight_fn
    )

    def bare_step(state: Any, batch: Any) -> Any:
        rows = len(jax.tree.leaves(batch)[0])
        mean = optax.microbatching.AccumulationType.MEAN
        grad_fn = optax.microbatch(jax.grad(task.loss_fn), 1, rows // task.microbatches, mean)
        return state.apply_gradients(grads=grad_fn(state.params, batch))

    def step(state: gradjax.TrainState, batch: Any) -> gradjax.TrainState:
        grad_fn = value_and_grad(microbatches=task.microbatches)
        _, grads, stats = grad_fn(state.params, batch, state=state)
        return state.apply_gradients(grads=grads, stats=stats)

    def next_microbatch(state: Any, batch: Any) -> Any:
        place = state.step % task.microbatches
        return jax.tree.map(lambda x: x.reshape(task.microbatches, -1, *x.shape[1:])[place], batch)

    def bare_call(state: Any, batch: Any) -> Any:
        grads = jax.grad(task.loss_fn)(state.params, next_microbatch(state, batch))
        return state.apply_gradients(grads=grads)

    def call(state: gradjax.TrainState, batch: Any) -> gradjax.TrainState:
        part = next_microbatch(state, batch)
        _, grads, stats = value_and_grad()(state.params, part, state=state)
        return state.apply_gradients(grads=grads, stats=stats)

    def ours(tx: optax.GradientTransformation, in_calls: bool = False) -> tuple:
        # A modest scale, so that no step is skipped and looks fast.
        scale = gradjax.dynamic_loss_scale(256.0)
        state = gradjax.TrainState.create(
            apply_fn=None, params=task.params, tx=tx, loss_scale=scale
        )
        return (call, state, task.microbatches) if in_calls else (step, state)

    # With this threshold, too, no step is dropped.
    tracked = gradjax.skip_spikes(optax.chain(gradjax.track_noise_scale(), CHAIN), threshold=1e9)
    layers = gradjax.track_layers(tracked)
    every = task.microbatches
    # adaptive_batch has a tracker of its own.
    watched = gradjax.track_layers(gradjax.skip_spikes(CHAIN, threshold=1e9))
    adaptive = gradjax.adaptive_batch(watched, min_every=every, max_every=every)
    multi_steps = flax_state(task.params, optax.MultiSteps(ADAMW, every))
    cases = [
        ("bare", (bare_step, flax_state(task.params, ADAMW))),
        ("loss scale, guard and clip", ours(CHAIN)),
        ("and skip_spikes and the noise scale", ours(tracked)),
        ("and track_layers", ours(layers)),
        (IN_CALLS, (bare_call, multi_steps, every)),
        (
            "all that, with a call of accumulate for each microbatch",
            ours(gradjax.accumulate(layers, every), in_calls=True),
        ),
        ("the same with adaptive_batch", ours(adaptive, in_calls=True)),
    ]
    return [*cases[:2], cases[3]] if brief else cases
