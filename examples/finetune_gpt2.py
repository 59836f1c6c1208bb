"""Fine-tunes a pretrained GPT-2 on the paragraphs of a text, in full or with LoRA."""

import argparse
import functools
import math
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors import SafetensorError
from safetensors.numpy import load_file
from tensorboardX import SummaryWriter
from tokenizers import CompiledTokenizer, Tokenizer
from tqdm import trange

import gpt2
import gradjax
from checkpoints import Checkpoints
from train_lm import positive

DTYPES = {"fp16": jnp.float16, "bf16": jnp.bfloat16, "fp32": jnp.float32}
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
# The calls from one look at the activations to the next.
PROBE_EVERY = 10
# How the weights are stored and trained: their dtype, and what wraps the optimizer for a seed.
WEIGHTS = {
    "fp32": (jnp.float32, lambda tx, seed: tx),
    "bf16": (jnp.bfloat16, lambda tx, seed: tx),
    "master": (jnp.bfloat16, lambda tx, seed: gradjax.master_weights(tx)),
    "stochastic-moments": (
        jnp.bfloat16,
        functools.partial(gradjax.stochastic_rounding, state_dtype=jnp.bfloat16),
    ),
}
Batch = dict[str, Any]


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    flag = parser.add_argument
    flag("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    flag("--text", type=Path, help="a UTF-8 file to learn, in place of Python's language reference")
    flag("--lora", type=positive, metavar="RANK", help="train only LoRA matrices of this rank")
    flag("--precision", choices=DTYPES, default="fp16", help="what the layers compute in")
    flag("--weights", choices=WEIGHTS, default="fp32", help="all but fp32 store them in bf16")
    flag(
        "--seed", type=int, default=0, help="for the order of the rows, and for stochastic-moments"
    )
    flag("--calls", type=positive, default=80, help="how many times to take a gradient")
    flag("--rows", type=positive, default=4, help="paragraphs in a call, over all devices")
    flag("--every", type=positive, default=2, help="calls for each update")
    flag("--context", type=positive, default=48, help="the most tokens in a row")
    flag("--learning-rate", type=float, help="AdamW's peak rate: by default 1e-4, or 1e-3 for LoRA")
    flag("--held-out-calls", type=positive, default=16, help="calls to measure the loss on")
    flag("--cpu-devices", type=positive, help="simulate this many devices on a CPU")
    flag("--log-dir", type=Path, default=Path("runs/finetune_gpt2"), help="for TensorBoard")
    flag("--checkpoint-dir", type=Path, help="save here, and resume from here")
    flag("--checkpoint-every", type=positive, default=100, help="calls between checkpoints")
    return parser.parse_args(argv)


def model_folder(name: str) -> Path:
    """The folder of that name, or else the hub's model, which is downloaded once."""
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=FILES))
    # The errors of the client's proxy and Xet layers have no common base with its own.
    except Exception as error:
        sys.exit(
            f"error: {name} is no folder, and cannot be fetched from Hugging Face "
            f"({type(error).__name__}). Check the name and the network, or give --model a folder "
            f"with {', '.join(FILES)}."
        )


def read_model(folder: Path) -> tuple[gpt2.Config, dict[str, np.ndarray], CompiledTokenizer]:
    try:
        config = gpt2.Config.read(folder / "config.json")
        tokenizer = Tokenizer.from_file(folder / "tokenizer.json")
        # `read_rows` cuts and pads the rows itself, whatever the tokenizer was saved with.
        tokenizer.padding = None
        tokenizer.truncation = None
        return config, load_file(folder / "model.safetensors"), tokenizer.compile()
    except (OSError, KeyError, ValueError, SafetensorError) as error:
        sys.exit(f"error: {folder} must hold a GPT-2's {', '.join(FILES)}: {error}")


