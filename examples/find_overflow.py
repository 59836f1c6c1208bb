"""Finds the line where the pretrained Flan-T5 overflows in fp16, and repairs it."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tokenizers import Tokenizer

import gradjax
import t5
from finetune_gpt2 import model_folder

MODEL = "google/flan-t5-small"
TEXTS = [
    "Translate to German: The train to the coast leaves at seven, and it is never late.",
    "Answer the question. Why is the sky blue?",
]


def load(name: str, texts: list[str]) -> tuple[t5.Params, np.ndarray]:
    """The encoder's parameters, and the tokens of the texts with padding."""
    folder = model_folder(name)
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
    rows = [tokenizer.encode(text).ids for text in texts]
    length = max(map(len, rows))
    tokens = np.array([np.pad(row, (0, length - len(row))) for row in rows], np.int32)
    return t5.load(folder / "model.safetensors"), tokens


@jax.jit
def in_fp16(params: t5.Params, tokens: Array) -> Array:
    return t5.encode(params, tokens, jnp.float16, stream_dtype=jnp.float16)


@jax.jit
def repaired(params: t5.Params, tokens: Array) -> Array:
    """As the report suggests, the line runs in float32, and so does the stream that it adds to."""
    return t5.encode(params, tokens, jnp.float16, stream_dtype=jnp.float32)


@jax.jit
def in_float32(params: t5.Params, tokens: Array) -> Array:
    return t5.encode(params, tokens, jnp.float32, stream_dtype=jnp.float32)


def main(argv: list[str] | None = None) -> tuple[Any, Any, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    params, tokens = load(parser.parse_args(argv).model, TEXTS)

    share = np.mean(~np.isfinite(in_fp16(params, tokens)))
    print(f"In fp16, {share:.0%} of the encoder's output is not finite.\n")
    before = gradjax.check_numerics(in_fp16)(params, tokens)
    print(before)

    after = gradjax.check_numerics(repaired)(params, tokens)
    output = np.asarray(repaired(params, tokens), np.float64)
    exact = np.asarray(in_float32(params, tokens), np.float64)
    error = float(np.linalg.norm(output - exact) / np.linalg.norm(exact))
    print(f"\nWith that line and the residual stream in float32, the origin is {after.origin}.")
    print(f"The output differs from float32's by {error:.2%} of its norm.")
    return before, after, error


if __name__ == "__main__":
    main()
