"""The figures on which a wrapper decides, made the same on all devices that train one model."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradjax.core import checks
from gradjax.core.norms.measurement import Measurement
from gradjax.core.numerics import all_finite, float32
from gradjax.core.sharding import collectives
from gradjax.core.sharding.types import Axes
from gradjax.core.states import read, walk
from gradjax.core.trees import Leaves, Tree

# optax's name for the extra argument that holds the loss.
LOSS_KEY = "value"
# From this norm on, the sum of squares is not finite in float32.
_TOO_LARGE_TO_SQUARE = 2.0**64


def agreed_norm(measured: Measurement, peers: Axes) -> Array:
    """The gradients' norm in float32. It is not finite if they overflow on any of the peers.

    Gradients that are too large to square count as overflowing, since they would ruin Adam's state.
    """
    norm = float32(measured.norm())
    return collectives.worst(jnp.where(norm >= _TOO_LARGE_TO_SQUARE, jnp.inf, norm), peers)


def agreed_finite(leaves: Leaves, peers: Axes) -> Array:
    """Whether some small leaves are finite on all the peers."""
    if not leaves:
        return jnp.ones((), bool)
    return collectives.worst(float32(~all_finite(leaves)), peers) == 0


def agreed_flag(extra_args: Mapping[str, Any], key: str, peers: Axes) -> Array | None:
    """Whether the extra argument named `key` is true on any of the peers, if it is there."""
    flag = extra_args.get(key)
    if flag is None:
        return None
    checks.flag(key, flag)
    if jnp.ndim(flag):
        raise ValueError(f"{key} must be one True or False, got the shape {jnp.shape(flag)}.")
    return collectives.worst(float32(flag), peers) > 0


def agreed_loss(extra_args: Mapping[str, Any], key: str | None, peers: Axes) -> Array | None:
    """The mean over the peers of the extra argument named `key`, if it is there."""
    if key is None or extra_args.get(key) is None:
        return None
    loss = float32(extra_args[key])
    if loss.ndim:
        raise ValueError(
            f"{key} must be the scalar loss, got the shape {loss.shape}. Pass its mean."
        )
    return collectives.mean(loss, peers)


def loss_key_of(state: Any) -> str | None:
    """The extra argument in which the owner of this state looks for the loss."""
    return getattr(state, "loss_key", LOSS_KEY)


def given_losses(extra_args: Mapping[str, Any], state: Tree) -> dict[str, Any]:
    """The extra arguments that hold a loss for some transform in `state`. `value` comes last."""
    keys = {loss_key_of(node.source) for node in walk(read(state)) if node.rank}
    ordered = [*sorted(key for key in keys if key and key != LOSS_KEY), LOSS_KEY]
    return {key: extra_args[key] for key in ordered if extra_args.get(key) is not None}