def start(
    args: argparse.Namespace, config: gpt2.Config, weights: dict[str, np.ndarray], mesh: Mesh
) -> nnx.Dict:
    """The pretrained `model` and a fresh `optimizer`, both split over the devices."""
    tx = transform(args)

    def create() -> nnx.Dict:
        model = gpt2.GPT2(config, DTYPES[args.precision], args.lora or 0, nnx.Rngs(0))
        dtype = WEIGHTS[args.weights][0]
        nnx.update(model, optax.tree.cast(nnx.state(model, nnx.Param), dtype))
        return nnx.Dict(model=model, optimizer=nnx.Optimizer(model, tx, wrt=trained(args)))

    shardings = jax.tree.map(functools.partial(fsdp, mesh), jax.eval_shape(create))
    run = jax.jit(create, out_shardings=shardings)()
    try:
        gpt2.load_weights(run.model, weights)
    except ValueError as error:
        sys.exit(f"error: {args.model} does not fit its own config.json: {error}")
    if args.weights == "master" and not args.lora:
        # The cast to bf16 has cut off the published weights' low bits. They become the remainders.
        exact = start(argparse.Namespace(**vars(args) | {"weights": "fp32"}), config, weights, mesh)
        nnx.update(run, gradjax.adopt(nnx.state(run), nnx.state(exact))[0])
    return run


def fsdp(mesh: Mesh, leaf: Any) -> NamedSharding:
    """Splits matrices by their last axis, since few numbers divide GPT-2's vocabulary."""
    splits = len(leaf.shape) == 2 and leaf.shape[1] % mesh.size == 0
    return NamedSharding(mesh, P(None, "data") if splits else P())


def trained(args: argparse.Namespace) -> type[nnx.Variable]:
    return nnx.LoRAParam if args.lora else nnx.Param


