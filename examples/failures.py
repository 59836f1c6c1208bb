"""Breaks one small transformer in twelve ways, and prints what gradjax says of each."""

import argparse
import functools
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.experimental import checkify

import gradjax

VOCABULARY = 16
WIDTH = 32
ROWS = 16
CONTEXT = 12
Batch = dict[str, Any]


def normalized(x: Array) -> Array:
    return x * WIDTH**0.5 / (jnp.linalg.norm(x, axis=-1, keepdims=True) + 1e-6)


class Block(nn.Module):
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, is_visible: Array) -> Array:
        dense = functools.partial(nn.Dense, WIDTH, dtype=self.dtype)
        query, key, value = (dense(name=n)(normalized(x)) for n in ("query", "key", "value"))
        logits = (query @ key.mT).astype(jnp.float32) / WIDTH**0.5
        x += jax.nn.softmax(jnp.where(is_visible, logits, -jnp.inf)) @ value
        return x + dense(name="down")(nn.relu(dense(name="up")(normalized(x))))


class Transformer(nn.Module):
    dtype: Any = jnp.float32
    has_batch_norm: bool = False

    @nn.compact
    def __call__(self, tokens: Array, is_real: Array) -> Array:
        x = nn.Embed(VOCABULARY, WIDTH, name="embed")(tokens)
        x += self.param("positions", nn.initializers.normal(0.2), (CONTEXT, WIDTH))
        if self.has_batch_norm:
            x = nn.BatchNorm(use_running_average=False, name="norm")(x)
        is_visible = jnp.tri(CONTEXT, dtype=bool) & is_real[:, None, :]
        for name in ("block0", "block1"):
            x = Block(self.dtype, name=name)(x, is_visible)
        return nn.Dense(VOCABULARY, name="head")(normalized(x))


class State(gradjax.TrainState):
    batch_stats: Any = None


def batches(steps: int, seed: int = 0) -> Batch:
    """The task is to repeat the token from two places back. A tenth of the labels is noise."""
    rng = np.random.default_rng(seed)
    tokens = rng.integers(1, VOCABULARY, (steps, ROWS, CONTEXT), np.int32)
    labels = np.concatenate([tokens[..., :2], tokens[..., :-2]], axis=-1)
    return {
        "tokens": tokens,
        "labels": np.where(rng.random(tokens.shape) < 0.1, 0, labels),
        "is_real": np.ones(tokens.shape, bool),
        "weights": np.ones((steps, ROWS), np.float32),
    }


def batch_at(data: Batch, step: int) -> Batch:
    return {name: array[step] for name, array in data.items()}


def loss_fn(params: Any, batch: Batch, state: State) -> tuple[Array, Any]:
    variables = {"params": params, "batch_stats": state.batch_stats or {}}
    logits, written = state.apply_fn(
        variables, batch["tokens"], batch["is_real"], mutable="batch_stats"
    )
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
    return jnp.mean(losses.mean(1) * batch["weights"]), written.get("batch_stats") or None


@jax.jit
def train_step(state: State, batch: Batch) -> tuple[State, dict[str, Array]]:
    grad_fn = gradjax.value_and_grad(loss_fn, has_aux=True)
    (loss, batch_stats), grads, stats = grad_fn(state.params, batch, state, state=state)
    state = state.apply_gradients(grads=grads, stats=stats)
    # This is the mistake behind the poisoned statistics: `apply_gradients` should set them.
    state = state.replace(batch_stats=batch_stats)
    return state, {"loss": loss, **gradjax.metrics(state)}


activation_stats = gradjax.activation_stats(loss_fn, has_aux=True, backward=False)


def train(state: State, data: Batch, probes: bool = False) -> tuple[State, list[dict[str, Any]]]:
    """With `probes`, every tenth row of the history has the figures of the activations too."""
    history = []
    for step in range(len(data["tokens"])):
        batch = batch_at(data, step)
        is_probed = probes and step % 10 == 0
        figures = activation_stats(state.params, batch, state, state=state) if is_probed else {}
        state, metrics = train_step(state, batch)
        history.append(metrics | figures)
    return state, jax.device_get(history)


