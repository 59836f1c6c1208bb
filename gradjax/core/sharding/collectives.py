"""Collectives over mapped axes. With no axes, each one is the identity."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from gradjax.core.sharding import types
from gradjax.core.sharding.types import Axes, without

# `replicas=` is a vmap over this axis, so that it takes the same path as the axes of a mesh.
REPLICAS = "gradjax_replicas"


def size(axes: Axes) -> int:
    """The number of devices along `axes`."""
    return math.prod(lax.axis_size(axis) for axis in axes)


def index(axes: Axes) -> Array:
    """This device's place along `axes`, the last of them counting fastest."""
    place = jnp.zeros((), jnp.int32)
    for axis in axes:
        place = place * lax.axis_size(axis) + lax.axis_index(axis)
    return place


def psum(value: Array, axes: Axes) -> Array:
    """The sum over devices."""
    return _reduce(value, axes, jnp.sum, lax.psum)


def pmax(value: Array, axes: Axes) -> Array:
    """The maximum over devices, without a derivative. A NaN may be lost in it."""
    return _reduce(lax.stop_gradient(value), axes, jnp.max, lax.pmax)


def worst(value: Array, mesh_axes: Axes) -> Array:
    """The largest value along the axes, with NaN counted as infinite."""
    axes = types.may_differ(value, mesh_axes)
    return pmax(jnp.where(jnp.isnan(value), jnp.inf, value), axes) if axes else value


def mean(value: Array, mesh_axes: Axes) -> Array:
    """The mean of a value that each device along the axes has."""
    axes = types.may_differ(value, mesh_axes)
    return psum(value / size(axes), axes)


def _reduce(
    value: Array, axes: Axes, reduction: Callable[..., Array], collective: Callable[..., Array]
) -> Array:
    if REPLICAS in axes and types.has_explicit_axes(value):
        # JAX cannot lower a collective over a vmap axis if the value lies on Explicit axes.
        # Under vmap this gather moves nothing: it only exposes the batched dimension.
        value = reduction(lax.all_gather(value, REPLICAS), axis=0)
        axes = without(axes, [REPLICAS])
    vmap_axes = without(axes, types.manual_axes())
    mesh_axes = without(axes, vmap_axes)
    for group in filter(None, (vmap_axes, mesh_axes)):
        value = collective(types.vary(value, group), group)
    return value
