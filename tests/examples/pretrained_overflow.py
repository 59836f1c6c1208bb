"""The overflow example on the real Flan-T5. `make test-pretrained` runs it."""

import linecache
import warnings
from typing import NamedTuple

import jax.numpy as jnp
import pytest

import find_overflow
import gradjax
import t5
from finetune_gpt2 import model_folder
from tests.helpers import close


class Reference(NamedTuple):
    """What T5EncoderModel of transformers 5.27.1 gives in float32 on the same texts.

    `block` is the first whose product with `wo` passes 65504. It does so first at `index`, and
    reaches `largest`. `larger_lines` is the number of lines with still larger values.
    """

    name: str
    outputs: dict
    block: int
    index: tuple
    largest: float
    larger_lines: int


SMALL = Reference(
    name=find_overflow.MODEL,
    outputs={
        (0, 3): [-0.139924, 0.041472, 0.021794, 0.031019],
        (1, 5): [-0.252853, 0.036235, 0.078906, -0.081415],
    },
    block=6,
    index=(0, 1, 6),
    largest=198129.7,
    larger_lines=0,
)
BASE = Reference(
    name="google/flan-t5-base",
    outputs={
        (0, 3): [-0.054910, 0.014963, 0.067918, 0.127520],
        (1, 5): [-0.215770, 0.234976, 0.141298, -0.217492],
    },
    block=1,
    index=(0, 8, 190),
    largest=127489.1,
    larger_lines=1,  # The cube inside gelu overflows too, and tanh makes it finite again.
)


@pytest.fixture(scope="module")
def model():
    """The example's own model, or the next size if that one cannot be fetched."""
    try:
        model_folder(SMALL.name)
    except SystemExit as error:
        warnings.warn(f"The tests use {BASE.name}, after this {error}", stacklevel=1)
        return BASE
    return SMALL


def test_the_encoder_is_that_of_torch(model):
    output = find_overflow.in_float32(*find_overflow.load(model.name, find_overflow.TEXTS))
    for position, expected in model.outputs.items():
        close(output[position][:4], expected, rtol=0, atol=1e-4)


def test_the_overflow_is_found_and_repaired(model):
    before, after, error = find_overflow.main(["--model", model.name])
    origin = before.origin
    assert (origin.cause, origin.operation, origin.dtype) == ("overflow", "dot_general", "float16")
    assert (origin.layer, origin.iteration) == ("params/blocks/wo", (model.block,))
    assert origin.index == model.index
    assert '@ weights["wo"]' in linecache.getline(origin.file, origin.line)
    peak = before.peaks[model.larger_lines]
    assert peak.line == origin.line
    close(peak.largest, model.largest, rtol=0.01)
    assert after.origin is None
    assert error < 0.01


@pytest.mark.parametrize(("dtype", "rtol"), [(jnp.float32, 1e-3), (jnp.bfloat16, 0.05)])
def test_the_activations_show_which_layer_will_not_fit_fp16(model, dtype, rtol):
    def loss_fn(params, tokens):
        return t5.encode(params, tokens, dtype, dtype).astype(jnp.float32).var()

    params, tokens = find_overflow.load(model.name, find_overflow.TEXTS)
    figures = gradjax.activation_stats(loss_fn)(params, tokens, state=None)
    too_large = [key for key, size in figures.items() if "activation_max" in key and size > 65504]
    assert too_large[0] == f"activation_max/blocks/wo/{model.block}"
    close(figures[too_large[0]], model.largest, rtol)
    assert "attention_logit/blocks/k/7" in figures
    # These sizes are healthy, since they do not grow.
    assert gradjax.findings(gradjax.static_loss_scale(1), history=[figures] * 50) == []
