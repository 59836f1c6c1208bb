"""Fixed batches against `adaptive_batch`, on one budget of data. Each has a tuned learning rate."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure
from tqdm import tqdm

import byte_lm
import gradjax
from batch_tasks import TASKS

CALL_SIZE = 8
# The search for a rate starts here, and moves by this factor until the loss stops falling.
FIRST_RATE = 6e-3
RATE_FACTOR = 1.5


class Result(NamedTuple):
    """The held-out loss and the optimizer steps of each seed, and the first seed's batch sizes."""

    rate: float
    losses: np.ndarray
    steps: np.ndarray
    batch_sizes: np.ndarray


def optimizer(
    rate: Array, calls: int, fraction: float | None, max_every: int
) -> optax.GradientTransformation:
    """Both kinds of run follow one schedule, by the share of the data that they have used."""
    schedule = byte_lm.schedule(1.0, calls)
    clip = gradjax.clip_by_global_norm(1.0)
    if fraction is None:
        return optax.chain(clip, optax.adamw(lambda step: rate * schedule(step), b2=0.99))
    tx = optax.chain(clip, optax.adamw(rate, b2=0.99))
    return gradjax.adaptive_batch(
        tx, max_every=max_every, fraction=fraction, lr_multiplier=schedule
    )


def tuned(run: Callable[[float, int], tuple], seeds: int, search: bool) -> Result:
    """Finds the best rate on the first seed, and then runs the other seeds at it."""

    @functools.cache
    def at(notch: int) -> tuple:
        return run(FIRST_RATE * RATE_FACTOR**notch, 0)

    best = 0
    for direction in (-1, 1) if search else ():
        while at(best + direction)[0] < at(best)[0]:
            best += direction
    rate = FIRST_RATE * RATE_FACTOR**best
    losses, steps, sizes = zip(
        at(best), *(run(rate, seed) for seed in range(1, seeds)), strict=True
    )
    return Result(rate, np.array(losses), np.array(steps), sizes[0])


def steps_of_fixed_batches(fixed: list[Result], loss: float) -> float:
    """The steps at which the curve through the fixed runs has this loss, or NaN beyond its ends.

    The curve leaves out a run that took more steps than a better one, which would flatter us.
    """
    points: list[tuple[float, float]] = []
    for result in sorted(fixed, key=lambda result: result.losses.mean()):
        log_steps = np.log(result.steps.mean())
        if not points or log_steps < points[-1][1]:
            points.append((result.losses.mean(), log_steps))
    return float(np.exp(np.interp(loss, *np.transpose(points), left=np.nan, right=np.nan)))


def summary(result: Result) -> str:
    losses = result.losses
    loss = f"{losses.mean():#.4g} ({losses.min():#.4g} to {losses.max():#.4g})"
    return f"rate {result.rate:.4f}  loss {loss}  {result.steps.mean():5.0f} steps"


def saving(fixed: list[Result], adaptive: Result) -> str:
    loss = adaptive.losses.mean()
    needed = steps_of_fixed_batches(fixed, loss)
    if np.isfinite(needed):
        return (
            f"{adaptive.steps.mean() / needed - 1:+.0%} steps against {needed:.0f} at a fixed batch"
        )
    side = "below" if loss < fixed[0].losses.mean() else "above"
    return f"a loss {side} that of every fixed batch"


