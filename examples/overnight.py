"""Leaves a small transformer alone with trouble, under plain optax, skip_spikes and supervise."""

import argparse
import functools
import itertools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training import train_state
from jax import Array
from matplotlib.figure import Figure

import byte_lm
import gradjax

ROWS = 16
CONTEXT = 32
CORRUPT_BATCHES = 200
PROTECTIONS = ("plain optax", "skip_spikes", "supervise")
# The factor by which the rate is too high in each of the troubles.
TROUBLES = {
    "none": 1,
    "rate x10": 10,
    "rate x30": 30,
    "corrupt ids": 1,
    "random bytes": 1,
    "infinity": 1,
    "huge weight": 1,
    "hopeless": 1,
}


class WithoutAttention(nn.Module):
    """Predicts each byte from the four before it."""

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = nn.Conv(128, 4, padding="CAUSAL")(nn.Embed(256, 32)(tokens))
        for _ in range(2):
            x += nn.Dense(128)(nn.relu(nn.Dense(128)(nn.LayerNorm()(x))))
        return nn.Dense(256)(nn.LayerNorm()(x))


def hidden_matrices(params: optax.Params) -> Any:
    """Muon takes the kernels of the blocks, and leaves the rest to AdamW."""

    def axes(path: Any, leaf: Array) -> Any:
        is_head = leaf.shape[-1] == 256 and path[0].key == f"Dense_{2 * TRANSFORMER.layers}"
        if path[-1].key != "kernel" or is_head:
            return None
        inputs = 2 if path[-2].key == "out" else 1
        return optax.contrib.MuonDimensionNumbers(
            tuple(range(inputs)), tuple(range(inputs, leaf.ndim))
        )

    return jax.tree.map_with_path(axes, params)


ADAMW = functools.partial(optax.adamw, b2=0.99)
MUON = functools.partial(
    optax.contrib.muon, consistent_rms=0.2, muon_weight_dimension_numbers=hidden_matrices
)
TRANSFORMER = byte_lm.Transformer(width=64, layers=2)
SETUPS = {
    "adamw": (TRANSFORMER, ADAMW),
    "muon": (TRANSFORMER, MUON),
    "no-attention": (WithoutAttention(), ADAMW),
}


def scale_by_argument() -> optax.GradientTransformationExtraArgs:
    """The peak rate is an argument of the step, so that all runs share one compiled program."""

    def update(updates: Any, state: Any, params: Any, *, rate: Array, **_: Any) -> tuple[Any, Any]:
        return optax.tree.scale(rate, updates), state

    return optax.GradientTransformationExtraArgs(optax.identity().init, update)


class Program(NamedTuple):
    start: Callable[..., Any]
    train_step: Callable[..., Any]
    probe: Callable[..., Any]
    evaluate: Callable[..., Any]


@functools.cache
def program(setup: str, is_plain: bool, steps: int) -> Program:
    model, optimizer = SETUPS[setup]
    tx = optax.chain(optimizer(byte_lm.schedule(1.0, steps)), scale_by_argument())
    if is_plain:
        tx = optax.chain(optax.clip_by_global_norm(1.0), tx)
    else:
        tx = optax.chain(gradjax.clip_by_global_norm(1.0), tx, gradjax.rate_factor())
        tx = gradjax.skip_spikes(tx)

    def start(seed: int) -> Any:
        params = model.init(jax.random.key(seed), np.zeros((1, CONTEXT), np.int32))["params"]
        cls = train_state.TrainState if is_plain else gradjax.TrainState
        return cls.create(apply_fn=None, params=params, tx=tx)

    def loss_fn(params: optax.Params, windows: Array) -> Array:
        return byte_lm.next_byte_loss(model.apply({"params": params}, windows[:, :-1]), windows)

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(state: Any, windows: Array, rate: float) -> tuple[Any, Array]:
        loss, grads = jax.value_and_grad(loss_fn)(state.params, windows)
        if not is_plain:
            extra_args = {"value": loss, "rate": rate}
            return state.apply_gradients(grads=grads, extra_args=extra_args), loss
        updates, opt_state = tx.update(grads, state.opt_state, state.params, rate=rate)
        params = optax.apply_updates(state.params, updates)
        return state.replace(step=state.step + 1, params=params, opt_state=opt_state), loss

    stats = gradjax.activation_stats(loss_fn, backward=False)

    def probe(state: Any, windows: Array, rate: float) -> dict[str, Any]:
        return stats(state.params, windows, state=state)

    return Program(jax.jit(start), train_step, probe, jax.jit(loss_fn))


class Run(NamedTuple):
    """The held-out loss at the end, the loss of each call, and what `supervise` has said."""

    loss: float
    losses: np.ndarray
    rollbacks: list[int]
    last_words: str | None


def with_huge_weight(state: Any) -> Any:
    """Writes to the output layer. A huge weight in an inner layer is soon switched off."""
    params = jax.tree.map(lambda leaf: leaf, state.params)
    head = params[max(name for name in params if name.startswith("Dense"))]
    head["bias"] = head["bias"].at[0].set(1e4)
    return state.replace(params=params)


