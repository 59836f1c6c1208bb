"""Calling the host from every device of a program, and acting on it once in each process.

A plain callback under `jit` runs on the first device alone. If it raised there, the other devices
would wait for that one in their next collective. So every device calls, and every device raises.
"""

import collections
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec

from gradjax.core import checks
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Tree

# Takes a message as NumPy, and gives the text of the error that is to end the run, if any.
Receive = Callable[[Any], str | None]


def mesh_of(tree: Tree) -> AbstractMesh:
    """The mesh in scope, or else that of the arrays. It is empty if there is neither."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Array))
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def send(receive: Receive, is_due: Array, message: Any, *, peers: Axes, mesh: AbstractMesh) -> None:
    """Has each process receive the message once, if it is due.

    The members of a `vmap`, and devices that are not peers, send one message together. Each of its
    arrays then has leading axes that run over them, and it is due if any one's is.
    """
    sent = lax.stop_gradient((is_due, message))
    if independent := types.without(types.manual_axes(), peers):
        sent = jax.tree.map(lambda x: lax.all_gather(x, independent), types.vary(sent, independent))
    _send_for_all_members(receive, mesh, sent)


def _send_for_all_members(receive: Receive, mesh: AbstractMesh, sent: tuple[Array, Any]) -> None:
    is_due, message = sent
    if not any(map(checks.is_traced, jax.tree.leaves(sent))):
        if types.on_host(is_due).any():
            _raise_if(receive(jax.tree.map(types.on_host, message)))
        return

    # Left to itself, `vmap` would run both sides of the branch, and call the host on every step.
    @jax.custom_batching.custom_vmap
    def send_one(sent: Tree) -> None:
        _send_from_each_device(receive, mesh, sent)

    @send_one.def_vmap
    def send_many(size: int, is_batched: list[Tree], sent: Tree) -> tuple[None, None]:
        def with_members(array: Array, has_them: bool) -> Array:
            return array if has_them else jnp.broadcast_to(array, (size, *jnp.shape(array)))

        _send_for_all_members(receive, mesh, jax.tree.map(with_members, sent, is_batched[0]))
        return None, None

    send_one(sent)


def _send_from_each_device(receive: Receive, mesh: AbstractMesh, sent: tuple[Array, Any]) -> None:
    arrive = _Arrivals(receive).arrive

    def on_one_device(is_due: Array, message: Any) -> None:
        device = collectives.index(types.manual_axes())
        lax.cond(is_due.any(), lambda: jax.debug.callback(arrive, device, message), lambda: None)

    unmapped = types.without(mesh.axis_names, types.manual_axes())
    if not unmapped:
        return on_one_device(*sent)
    on_each_device = jax.shard_map(
        on_one_device,
        mesh=mesh,
        axis_names=set(unmapped),
        in_specs=PartitionSpec(),
        out_specs=None,
    )
    return on_each_device(*jax.tree.map(types.unsharded, sent))


class _Arrivals:
    """The devices of one process each bring the same messages. The first to bring one is heard."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._lock = threading.Lock()
        self._brought: collections.Counter[int] = collections.Counter()
        self._heard = 0
        self._errors: dict[int, str] = {}

    def arrive(self, device: Array, message: Any) -> None:
        """Raises on each device that brings a message on which the run is to end."""
        with self._lock:
            self._brought[int(device)] += 1
            number = self._brought[int(device)]
            if number > self._heard:
                self._heard = number
                if error := self._receive(jax.tree.map(np.asarray, message)):
                    self._errors[number] = error
            _raise_if(self._errors.get(number))


def _raise_if(error: str | None) -> None:
    """Raises what JAX makes of any error in a callback, so that it is the same without `jit`."""
    if error:
        raise jax.errors.JaxRuntimeError(error)
