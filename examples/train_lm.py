"""Trains a small transformer on bytes, in fp16 with a dynamic loss scale unless told otherwise."""

import argparse
import functools
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from jax import Array
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm import tqdm

import byte_lm
import gradjax
from checkpoints import Checkpoints

CLIPS = {
    "norm": gradjax.clip_by_global_norm,
    "value": gradjax.clip_by_value,
    "adaptive": gradjax.adaptive_grad_clip,
    "none": lambda _: optax.identity(),
}


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    flag = parser.add_argument
    flag("--text", type=Path, help="a file to learn, in place of Python's language reference")
    flag("--precision", choices=byte_lm.DTYPES, default="fp16", help="what the layers compute in")
    flag("--init-scale", type=float, default=2.0**15, help="the first loss scale, for fp16")
    flag("--clip", choices=CLIPS, default="norm", help="how to clip")
    flag("--clip-threshold", type=float, default=1.0, help="where to clip")
    flag("--steps", type=positive, default=600, help="batches to train on")
    flag("--batch-size", type=positive, default=32, help="sequences in a step, over all devices")
    flag("--microbatches", type=positive, default=2, help="pieces of each device's batch")
    flag("--adaptive-batch", action="store_true", help="gather steps into batches that grow")
    flag("--max-every", type=positive, default=16, help="the most steps in an adaptive batch")
    flag("--track-layers", action="store_true", help="also plot each layer's norms")
    flag("--context", type=positive, default=64, help="bytes in a sequence")
    flag("--width", type=positive, default=96, help="features in a layer")
    flag("--layers", type=positive, default=2, help="transformer blocks")
    flag("--learning-rate", type=float, default=6e-3, help="AdamW's peak rate")
    flag("--parallel", choices=["data", "fsdp"], default="data", help="how to use several devices")
    flag("--cpu-devices", type=positive, help="simulate this many devices in each CPU process")
    flag("--coordinator", help="HOST:PORT of process 0, to train on several hosts")
    flag("--processes", type=positive, default=1, help="how many processes there are")
    flag("--process-id", type=int, default=0, help="which of them this is")
    flag("--checkpoint-dir", type=Path, help="save here, and resume from here")
    flag("--checkpoint-every", type=positive, default=100, help="steps between checkpoints")
    flag("--plot", type=Path, default=Path("train_lm.png"), help="where to write the figure")
    return parser.parse_args(argv)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, got {text}")
    return int(text)


def start_devices(args: argparse.Namespace) -> jax.sharding.Mesh:
    if args.cpu_devices:
        jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    if args.coordinator:
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process_id,
            coordinator_bind_address=args.coordinator,
            cluster_detection_method="deactivate",
        )
    return jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))


def optimizer(args: argparse.Namespace) -> optax.GradientTransformation:
    clip = CLIPS[args.clip](args.clip_threshold)
    watched = gradjax.track_layers if args.track_layers else lambda tx: tx
    if not args.adaptive_batch:
        tracker = gradjax.track_noise_scale(0.99, consecutive=args.microbatches == 1)
        adamw = byte_lm.adamw(args.learning_rate, args.steps)
        return watched(optax.chain(tracker, clip, adamw, gradjax.rate_factor()))
    # The number of updates is not known in advance, so the schedule counts steps.
    return gradjax.adaptive_batch(
        watched(optax.chain(clip, optax.adamw(args.learning_rate, b2=0.99), gradjax.rate_factor())),
        min_every=1 if args.microbatches > 1 else 2,
        max_every=args.max_every,
        lr_multiplier=byte_lm.schedule(1.0, args.steps),
    )