def run(setup: str, protection: str, trouble: str, rate: float, seed: int, steps: int) -> Run:
    """Trains until the state has taken `steps` steps. The trouble comes after 41% of them."""
    start, step, probe, evaluate = program(setup, protection == "plain optax", steps)
    rollbacks = []

    def on_incident(incident: Any) -> None:
        if incident.kind == "rollback":
            rollbacks.append(incident.step)

    if protection == "supervise":
        step = gradjax.supervise(step, probe, on_incident=on_incident)
    train, held_out = byte_lm.load_text(None, CONTEXT)
    onset = int(0.41 * steps)
    state = start(seed)
    losses = []
    last_words = None
    while state.step < steps:
        call = len(losses)
        windows = byte_lm.sample(train, ROWS, CONTEXT, (seed, call))
        is_corrupt = onset <= call < onset + CORRUPT_BATCHES
        if (trouble == "corrupt ids" and is_corrupt) or (trouble == "hopeless" and call >= onset):
            windows[0, 0] = 999
        if trouble == "random bytes" and is_corrupt:
            windows = np.random.default_rng(call).integers(256, size=windows.shape, dtype=np.int32)
        if trouble == "huge weight" and call == onset:
            state = with_huge_weight(state)
        is_infinite = trouble == "infinity" and call == onset
        try:
            state, loss = step(state, windows, np.inf if is_infinite else rate * TROUBLES[trouble])
        except FloatingPointError as error:
            last_words = str(error)
            break
        losses.append(loss)
    loss = float(evaluate(state.params, byte_lm.sample(held_out, 1024, CONTEXT, 0)))
    return Run(loss, np.array(losses), rollbacks, last_words)


def summary(runs: list[Run], clean: list[Run], steps: int) -> str:
    """The loss against that of the same seed's clean run, and the calls beyond `steps`."""
    if all(own.last_words for own in runs):
        return f"stops after {len(runs[0].losses)} calls"
    excess = [own.loss / other.loss - 1 for own, other in zip(runs, clean, strict=True)]
    if not np.isfinite(excess).any():
        return "NaN"
    calls = max(len(own.losses) for own in runs) / steps - 1
    more_calls = f", {calls:.0%} more calls" if calls > 0 else ""
    stops = sum(own.last_words is not None for own in runs)
    text = f"{np.mean(excess):+.1%} ({min(excess):+.1%} to {max(excess):+.1%}){more_calls}"
    return text + (f", {stops} stopped" if stops else "")


def plot(runs: dict[tuple[str, str], list[Run]], troubles: list[str], path: Path) -> None:
    """The first seed's training loss, as the median of every ten calls."""
    figure = Figure(figsize=(3.4 * len(troubles), 3.1), layout="constrained")
    row = figure.subplots(1, len(troubles), sharey=True, squeeze=False)[0]
    colours = dict(zip(PROTECTIONS, ["tab:red", "tab:orange", "tab:blue"], strict=True))
    for axes, trouble in zip(row, troubles, strict=True):
        for protection, colour in colours.items():
            own = runs[trouble, protection][0]
            losses = np.median(own.losses[: len(own.losses) // 10 * 10].reshape(-1, 10), axis=1)
            label = f"{protection}: {own.loss:.2f}"
            axes.plot(10 * np.arange(len(losses)) + 5, losses, color=colour, label=label)
        for call in own.rollbacks:
            axes.axvline(call, color="tab:blue", linestyle=":", linewidth=1)
        axes.set(title=trouble, xlabel="call (dotted: a rollback)", ylim=(1, 4.5))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(title="held-out loss", fontsize="small", title_fontsize="small")
    row[0].set_ylabel("training loss")
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> dict[tuple[str, str], list[Run]]:
    parser = argparse.ArgumentParser(description=__doc__)
    flag = parser.add_argument
    flag("--setup", choices=SETUPS, default="adamw", help="the model and the optimizer")
    flag("--troubles", nargs="+", choices=list(TROUBLES)[1:], default=list(TROUBLES)[1:])
    flag("--rates", nargs="+", type=float, default=[0.002, 0.004, 0.008, 0.016], help="to tune")
    flag("--seeds", type=int, default=3)
    flag("--steps", type=int, default=1500)
    flag("--plot", type=Path, default=Path("overnight.png"), help="where to write the figure")
    args = parser.parse_args(argv)
    logging.getLogger("gradjax").setLevel(logging.CRITICAL)

    def over_seeds(protection: str, trouble: str, rate: float) -> list[Run]:
        seeds = range(args.seeds)
        return [run(args.setup, protection, trouble, rate, seed, args.steps) for seed in seeds]

    tuned = {rate: over_seeds("plain optax", "none", rate) for rate in args.rates}
    means = {rate: np.mean([own.loss for own in runs]) for rate, runs in tuned.items()}
    rate = min(means, key=means.get)
    print("Held-out loss by rate:", ", ".join(f"{own:g}: {x:.3f}" for own, x in means.items()))
    print(f"\n| Trouble | {' | '.join(PROTECTIONS)} |\n|---|---|---|---|")
    runs = {("none", "plain optax"): tuned[rate]}
    for trouble in ["none", *args.troubles]:
        for key in itertools.product([trouble], PROTECTIONS):
            runs[key] = runs.get(key) or over_seeds(key[1], trouble, rate)
        cells = [summary(runs[trouble, own], tuned[rate], args.steps) for own in PROTECTIONS]
        print(f"| {trouble} | {' | '.join(cells)} |", flush=True)
    if "hopeless" in args.troubles:
        print(f"\n{runs['hopeless', 'supervise'][0].last_words}")
    drawn = [own for own in ("rate x30", "corrupt ids", "huge weight") if own in args.troubles]
    plot(runs, drawn or args.troubles[:3], args.plot)
    return runs


if __name__ == "__main__":
    main()
