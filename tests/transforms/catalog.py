"""Every transform, with settings under which a few steps show its effect."""

from functools import partial

import optax

import gradjax

TRANSFORMS = {
    "norm": partial(gradjax.clip_by_global_norm, max_norm=9.0, eps=1e-6),
    "p_norm": partial(gradjax.clip_by_global_norm, max_norm=4.0, ord=3),
    "moe": partial(gradjax.clip_by_moe_norm, max_norm=4.0, kinds="expert", num_experts=4),
    "value": partial(gradjax.clip_by_value, max_value=1.0),
    "adaptive": partial(gradjax.adaptive_grad_clip, clipping=1.0, eps=1e-3),
    "ema": partial(gradjax.scale_by_ema_norm, decay=0.9, eps=1e-8, target_scale=2.0),
    "ema_per_leaf": partial(gradjax.scale_by_ema_norm, per_leaf=True, times_size=True),
    "zscore": partial(
        gradjax.clip_by_zscore, threshold=2.5, decay=0.9, warmup_steps=3, max_norm=99
    ),
    "quantile": partial(gradjax.clip_by_quantile, quantile=0.5, window=3),
    "skip_spikes": partial(
        gradjax.skip_spikes, optax.identity(), window=6, threshold=3.0, robust=False
    ),
    "skip_nonfinite": partial(gradjax.skip_nonfinite, optax.identity(), max_consecutive_skips=9),
    "noise": partial(
        gradjax.track_noise_scale, decay=0.9, consecutive=True, batch_size=8, min_variance=1e-6
    ),
    "adascale": partial(
        gradjax.adascale,
        optax.identity(),
        base_batch_size=2,
        power=0.5,
        consecutive=True,
        batch_size=8,
    ),
    "skip_spikes_robust": partial(gradjax.skip_spikes, optax.identity(), window=6),
    "accumulate": partial(gradjax.accumulate, optax.identity(), every=2),
    "adaptive_batch": partial(
        gradjax.adaptive_batch, optax.identity(), min_every=2, max_every=4, fraction=9.0, power=0.5
    ),
    "layers": partial(gradjax.track_layers, optax.identity(), norms_every=2),
    "master_weights": partial(gradjax.master_weights, optax.identity()),
    "stochastic_rounding": partial(gradjax.stochastic_rounding, optax.identity(), seed=7),
    "rate_factor": partial(gradjax.rate_factor),
    "leaf_history": partial(
        gradjax.clip_by_leaf_history, ratio=1.2, decay=0.9, warmup_steps=2, max_norm=9.0
    ),
}
# `monitor` has no state of its own, and cannot stand inside a guard as all of those above can.
WITH_MONITOR = TRANSFORMS | {
    "monitor": partial(gradjax.monitor, gradjax.skip_nonfinite(optax.identity()), every=2)
}
