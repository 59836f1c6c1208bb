"""GPT-2 in Flax NNX, with optional LoRA, and the loading of its published weights."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

# By their names in `config.json`.
ACTIVATIONS = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "tanh": jnp.tanh,
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The settings, under their names in `config.json`. The default is GPT-2 small."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    layer_norm_epsilon: float = 1e-5
    activation_function: str = "gelu_new"

    @classmethod
    def read(cls, path: Path) -> "Config":
        settings = json.loads(path.read_bytes())
        if settings.get("model_type") != "gpt2":
            raise ValueError(f"its model_type is {settings.get('model_type')!r}, and not 'gpt2'")
        activation = settings.setdefault("activation_function", cls.activation_function)
        if activation not in ACTIVATIONS:
            raise ValueError(f"its activation_function {activation!r} is none of {[*ACTIVATIONS]}")
        return cls(**{field.name: settings[field.name] for field in dataclasses.fields(cls)})


class Block(nnx.Module):
    def __init__(self, config: Config, dtype: Any, lora_rank: int, rngs: nnx.Rngs) -> None:
        width = config.n_embd
        self.heads = config.n_head
        self.activation = ACTIVATIONS[config.activation_function]
        self.ln_1 = _layer_norm(config, dtype, rngs)
        self.ln_2 = _layer_norm(config, dtype, rngs)
        linear = functools.partial(nnx.Linear, dtype=dtype, rngs=rngs)
        if lora_rank:
            linear = functools.partial(
                nnx.LoRALinear, lora_rank=lora_rank, lora_dtype=dtype, dtype=dtype, rngs=rngs
            )
        self.attn = nnx.Dict(c_attn=linear(width, 3 * width), c_proj=linear(width, width))
        self.mlp = nnx.Dict(c_fc=linear(width, 4 * width), c_proj=linear(4 * width, width))

    def __call__(self, x: Array) -> Array:
        projected = self.attn.c_attn(self.ln_1(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        x += self.attn.c_proj(_causal_attention(*jnp.unstack(projected, axis=2)).reshape(x.shape))
        return x + self.mlp.c_proj(self.activation(self.mlp.c_fc(self.ln_2(x))))


class GPT2(nnx.Module):
    """Parameters start as float32, and the layers compute in `dtype`. There is no dropout.

    The attributes have the names of the published weights.
    """

    def __init__(self, config: Config, dtype: Any, lora_rank: int, rngs: nnx.Rngs) -> None:
        self.wte = nnx.Embed(config.vocab_size, config.n_embd, dtype=dtype, rngs=rngs)
        self.wpe = nnx.Embed(config.n_positions, config.n_embd, dtype=dtype, rngs=rngs)
        self.h = nnx.List([Block(config, dtype, lora_rank, rngs) for _ in range(config.n_layer)])
        self.ln_f = _layer_norm(config, dtype, rngs)

    def __call__(self, tokens: Array) -> Array:
        """The logits of each position's next token, in float32."""
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1]))
        for block in self.h:
            x = block(x)
        x = self.ln_f(x)
        # GPT-2's logits lie near -100, where bf16 would round them to halves.
        embedding = self.wte.embedding[...].astype(x.dtype)
        return jnp.matmul(x, embedding.T, preferred_element_type=jnp.float32)


def next_token_loss(model: GPT2, batch: dict[str, Array]) -> Array:
    """The mean cross-entropy over the targets that are no padding."""
    tokens = batch["tokens"]
    losses = optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:])
    return jnp.mean(losses, where=batch["is_target"])


def published_name(path: tuple[Any, ...]) -> str:
    """The name that the parameter at `path` has in `model.safetensors`, without any prefix."""
    return ".".join([*map(str, path[:-1]), "bias" if path[-1] == "bias" else "weight"])


def load_weights(model: GPT2, published: dict[str, Any]) -> None:
    """Gives the model the published weights. Its LoRA matrices stay as they are."""
    weights = {name.removeprefix("transformer."): value for name, value in published.items()}
    pretrained = nnx.state(model, nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam)))
    for path, param in nnx.to_flat_state(pretrained):
        name = published_name(path)
        if name not in weights or weights[name].shape != param.shape:
            raise ValueError(f"it has no weight '{name}' of the shape {param.shape}")
        param.set_value(jax.device_put(weights[name].astype(param.dtype), param[...].sharding))
    nnx.update(model, pretrained)


def _layer_norm(config: Config, dtype: Any, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(config.n_embd, epsilon=config.layer_norm_epsilon, dtype=dtype, rngs=rngs)


def _causal_attention(query: Array, key: Array, value: Array) -> Array:
    """Padding comes last in a row, so the causal mask hides it from every real token."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=jnp.float32)
    is_earlier = jnp.tri(query.shape[1], dtype=bool)
    weights = jax.nn.softmax(scores / query.shape[-1] ** 0.5, where=is_earlier)
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(value.dtype), value)
