"""A mixture-of-experts language model in fp16, data- and expert-parallel under `shard_map`."""

import argparse
import functools
import math
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from tqdm import trange

import byte_lm
import gradjax

AXES = ("data", "expert")
EXPERTS = 4
TOP_K = 2
CAPACITY_FACTOR = 1.25
BALANCE_WEIGHT = 0.01
WIDTH = 64
CONTEXT = 64
SEQUENCES_PER_DEVICE = 8


class Experts(nn.Module):
    """Sends each token to its `TOP_K` experts, which are spread over `shards` devices."""

    shards: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        tokens = x.reshape(-1, WIDTH)
        probabilities = nn.softmax(nn.Dense(EXPERTS, dtype=jnp.float32, name="router")(tokens))
        gates, chosen = lax.top_k(probabilities, TOP_K)
        picks = nn.one_hot(chosen.ravel(), EXPERTS, dtype=jnp.int32)
        # Switch Transformer's loss: 1 when the load is even, and larger otherwise.
        self.sow("balance", "loss", EXPERTS * jnp.sum(picks.mean(0) * probabilities.mean(0)))

        # Tokens queue for their experts. Those beyond an expert's capacity pass it by.
        capacity = math.ceil(CAPACITY_FACTOR * TOP_K * len(tokens) / EXPERTS)
        seats = (jnp.sum(picks.cumsum(0) * picks, -1) - 1).reshape(chosen.shape)
        queues = jnp.zeros_like(tokens, shape=(EXPERTS, capacity, WIDTH))
        queues = queues.at[chosen, seats].set(tokens[:, None], mode="drop")

        init = nn.initializers.lecun_normal(batch_axis=0)
        here = EXPERTS // self.shards
        up = self.param("expert_up", init, (here, WIDTH, 2 * WIDTH)).astype(x.dtype)
        down = self.param("expert_down", init, (here, 2 * WIDTH, WIDTH)).astype(x.dtype)
        answers = self.exchange(nn.relu(self.exchange(queues, 0, 1) @ up) @ down, 1, 0)
        answers = answers.at[chosen, seats].get(mode="fill", fill_value=0)
        return jnp.sum(answers * gates[..., None].astype(x.dtype), 1).reshape(x.shape)

    def exchange(self, x: Array, split: int, join: int) -> Array:
        return x if self.is_initializing() else lax.all_to_all(x, "expert", split, join, tiled=True)


def transformer(shards: int) -> nn.Module:
    return byte_lm.Transformer(WIDTH, 2, jnp.float16, lambda: Experts(shards))


def by_kind(tree: Any, expert: Any, dense: Any) -> Any:
    """Labels the experts' weights, and Adam's moments of them."""
    return jax.tree.map_with_path(
        lambda path, _: expert if "expert_" in jax.tree_util.keystr(path) else dense, tree
    )


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a file to learn")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--plot", type=Path, default=Path("train_moe.png"))
    args = parser.parse_args(argv)
    train, held_out = byte_lm.load_text(args.text, CONTEXT)

    devices = jax.device_count()
    shards = math.gcd(devices, 2 if devices <= 4 else EXPERTS)
    mesh = jax.make_mesh((devices // shards, shards), AXES, (AxisType.Auto,) * 2)
    params = jax.jit(transformer(1).init)(jax.random.key(0), np.zeros((1, CONTEXT), np.int32))[
        "params"
    ]
    tx = optax.chain(
        gradjax.clip_by_moe_norm(
            1.0, by_kind(params, "expert", "dense"), num_experts=EXPERTS, axis_name="expert"
        ),
        byte_lm.adamw(8e-3, args.steps),
    )
    state = gradjax.TrainState.create(
        apply_fn=transformer(shards).apply,
        params=params,
        tx=tx,
        loss_scale=gradjax.dynamic_loss_scale(),
    )
    specs = by_kind(state, P("expert"), P())
    apply = state.apply_fn
    state = jax.device_put(state, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs))

    def loss_fn(params: optax.Params, windows: Array) -> tuple[Array, dict[str, Array]]:
        logits, sown = apply({"params": params}, windows[:, :-1], mutable="balance")
        loss = byte_lm.next_byte_loss(logits, windows)
        imbalance = jnp.stack(jax.tree.leaves(sown)).mean()
        return loss + BALANCE_WEIGHT * imbalance, {"loss": loss, "imbalance": imbalance}

    # The batch is split over both axes. The experts' types tell gradjax that they are split too.
    @functools.partial(jax.jit, donate_argnums=0)
    @jax.shard_map(mesh=mesh, in_specs=(specs, P(AXES)), out_specs=(specs, P()))
    def train_step(state: gradjax.TrainState, windows: Array) -> tuple[gradjax.TrainState, dict]:
        grad_fn = gradjax.value_and_grad(loss_fn, has_aux=True, axis_name=AXES)
        (_, aux), grads, stats = grad_fn(state.params, windows, state=state)
        state = state.apply_gradients(grads=grads, stats=stats)
        return state, {**aux, **gradjax.metrics(state)}

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(specs.params, P(AXES)), out_specs=P())
    def evaluate(params: optax.Params, windows: Array) -> Array:
        return lax.pmean(loss_fn(params, windows)[1]["loss"], AXES)

    batch = functools.partial(
        byte_lm.sample, batch_size=SEQUENCES_PER_DEVICE * devices, context=CONTEXT
    )
    history = []
    for step in trange(args.steps):
        state, metrics = train_step(state, batch(train, seed=step))
        history.append(jax.device_get(metrics))
        gradjax.raise_if_diverged(state)
    loss = float(
        np.mean([float(evaluate(state.params, batch(held_out, seed=s))) for s in range(20)])
    )
    gradjax.plot_metrics(history, args.plot)
    print(
        f"Mesh {dict(mesh.shape)}. Held-out loss {loss:.3f} (unigram entropy "
        f"{byte_lm.unigram_entropy(train):.3f}). Wrote {args.plot}."
    )
    print(gradjax.explain(state, history=history))
    return loss


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)  # Used only where there is no accelerator.
    main()
