"""The names and shapes of real models' parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

Tree = dict[str, Any]
# The shape of each leaf, by its path.
Shapes = dict[str, tuple[int, ...]]


def gpt2(width: int, layers: int, vocabulary: int = 50257) -> Shapes:
    shapes = {"wte/embedding": (vocabulary, width), "wpe/embedding": (1024, width)}
    kernels = {
        "attn/c_attn": (width, 3 * width),
        "attn/c_proj": (width, width),
        "mlp/c_fc": (width, 4 * width),
        "mlp/c_proj": (4 * width, width),
    }
    for layer in range(layers):
        for name, shape in kernels.items():
            shapes |= _dense(f"h/{layer}/{name}", shape)
        shapes |= _norm(f"h/{layer}/ln_1", width) | _norm(f"h/{layer}/ln_2", width)
    return shapes | _norm("ln_f", width)


def resnet50() -> Shapes:
    kernels = {"stem": (7, 7, 3, 64)}
    channels = 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        kernels[f"stage{width}/shortcut"] = (1, 1, channels, 4 * width)
        for block in range(blocks):
            kernels[f"stage{width}/{block}/narrow"] = (1, 1, channels, width)
            kernels[f"stage{width}/{block}/spatial"] = (3, 3, width, width)
            kernels[f"stage{width}/{block}/widen"] = (1, 1, width, 4 * width)
            channels = 4 * width
    shapes = _dense("head", (2048, 1000))
    for name, shape in kernels.items():
        shapes |= {f"{name}/kernel": shape} | _norm(name, shape[-1])
    return shapes


def experts(width: int, layers: int, count: int) -> Shapes:
    """A mixture of experts with three leaves for each, as Hugging Face stores them."""
    shapes = {"embed/embedding": (1000, width)}
    for layer in range(layers):
        shapes |= _norm(f"layers/{layer}/norm", width) | _dense(
            f"layers/{layer}/router", (width, count)
        )
        for expert in range(count):
            module = f"layers/{layer}/experts/{expert}"
            shapes |= {f"{module}/{name}/kernel": (width, 2 * width) for name in ("gate", "up")}
            shapes[f"{module}/down/kernel"] = (2 * width, width)
    return shapes


def small_leaves(count: int) -> Shapes:
    return {f"{index:04}": (32, 16 * (1 + index % 4)) for index in range(count)}


def _dense(module: str, shape: tuple[int, ...]) -> Shapes:
    return {f"{module}/kernel": shape, f"{module}/bias": shape[-1:]}


def _norm(module: str, width: int) -> Shapes:
    return {f"{module}/scale": (width,), f"{module}/bias": (width,)}


TREES = {
    "gpt2-25m": gpt2(512, 6, 11000),
    "gpt2-small": gpt2(768, 12),
    "gpt2-large": gpt2(1280, 36),
    "resnet50": resnet50(),
    "1000-leaves": small_leaves(1000),
    "experts": experts(32, 10, 64),
    "tiny": small_leaves(4),
}


def fill(shapes: Shapes, dtype: str, seed: int) -> Tree:
    """Normal values with a deviation of 0.02. Leaves of one shape hold copies of the same."""
    rng = np.random.default_rng(seed)
    values = {
        shape: (0.02 * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))
        for shape in dict.fromkeys(shapes.values())
    }
    leaves = {
        path: jax.device_put(values[shape], may_alias=False) for path, shape in shapes.items()
    }
    return traverse_util.unflatten_dict(leaves, sep="/")


def size_in_bytes(tree: Tree) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
