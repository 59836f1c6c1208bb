"""The rule that the normalizing layer and `scale_by_ema_norm` share."""

import jax.numpy as jnp
from jax import Array

from gradjax.core import checks
from gradjax.core.numerics import at_least_zero, divide
from gradjax.core.trees import Scalar


def check_options(decay: Scalar, eps: Scalar, target_scale: Scalar) -> None:
    """Checks the three numbers of the rule."""
    checks.decay(decay)
    checks.non_negative("eps", eps)
    checks.factor("target_scale", target_scale)


def normalizing_factor(usual_norm: Array, eps: Scalar, target_scale: Scalar) -> Array:
    """`target_scale / (usual_norm + eps)`, and NaN for a norm that is not finite."""
    factor = divide(at_least_zero(target_scale), usual_norm + at_least_zero(eps))
    return jnp.where(jnp.isfinite(usual_norm), factor, jnp.nan)