def main(argv: list[str] | None = None) -> tuple[float, list[dict[str, float]]]:
    args = parse(argv)
    train, held_out = byte_lm.load_text(args.text, args.context)
    mesh = start_devices(args)
    if args.batch_size % (mesh.size * args.microbatches) or args.width % byte_lm.HEADS:
        sys.exit(
            f"error: --batch-size must be a multiple of {mesh.size * args.microbatches} (devices "
            f"times microbatches), and --width a multiple of {byte_lm.HEADS}"
        )
    model = byte_lm.Transformer(
        args.width, args.layers, byte_lm.DTYPES[args.precision], fp8=args.precision == "fp8"
    )
    try:
        if not 0 < args.learning_rate < np.inf:
            raise ValueError(f"--learning-rate must be above 0, got {args.learning_rate}")
        loss_scale = gradjax.dynamic_loss_scale(args.init_scale, scale_window=100)
        tx = optimizer(args)
    except ValueError as error:
        sys.exit(f"error: {error}")

    def create() -> gradjax.TrainState:
        variables = model.init(jax.random.key(0), np.zeros((1, args.context), np.int32))
        # fp8 layers have a second collection, which travels with the parameters.
        params = variables if model.fp8 else variables["params"]
        scale = loss_scale if args.precision == "fp16" else None
        return gradjax.TrainState.create(
            apply_fn=model.apply, params=params, tx=tx, loss_scale=scale
        )

    def loss_fn(params: optax.Params, windows: Array) -> Array:
        variables = params if model.fp8 else {"params": params}
        return byte_lm.next_byte_loss(model.apply(variables, windows[:, :-1]), windows)

    def sharding(leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        split = args.parallel == "fsdp" and leaf.ndim > 1 and leaf.shape[0] % mesh.size == 0
        return NamedSharding(mesh, P("data") if split else P())

    shardings = jax.tree.map(sharding, jax.eval_shape(create))
    replicas = mesh.size if args.parallel == "data" else 1
    grad_fn = gradjax.value_and_grad(loss_fn, microbatches=args.microbatches, replicas=replicas)
    activation_stats = gradjax.activation_stats(loss_fn, backward=False)

    @functools.partial(
        jax.jit, donate_argnums=0, out_shardings=(shardings, NamedSharding(mesh, P()))
    )
    def train_step(state: gradjax.TrainState, windows: Array) -> tuple[gradjax.TrainState, dict]:
        loss, grads, stats = grad_fn(state.params, windows, state=state)
        state = state.apply_gradients(grads=grads, stats=stats)
        return state, {"loss": loss, **gradjax.metrics(state)}

    def probe(state: gradjax.TrainState, windows: Array) -> dict:
        return activation_stats(state.params, windows, state=state)

    def batch(data: np.ndarray, seed: int) -> Array:
        windows = byte_lm.sample(data, args.batch_size, args.context, seed)
        return jax.device_put(windows, NamedSharding(mesh, P("data")))

    with Checkpoints(args.checkpoint_dir, args.checkpoint_every) as checkpoints:
        fresh = jax.jit(create, out_shardings=shardings)()
        state, history = checkpoints.resume(fresh, sharding, "--width, --layers and --context")
        del fresh
        # The plot shows every call, and every 50th also gets the row of `supervise`.
        rows = []
        step = gradjax.supervise(train_step, probe, log=lambda _, row: rows.append(row))
        with tqdm(initial=int(state.step), total=args.steps, disable=args.process_id > 0) as bar:
            while state.step < args.steps:
                state, metrics = step(state, batch(train, len(history)))
                history.append({key: float(x) for key, x in jax.device_get(metrics).items()})
                history[-1].update(rows.pop() if rows else {})
                bar.update(int(state.step) - bar.n)
                bar.set_postfix(loss=f"{history[-1]['loss']:.3f}", refresh=False)
                checkpoints.save(state, history, force=bool(state.step == args.steps))

    evaluate = jax.jit(loss_fn)
    loss = float(
        np.mean([float(evaluate(state.params, batch(held_out, seed))) for seed in range(20)])
    )
    if args.process_id == 0:
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        gradjax.plot_metrics(history, args.plot)
        print(
            f"Held-out loss {loss:.3f} nats a byte (unigram entropy "
            f"{byte_lm.unigram_entropy(train):.3f})."
        )
        print(f"Wrote {args.plot}.")
        print(gradjax.explain(state, history=history))
        if args.adaptive_batch:
            updates = sum(row.get("updated", 1) for row in history)
            size = history[-1].get("batch_size", 0)
            print(f"The run took {updates:.0f} updates, the last on {size:.0f} sequences.")
        else:
            print(explain_noise(history[-1]["noise_scale"], args.batch_size))
    return loss, history


def explain_noise(noise_scale: float, batch_size: int) -> str:
    if not np.isfinite(noise_scale):
        return (
            "The noise scale is not measurable yet: train for more steps, or with a larger batch."
        )
    # The steps to a given loss go as 1 + noise_scale / batch_size (McCandlish et al., 2018).
    saved = noise_scale / (2 * (noise_scale + batch_size))
    verdict = (
        "a larger batch would still pay"
        if batch_size < noise_scale
        else "a larger batch would mostly waste data"
    )
    return (
        f"The noise scale is about {noise_scale:.0f} sequences and the batch is {batch_size}, so "
        f"{verdict}: at this point, doubling it would save roughly {saved:.0%} of the steps and "
        f"use {1 - 2 * saved:.0%} more data."
    )


if __name__ == "__main__":
    main()