def watched(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    chain = optax.chain(gradjax.clip_by_global_norm(1.0), optimizer)
    return gradjax.track_layers(gradjax.skip_spikes(chain, window=32))


MODEL = Transformer()
ADAM = watched(optax.adam(3e-3))


@functools.partial(jax.jit, static_argnames=("model", "tx"))
def start(seed: int = 0, model: Transformer = MODEL, tx: Any = ADAM) -> State:
    batch = batch_at(batches(1), 0)
    variables = model.init(jax.random.key(seed), batch["tokens"], batch["is_real"])
    loss_scale = gradjax.static_loss_scale(128) if model.dtype == jnp.float16 else None
    return State.create(apply_fn=model.apply, tx=tx, loss_scale=loss_scale, **variables)


def edited(state: State, path: str, edit: Callable[[Array], Array]) -> State:
    """The state, with `edit` applied to the parameters under `path`."""

    def visit(keys: Any, leaf: Array) -> Array:
        is_under = jax.tree_util.keystr(keys, simple=True, separator="/").startswith(path)
        return edit(leaf) if is_under else leaf

    return state.replace(params=jax.tree.map_with_path(visit, state.params))


class Failure(NamedTuple):
    """What gradjax's one or two calls say, and the arguments of the step that went wrong."""

    answers: list[str]
    state: State
    batch: Batch


def replayed(state: State, batch: Batch) -> Failure:
    """A step that the guard drops: `explain` says so, and `check_numerics` finds the line."""
    state, _ = train_step(state, batch)
    report = gradjax.check_numerics(train_step)(state, batch)
    return Failure([gradjax.explain(state), str(report)], state, batch)


def bad_example() -> Failure:
    data = batches(40)
    data["weights"][30, 5] = 1000
    state, _ = train(start(), data)
    norms_of = gradjax.example_norms(lambda params, row: loss_fn(params, row, state)[0])
    _, norms = jax.jit(norms_of)(state.params, batch_at(data, 30), state=state)
    factor = norms.max() / np.median(norms)
    row = f"example_norms: row {norms.argmax()} has {factor:.0f} times the median norm."
    return Failure([gradjax.explain(state), row], state, batch_at(data, 30))


def forward_overflow() -> Failure:
    state = start(model=Transformer(jnp.float16))
    for layer in ("block1/up", "block1/down"):
        state = edited(state, layer, lambda weights: 300 * weights)
    return replayed(state, batch_at(batches(1), 0))


def backward_nan() -> Failure:
    """The padding token's embedding is zero, and the norm of a zero vector has no derivative."""
    state = edited(start(), "embed", lambda table: table.at[0].set(0))
    batch = batch_at(batches(1), 0)
    batch["tokens"][3, 7] = 0
    return replayed(edited(state, "positions", jnp.zeros_like), batch)


def token_out_of_range() -> Failure:
    batch = batch_at(batches(1), 0)
    batch["tokens"][9, 4] = VOCABULARY
    return replayed(start(), batch)


def fully_masked_row() -> Failure:
    batch = batch_at(batches(1), 0)
    batch["is_real"][11] = False
    return replayed(start(), batch)


def infinite_rate() -> Failure:
    first = start(tx=watched(optax.adam(lambda count: 0.01 * count**-0.5)))
    state, _ = train(first, batches(3))
    batch = batch_at(batches(3), 0)
    report = gradjax.check_numerics(train_step)(first, batch)
    return Failure([gradjax.explain(state), str(report)], first, batch)


def rising_rate(count: Array) -> Array:
    return 3e-3 + 0.3 * jnp.clip((count - 150) / 600, 0, 1) ** 2


RISING = watched(optax.adam(rising_rate, b2=0.95))
TOO_HIGH = watched(optax.adam(0.1, b2=0.95))


def growing_logits() -> Failure:
    data = batches(800)
    state, history = train(start(tx=RISING), data, probes=True)
    return Failure([gradjax.explain(state, history=history)], state, batch_at(data, -1))


def plateau() -> Failure:
    """The loss levels off far above what a lower rate would reach."""
    data = batches(300)
    state, history = train(start(tx=TOO_HIGH), data, probes=True)
    return Failure([gradjax.explain(state, history=history)], state, batch_at(data, -1))


def stalled_bf16_weights() -> Failure:
    """The guard would keep these small steps, so this is a plain optax state without one."""
    tx = watched(optax.adam(2e-5))
    params = optax.tree.cast(start().params, jnp.bfloat16)
    answer = gradjax.explain({"params": params, "opt_state": tx.init(params)})
    state = State.create(apply_fn=MODEL.apply, params=params, tx=tx)
    return Failure([answer], state, batch_at(batches(1), 0))


def layer_without_gradient() -> Failure:
    state = edited(start(), "block0/up/bias", lambda bias: bias - 100)
    state, _ = train(state, batches(10))
    return Failure([gradjax.explain(state)], state, batch_at(batches(1), 0))


def poisoned_statistics() -> Failure:
    data = batches(10)
    data["tokens"][4, 0, 0] = VOCABULARY
    state, _ = train(start(model=Transformer(has_batch_norm=True), tx=optax.adam(3e-3)), data)
    return Failure([gradjax.explain(state)], state, batch_at(data, -1))


def one_seed_of_eight() -> Failure:
    data = [batch_at(batches(1, seed), 0) for seed in range(8)]
    data[6]["weights"][0] = np.inf
    states = jax.vmap(start)(jnp.arange(8))
    step = jax.jit(jax.vmap(train_step))
    batch = jax.tree.map(lambda *arrays: np.stack(arrays), *data)
    for _ in range(100):
        states, _ = step(states, batch)
    return Failure([gradjax.explain(states)], states, batch)


FAILURES = {
    failure.__name__: failure
    for failure in [
        *(bad_example, forward_overflow, backward_nan, token_out_of_range, fully_masked_row),
        *(infinite_rate, growing_logits, plateau, stalled_bf16_weights),
        *(layer_without_gradient, poisoned_statistics, one_seed_of_eight),
    ]
}


def other_tools(failure: Failure) -> list[str]:
    """What JAX's own two tools say of the same step."""
    step = jax.vmap(train_step) if failure.state.step.ndim else train_step
    try:
        jax.clear_caches()
        with jax.debug_nans(True):
            step(failure.state, failure.batch)
        debug_nans = "nothing"
    except FloatingPointError as error:
        # For a backward pass, the error's cause has the forward line.
        trace = traceback.extract_tb((error.__cause__ or error).__traceback__)
        frame = [frame for frame in trace if frame.filename == __file__][-1]
        debug_nans = f"{str(error).splitlines()[0]}, at line {frame.lineno}: {frame.line}"
    checked = checkify.checkify(step, checkify.float_checks)
    found = jax.jit(checked)(failure.state, failure.batch)[0].get()
    return [f"jax.debug_nans: {debug_nans}", f"checkify: {found or 'nothing'}"]


def main(argv: list[str] | None = None) -> dict[str, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--failures", nargs="+", choices=FAILURES, default=list(FAILURES))
    parser.add_argument("--compare", action="store_true", help="also ask debug_nans and checkify")
    args = parser.parse_args(argv)
    answers = {}
    for name in args.failures:
        failure = FAILURES[name]()
        answers[name] = failure.answers + (other_tools(failure) if args.compare else [])
        print(f"=== {name.replace('_', ' ')}", *answers[name], sep="\n\n", end="\n\n")
    return answers


if __name__ == "__main__":
    main()
