"""Copying arrays to the host's memory and back, so that no donation can touch the copy."""

from typing import Any

import jax
import numpy as np
from jax import Array

from gradjax.core.sharding.types import HostCopy
from gradjax.core.trees import is_key


def to_host(leaf: Any) -> Any:
    """A copy on the host. Of an array that several processes share, each keeps its own shards."""
    if not isinstance(leaf, (Array, np.ndarray)):
        return leaf
    if isinstance(leaf, Array) and leaf.is_deleted():
        return None
    if is_key(leaf):
        # NumPy has no dtype for random keys, and they take next to no room on the device.
        return leaf.copy()
    if isinstance(leaf, Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        return jax.device_put(leaf, leaf.sharding.with_memory_kind("pinned_host"), may_alias=False)
    # Only a Python number is weakly typed again when it returns to JAX.
    is_weak_scalar = isinstance(leaf, Array) and leaf.weak_type and not leaf.ndim
    if is_weak_scalar:
        return leaf.item()
    if isinstance(leaf, Array) and not leaf.is_fully_replicated:
        copy = np.array(leaf).view(HostCopy)
        copy.split_as = leaf.sharding
        return copy
    return np.array(leaf)


def sharding_of(leaf: Any) -> Any:
    """Where the leaf was placed, or `None` if it is free to follow the other arguments."""
    return leaf.sharding if isinstance(leaf, Array) and leaf.committed else None


def to_device(copy: Any, sharding: Any) -> Array:
    """An array with the values of a copy from `to_host`, and with a buffer of its own."""
    if isinstance(copy, Array):
        return jax.device_put(copy, sharding, may_alias=False)
    # On a CPU, JAX would take over NumPy's buffer, and a donation would overwrite it.
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(to_host(copy), sharding)
    whole = np.asarray(copy)
    return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index].copy())
