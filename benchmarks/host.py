"""The host's share of each function: the time to trace it, and to start a compiled call of it."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import gradjax
from benchmarks import trees
from benchmarks.jax_cases import ADAMW, CHAIN, OPTAX_CHAIN, flax_state
from benchmarks.timing import row, start_table

OPTAX_GUARD = optax.apply_if_finite(OPTAX_CHAIN, 100)
OPTAX_BATCH = optax.apply_if_finite(optax.MultiSteps(OPTAX_CHAIN, 4), 100)
WATCHED = gradjax.track_layers(gradjax.skip_spikes(CHAIN))


def _before_adamw(transform: optax.GradientTransformation) -> optax.GradientTransformation:
    return optax.chain(transform, ADAMW)


# Each optimizer, which gets a guard, and the nearest that optax has.
PAIRS = {
    "clip_by_global_norm": (CHAIN, OPTAX_GUARD),
    "clip_by_value": (_before_adamw(gradjax.clip_by_value(1.0)), OPTAX_GUARD),
    "clip_by_zscore": (_before_adamw(gradjax.clip_by_zscore()), OPTAX_GUARD),
    "clip_by_quantile": (_before_adamw(gradjax.clip_by_quantile()), OPTAX_GUARD),
    "clip_by_leaf_history": (_before_adamw(gradjax.clip_by_leaf_history()), OPTAX_GUARD),
    "scale_by_ema_norm": (_before_adamw(gradjax.scale_by_ema_norm()), OPTAX_GUARD),
    "adaptive_grad_clip": (
        _before_adamw(gradjax.adaptive_grad_clip(0.01)),
        optax.apply_if_finite(_before_adamw(optax.adaptive_grad_clip(0.01)), 100),
    ),
    "adascale": (
        gradjax.adascale(CHAIN, base_batch_size=1, consecutive=True, batch_size=8),
        OPTAX_GUARD,
    ),
    "skip_spikes and track_layers": (WATCHED, OPTAX_GUARD),
    "accumulate": (gradjax.accumulate(CHAIN, 4), OPTAX_BATCH),
    "the pre-training chain": (gradjax.adaptive_batch(WATCHED, max_every=8), OPTAX_BATCH),
}
# A step, and the arguments to call it with.
Case = tuple[Callable[..., Any], tuple[Any, ...]]


def report(args: argparse.Namespace) -> None:
    for name in ["tiny"] if args.quick else ["gpt2-25m", "experts"]:
        params = jax.eval_shape(functools.partial(trees.fill, trees.TREES[name], "float32", 0))
        count = len(jax.tree.leaves(params))
        start_table(
            f"Seconds to trace an update of {count} leaves", ["", "gradjax", "optax", "ratio"]
        )
        for who, (ours, theirs) in PAIRS.items():
            _compare(who, _train_state(ours, params, True), _train_state(theirs, params, False))
        guarded = gradjax.skip_nonfinite(CHAIN)
        _compare("the clip in plain optax", _plain(guarded, params), _plain(OPTAX_GUARD, params))
        _compare(
            "the clip in NNX", _in_nnx(guarded, params, True), _in_nnx(OPTAX_GUARD, params, False)
        )
        halves = jax.eval_shape(lambda tree: optax.tree.cast(tree, jnp.bfloat16), params)
        _compare(
            "the clip on bf16 weights",
            _train_state(CHAIN, halves, True),
            _train_state(OPTAX_GUARD, halves, False),
        )
        _compare("value_and_grad", *_gradients(params))


def _compare(who: str, ours: Case, theirs: Case) -> None:
    seconds = []
    for step, arguments in (ours, theirs):
        jax.clear_caches()
        started = time.perf_counter()
        jax.jit(step).trace(*arguments)
        seconds.append(time.perf_counter() - started)
    row([who, *(f"{own:.2f}" for own in [*seconds, seconds[0] / seconds[1]])])


def _train_state(tx: optax.GradientTransformation, params: Any, is_ours: bool) -> Case:
    create = functools.partial(gradjax.TrainState.create, apply_fn=None) if is_ours else flax_state
    state = jax.eval_shape(lambda params: create(params=params, tx=tx), params)
    return lambda state, grads: state.apply_gradients(grads=grads), (state, params)


def _plain(tx: optax.GradientTransformation, params: Any) -> Case:
    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step, (params, jax.eval_shape(tx.init, params), params)


def _in_nnx(tx: optax.GradientTransformation, params: Any, is_ours: bool) -> Case:
    def create(params: Any) -> tuple[Any, nnx.Optimizer]:
        model = nnx.Dict(weights=nnx.data(jax.tree.map(nnx.Param, params)))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    def step(model: Any, optimizer: nnx.Optimizer, grads: Any) -> Any:
        if is_ours:
            gradjax.nnx.apply_gradients(model, optimizer, nnx.state(grads))
        else:
            optimizer.update(model, nnx.state(grads))
        return model, optimizer

    model, optimizer = jax.eval_shape(create, params)
    return step, (model, optimizer, nnx.clone(model))


def _gradients(params: Any) -> tuple[Case, Case]:
    def loss_fn(params: Any, batch: jax.Array) -> jax.Array:
        return sum(jnp.tanh(leaf * batch.mean()).mean() for leaf in jax.tree.leaves(params))

    ours = functools.partial(gradjax.value_and_grad(loss_fn, microbatches=2), state=None)
    theirs = optax.microbatch(jax.grad(loss_fn), 1, 4, optax.microbatching.AccumulationType.MEAN)
    return (ours, (params, jnp.ones(8))), (theirs, (params, jnp.ones(8)))