def draw(fixed: dict[int, Result], adaptive: dict[float, Result], path: Path) -> None:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    means = [(result.steps.mean(), result.losses.mean()) for result in fixed.values()]
    left.plot(*np.transpose(means), "o-", color="black", label="fixed batch")
    for (size, result), mean in zip(fixed.items(), means, strict=True):
        left.plot(result.steps, result.losses, ".", color="black", alpha=0.35)
        left.annotate(str(size), mean, (6, 6), textcoords="offset points")
    for fraction, result in adaptive.items():
        label = f"adaptive_batch(fraction={fraction:g})"
        (line,) = left.plot(result.steps.mean(), result.losses.mean(), "D", label=label)
        left.plot(result.steps, result.losses, ".", color=line.get_color(), alpha=0.5)
        used = CALL_SIZE * np.arange(1, len(result.batch_sizes) + 1)
        right.plot(used, np.where(result.batch_sizes > 0, result.batch_sizes, np.nan))
    left.set(xscale="log", xlabel="optimizer steps", ylabel="held-out loss")
    left.set_title("Equal data: the mean, and each seed")
    left.set_xticks([steps for steps, _ in means], [f"{steps:.0f}" for steps, _ in means])
    left.minorticks_off()
    left.legend()
    right.set(xlabel="examples used", ylabel="batch size", title="The batch of the first seed")
    figure.savefig(path, dpi=100)


def main(argv: list[str] | None = None) -> tuple[dict[int, Result], dict[float, Result]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=TASKS, default="bytes")
    parser.add_argument("--sequences", type=int, help="the budget of data, in examples")
    parser.add_argument("--batch-sizes", type=int, nargs="+")
    parser.add_argument("--fractions", type=float, nargs="+", default=[0.5, 1.0, 2.0])
    parser.add_argument("--max-every", type=int, default=32)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--untuned", action="store_true", help="keep the first rate for all")
    parser.add_argument("--plot", type=Path, default=Path("adaptive_batch.png"))
    args = parser.parse_args(argv)
    task = TASKS[args.task](args.layers)
    examples = args.sequences or task.examples
    batch_sizes = args.batch_sizes or task.batch_sizes
    if any(examples % size for size in [CALL_SIZE, *batch_sizes]):
        parser.error(f"--sequences must be a multiple of {CALL_SIZE} and of every batch size")
    progress = tqdm(unit=" runs")

    def call(state: gradjax.TrainState, batch: Any) -> tuple[gradjax.TrainState, tuple]:
        _, grads, stats = gradjax.value_and_grad(task.loss_fn)(state.params, batch, state=state)
        state = state.apply_gradients(grads=grads, stats=stats)
        metrics = gradjax.metrics(state)
        return state, (metrics.get("updated", True), metrics.get("batch_size", stats.weight))

    @functools.partial(jax.jit, static_argnums=0)
    def train_on(fraction: float | None, batches: Any, rate: Array, seed: Array) -> tuple:
        tx = optimizer(rate, len(jax.tree.leaves(batches)[0]), fraction, args.max_every)
        state = gradjax.TrainState.create(apply_fn=None, params=task.init(seed), tx=tx)
        state, (updated, sizes) = jax.lax.scan(call, state, batches)
        return task.score(state.params), updated.sum(), sizes

    def experiment(call_size: int, fraction: float | None) -> Result:
        def run(rate: float, seed: int) -> tuple:
            data = task.sample(examples, seed)
            batches = jax.tree.map(lambda x: x.reshape(-1, call_size, *x.shape[1:]), data)
            loss, steps, sizes = jax.device_get(train_on(fraction, batches, rate, seed))
            progress.set_postfix(call=call_size, fraction=fraction, rate=rate, loss=loss)
            progress.update()
            return loss, steps, sizes

        return tuned(run, args.seeds, search=not args.untuned)

    fixed = {size: experiment(size, None) for size in batch_sizes}
    adaptive = {fraction: experiment(CALL_SIZE, fraction) for fraction in args.fractions}
    progress.close()

    for size, result in fixed.items():
        print(f"{f'batch {size}':14}{summary(result)}")
    for fraction, result in adaptive.items():
        at_limit = np.mean(result.batch_sizes == CALL_SIZE * args.max_every)
        print(
            f"{f'fraction {fraction:g}':14}{summary(result)}",
            f"{at_limit:4.0%} of the data at max_every",
            saving(list(fixed.values()), result),
            sep="  ",
        )
    draw(fixed, adaptive, args.plot)
    print(f"Wrote {args.plot}.")
    return fixed, adaptive


if __name__ == "__main__":
    main()
