"""Carrying a `torch.amp.GradScaler` over in mid-training."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from gradjax.core.loss_scale import LossScale, dynamic_loss_scale, static_loss_scale

_KEYS = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")


def loss_scale_from_torch(state_dict: Mapping[str, Any], **options: Any) -> LossScale:
    """The `LossScale` that continues a `GradScaler`, with its settings and counter.

    Like torch's it has no minimum and no maximum, and shrinks on every overflow. A disabled scaler
    gives a static scale of 1.

    Args:
        state_dict: `scaler.state_dict()`.
        **options: Keywords of `dynamic_loss_scale` to change, such as `min_loss_scale`.

    Examples:
        >>> import torch
        >>> scaler = torch.amp.GradScaler("cpu", init_scale=512.0)
        >>> float(gradjax.interop.loss_scale_from_torch(scaler.state_dict()).scale)
        512.0
    """
    if not isinstance(state_dict, Mapping) or (state_dict and not set(_KEYS) <= set(state_dict)):
        raise ValueError(
            f"state_dict must have the keys {_KEYS}. Pass scaler.state_dict() of a "
            "torch.amp.GradScaler."
        )
    if not state_dict:
        return static_loss_scale(1.0)
    settings = {
        "init_scale": float(state_dict["scale"]),
        "scale_factor": state_dict["growth_factor"],
        "backoff_factor": state_dict["backoff_factor"],
        "scale_window": state_dict["growth_interval"],
        "min_loss_scale": 0.0,
        "max_loss_scale": math.inf,
    }
    clean_steps = int(state_dict["_growth_tracker"])
    return dynamic_loss_scale(**{"keep_on_bad_loss": False, **settings, **options}).replace(
        clean_steps=jnp.array(clean_steps, jnp.int32),
        steps_since_change=jnp.array(clean_steps, jnp.int32),
    )
