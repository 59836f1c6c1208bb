"""The counterparts for Flax NNX of what takes a model, and the normalizing layer."""

from gradjax.nnx.applying import apply_gradients
from gradjax.nnx.gradients import value_and_grad
from gradjax.nnx.layer import GradientNormalization, NormalizerStat
from gradjax.nnx.norms import activation_stats, example_norms, term_norms

__all__ = [
    "GradientNormalization",
    "NormalizerStat",
    "activation_stats",
    "apply_gradients",
    "example_norms",
    "term_norms",
    "value_and_grad",
]
