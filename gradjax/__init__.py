"""Clips, normalizes, scales and measures gradients, between `jax.grad` and the optimizer."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from gradjax import _released, linen  # noqa: F401
from gradjax.core.gradient_stats import GradientStats
from gradjax.core.loss_scale import (
    LossScale,
    dynamic_loss_scale,
    scale_loss,
    static_loss_scale,
    unscale,
)
from gradjax.core.norms.tree_norms import global_norm, leaf_norms
from gradjax.core.sharding.all_reduce import all_reduce
from gradjax.pipeline.accumulate import accumulate
from gradjax.pipeline.adaptive_batch import adaptive_batch
from gradjax.pipeline.guard import skip_nonfinite
from gradjax.pipeline.layers import track_layers
from gradjax.pipeline.master_weights import master_weights
from gradjax.pipeline.spikes import skip_spikes
from gradjax.pipeline.stochastic_rounding import stochastic_rounding
from gradjax.reporting.diagnosis import explain, findings, raise_if_diverged
from gradjax.reporting.metrics import metrics
from gradjax.reporting.monitor import monitor
from gradjax.reporting.numerics.check import check_numerics
from gradjax.reporting.plots import plot_metrics
from gradjax.reporting.table import gradient_table
from gradjax.supervision.supervisor import supervise
from gradjax.training.activations.stats import activation_stats
from gradjax.training.adoption.adopt import adopt
from gradjax.training.example_norms import example_norms
from gradjax.training.gradients import value_and_grad
from gradjax.training.normalizer import Normalizer, init_normalizer, normalize_gradient
from gradjax.training.reset import reset_guard
from gradjax.training.term_norms import term_norms
from gradjax.training.train_state import TrainState
from gradjax.transforms.adaptive import adaptive_grad_clip
from gradjax.transforms.clipping import clip_by_global_norm, clip_by_moe_norm, clip_by_value
from gradjax.transforms.ema_norm import scale_by_ema_norm
from gradjax.transforms.leaf_history import clip_by_leaf_history
from gradjax.transforms.noise.adam import adam_preconditioner, reset_adam
from gradjax.transforms.noise.estimate import NoiseEstimate, noise_estimate
from gradjax.transforms.noise.transforms import adascale, track_noise_scale
from gradjax.transforms.rate_factor import rate_factor
from gradjax.transforms.spike_clips import clip_by_quantile, clip_by_zscore

__version__ = "0.2.0"

__all__ = [
    "GradientStats",
    "LossScale",
    "NoiseEstimate",
    "Normalizer",
    "TrainState",
    "accumulate",
    "activation_stats",
    "adam_preconditioner",
    "adaptive_batch",
    "adaptive_grad_clip",
    "adascale",
    "adopt",
    "all_reduce",
    "check_numerics",
    "clip_by_global_norm",
    "clip_by_leaf_history",
    "clip_by_moe_norm",
    "clip_by_quantile",
    "clip_by_value",
    "clip_by_zscore",
    "dynamic_loss_scale",
    "example_norms",
    "explain",
    "findings",
    "global_norm",
    "gradient_table",
    "init_normalizer",
    "leaf_norms",
    "linen",
    "master_weights",
    "metrics",
    "monitor",
    "nnx",
    "noise_estimate",
    "normalize_gradient",
    "plot_metrics",
    "raise_if_diverged",
    "rate_factor",
    "reset_adam",
    "reset_guard",
    "scale_by_ema_norm",
    "scale_loss",
    "skip_nonfinite",
    "skip_spikes",
    "static_loss_scale",
    "stochastic_rounding",
    "supervise",
    "term_norms",
    "track_layers",
    "track_noise_scale",
    "unscale",
    "value_and_grad",
]


def __getattr__(name: str) -> _ModuleType:
    """Loads `gradjax.interop` and `gradjax.nnx`, and with them torch and NNX, only on use."""
    if name in ("interop", "nnx"):
        return _importlib.import_module(f"gradjax.{name}")
    raise AttributeError(f"module 'gradjax' has no attribute {name!r}")