def transform(args: argparse.Namespace) -> optax.GradientTransformation:
    """The whole optimizer, built from the inside out."""
    updates = max(args.calls // args.every, 2)
    peak = args.learning_rate or (1e-3 if args.lora else 1e-4)
    rate = optax.warmup_cosine_decay_schedule(peak / 10, peak, updates // 10, updates, peak / 10)
    tx = optax.chain(gradjax.clip_by_global_norm(1.0), optax.adamw(rate))
    tx = WEIGHTS[args.weights][1](tx, seed=args.seed)
    tx = gradjax.skip_spikes(tx, window=32)
    tx = gradjax.track_layers(tx)
    tx = gradjax.accumulate(tx, args.every) if args.every > 1 else tx
    loss_scale = gradjax.dynamic_loss_scale(2.0**12) if args.precision == "fp16" else None
    return gradjax.skip_nonfinite(tx, loss_scale=loss_scale)


def read_rows(args: argparse.Namespace, tokenizer: CompiledTokenizer) -> tuple[Batch, Batch]:
    """The paragraphs as padded rows: 90% to train on, and the last 10% held out.

    A paragraph that is too long for one row goes on in the next.
    """
    try:
        text = args.text.read_text("utf-8-sig") if args.text else "\n\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"error: cannot read {args.text} as UTF-8 text: {error}")
    # A paragraph that occurs twice could be both trained on and held out.
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in re.split(r"\n\s*\n", text))
    pieces = [
        ids[start : start + args.context + 1]
        for ids in (tokenizer.encode(paragraph).ids for paragraph in paragraphs)
        for start in range(0, len(ids) - 1, args.context)
    ]
    if len(pieces) < 10:
        sys.exit(f"error: {args.text} gives {len(pieces)} rows, and at least 10 are needed")
    tokens = np.array([np.pad(piece, (0, args.context + 1 - len(piece))) for piece in pieces])
    is_target = np.arange(1, args.context + 1) < np.array([[len(piece)] for piece in pieces])
    rows = {"tokens": tokens.astype(np.int32), "is_target": is_target}
    first_held_out = len(pieces) - len(pieces) // 10
    return (
        jax.tree.map(lambda leaf: leaf[:first_held_out], rows),
        jax.tree.map(lambda leaf: leaf[first_held_out:], rows),
    )


def count_targets(batch: Batch) -> jax.Array:
    return batch["is_target"].sum()


def main(argv: list[str] | None = None) -> tuple[float, float, list[dict[str, float]]]:
    """Returns the held-out loss before and after, and each call's metrics."""
    args = parse(argv)
    if args.cpu_devices:
        jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    if args.rows % mesh.size:
        sys.exit(f"error: --rows must be a multiple of the {mesh.size} devices")
    if args.learning_rate is not None and not 0 < args.learning_rate < math.inf:
        sys.exit(f"error: --learning-rate must be above 0, got {args.learning_rate}")
    config, weights, tokenizer = read_model(model_folder(args.model))
    if args.context > config.n_positions:
        sys.exit(f"error: --context must be at most {config.n_positions} for this model")
    train, held_out = read_rows(args, tokenizer)
    run = start(args, config, weights, mesh)
    del weights
    count = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(run.model, nnx.Param)))
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(nnx.state(run, (nnx.Param, nnx.OptState))))
    print(f"The weights and the optimizer take {size / count:.2f} bytes for each parameter.")

    # With the number of targets as its weight, a short row counts for less than a long one.
    grad_fn = gradjax.nnx.value_and_grad(
        gpt2.next_token_loss, wrt=trained(args), weight_fn=count_targets
    )
    probe = gradjax.nnx.activation_stats(gpt2.next_token_loss, backward=False)
    graph, state = nnx.split(run)
    shardings = jax.tree.map(functools.partial(fsdp, mesh), state)

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(shardings, None))
    def train_step(state: nnx.State, batch: Batch) -> tuple[nnx.State, jax.Array]:
        run = nnx.merge(graph, state)
        loss, grads, stats = grad_fn(run.model, batch, state=run.optimizer)
        gradjax.nnx.apply_gradients(
            run.model, run.optimizer, grads, stats=stats, extra_args={"value": loss}
        )
        return nnx.state(run), loss

    @jax.jit
    def evaluate(state: nnx.State, batch: Batch) -> jax.Array:
        return gpt2.next_token_loss(nnx.merge(graph, state).model, batch)

    def sample(rows: Batch, seed: int) -> Batch:
        chosen = np.random.default_rng(seed).integers(len(rows["tokens"]), size=args.rows)
        batch = jax.tree.map(lambda leaf: leaf[chosen], rows)
        return jax.device_put(batch, NamedSharding(mesh, P("data")))

    def held_out_loss(state: nnx.State) -> float:
        batches = [sample(held_out, seed) for seed in range(args.held_out_calls)]
        losses = [float(evaluate(state, batch)) for batch in batches]
        return float(np.average(losses, weights=[int(count_targets(b)) for b in batches]))

    before = held_out_loss(state)
    print(
        f"Held-out loss of the pretrained model {before:.4f} (perplexity {math.exp(before):.1f})."
    )
    with (
        Checkpoints(args.checkpoint_dir, args.checkpoint_every) as checkpoints,
        SummaryWriter(str(args.log_dir)) as writer,
    ):
        state, history = checkpoints.resume(
            state, functools.partial(fsdp, mesh), "--model and --lora"
        )
        run = nnx.merge(graph, state)
        bar = trange(len(history), args.calls, initial=len(history), total=args.calls)
        for call in bar:
            batch = sample(train, call + args.seed * 2**32)
            figures = {} if call % PROBE_EVERY else probe(run.model, batch, state=run.optimizer)
            state, loss = train_step(state, batch)
            run = nnx.merge(graph, state)
            metrics = {"loss": loss, **gradjax.metrics(run.optimizer), **figures}
            history.append({key: float(value) for key, value in metrics.items()})
            for key, value in history[-1].items():
                # A threshold is infinite until there is one, and TensorBoard cannot draw that.
                if math.isfinite(value):
                    writer.add_scalar(key, value, call)
            bar.set_postfix(loss=f"{history[-1]['loss']:.3f}", refresh=False)
            gradjax.raise_if_diverged(run.optimizer)
            checkpoints.save(state, history, force=call + 1 == args.calls)
        after = held_out_loss(state)
        writer.add_scalar("held_out_loss", before, 0)
        writer.add_scalar("held_out_loss", after, len(history))

    print(f"Held-out loss after fine-tuning {after:.4f} (perplexity {math.exp(after):.1f}).")
    print(gradjax.explain(run, history=history))
    print(f"See each layer's norms with: tensorboard --logdir {args.log_dir}")
    return before, after, history


if __name__ == "__main__":
    main()
