"""The host's share of each function: the time to trace it, and to start a compiled call of it."""

import argparse
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import gradjax
from benchmarks import trees
from benchmarks.jax_cases import ADAMW, CHAIN, OPTAX_CHAIN, flax_state
from benchmarks.timing import Contender, clock, row, start_table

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
    # On the tiny tree, a compiled call is nearly all the host's work.
    tables = [("ms for a call", "tiny", _calling), ("Seconds to trace", "experts", _tracing)]
    for title, name, measure in tables:
        shapes = trees.TREES["tiny" if args.quick else name]
        params = jax.eval_shape(functools.partial(trees.fill, shapes, "float32", 0))
        start_table(f"{title}, with {len(shapes)} leaves", ["", "gradjax", "optax", "ratio"])
        for who, *cases in itertools.islice(_comparisons(params), 1 if args.quick else None):
            ours, theirs = (measure(*case) for case in cases)
            row([who, *(f"{figure:.3g}" for figure in (ours, theirs, ours / theirs))])


def _comparisons(params: Any) -> Iterator[tuple[str, Case, Case]]:
    for who, (ours, theirs) in PAIRS.items():
        yield who, _train_state(ours, params, True), _train_state(theirs, params, False)
    guarded = gradjax.skip_nonfinite(CHAIN)
    halves = jax.eval_shape(lambda tree: optax.tree.cast(tree, jnp.bfloat16), params)
    yield "a clip in plain optax", _plain(guarded, params), _plain(OPTAX_GUARD, params)
    yield "a clip in NNX", _in_nnx(guarded, params, True), _in_nnx(OPTAX_GUARD, params, False)
    yield (
        "bf16 weights",
        _train_state(CHAIN, halves, True),
        _train_state(OPTAX_GUARD, halves, False),
    )
    yield "value_and_grad", *_gradients(params)


def _tracing(step: Callable[..., Any], arguments: tuple[Any, ...]) -> float:
    jax.clear_caches()
    return clock(Contender(lambda: jax.jit(step).trace(*arguments)))


def _calling(step: Callable[..., Any], arguments: tuple[Any, ...]) -> float:
    arrays = jax.tree.map(lambda shape: jnp.ones(shape.shape, shape.dtype), arguments)
    jitted = jax.jit(step)
    contender = Contender(lambda: jax.block_until_ready(jitted(*arrays)))
    return 1e3 * statistics.median(clock(contender) for _ in range(200))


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
