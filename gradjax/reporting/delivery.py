"""Calling the host from every device of a program, and acting on it once in each process.

A plain callback under `jit` runs on the first device alone. If it raised there, the other devices
would wait for that one in their next collective. So every device calls, and every device raises.
"""

import collections
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec

from gradjax.core import checks
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Tree

# Takes a message as NumPy, and gives the text of the error that is to end the run, if any.
Receive = Callable[[Any], str | None]

# These numbers go on rising when a step is traced again, as it may be in one process only.
_MESSAGE_NUMBERS = itertools.count(1)
# From 100 KB on, JAX has another thread copy the argument of a callback. With several CPU devices
# all threads may be inside that callback, where they would wait for the copy for ever.
_PIECE_BYTES = 2**16


def mesh_of(tree: Tree) -> AbstractMesh:
    """The mesh in scope, or else that of the arrays. It is empty if there is neither."""
    meshes = types.meshes_of(tree)
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def send(receive: Receive, is_due: Array, message: Any, *, axes: Axes, mesh: AbstractMesh) -> None:
    """Has each process receive the message once, if it is due.

    The members of a `vmap`, and devices that train separate models, send one message together.
    Each of its arrays then has leading axes that run over them, and it is due if any one's is.
    """
    sent = lax.stop_gradient((is_due, message))
    if independent := types.without(types.manual_axes(), axes):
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


class _Inbox:
    """The devices of one process each bring the same messages. The first to bring one is heard."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._lock = threading.Lock()
        self._brought: collections.Counter[int] = collections.Counter()
        self._last_heard = 0
        self._errors: dict[int, str] = {}

    def from_device(self, device: Any, message: Any) -> None:
        """Takes a message from a known device. Its number is how many that device has brought."""
        self._brought[int(device)] += 1
        self.numbered(self._brought[int(device)], message)

    def numbered(self, number: Any, message: Any) -> None:
        """Raises on each device that brings a message on which the run is to end."""
        number = int(number)
        with self._lock:
            if number > self._last_heard:
                self._last_heard = number
                if error := self._receive(message):
                    self._errors[number] = error
        _raise_if(self._errors.get(number))


def _send_from_each_device(receive: Receive, mesh: AbstractMesh, sent: tuple[Array, Any]) -> None:
    shapes = jax.eval_shape(lambda: sent[1])
    inbox = _Inbox(lambda pieces: receive(jax.tree.map(_joined, shapes, pieces)))

    def call_from_this_device(pieces: Tree) -> None:
        jax.debug.callback(inbox.from_device, collectives.index(types.manual_axes()), pieces)

    def call(message: Any) -> None:
        pieces = jax.tree.map(_in_pieces, message)
        if not mesh.empty or jax.device_count() == 1:
            return call_from_this_device(pieces)
        # JAX has no partitioned callback for a TPU.
        without_mesh = functools.partial(_call_without_mesh, inbox)
        others = dict.fromkeys(["cpu", "cuda", "rocm"], without_mesh)
        return lax.platform_dependent(pieces, default=call_from_this_device, **others)

    def call_if_due(is_due: Array, message: Any) -> None:
        lax.cond(is_due.any(), call, lambda _: None, message)

    unmapped = types.without(mesh.axis_names, types.manual_axes())
    if not unmapped:
        return call_if_due(*sent)
    on_each_device = jax.shard_map(
        call_if_due, mesh=mesh, axis_names=set(unmapped), in_specs=PartitionSpec(), out_specs=None
    )
    return on_each_device(*jax.tree.map(types.unsharded, sent))


def _call_without_mesh(inbox: _Inbox, message: Any) -> None:
    """Calls from every device of a step that only the `in_shardings` of a `jit` may have split.

    No device knows its index there. So the first one numbers the message and hands it to the rest.
    """

    def with_a_number(message: Any) -> tuple[np.int32, Any]:
        # This may count as pure: only the order of the numbers matters, and a gap does no harm.
        return np.int32(next(_MESSAGE_NUMBERS)), message

    numbered = jax.pure_callback(with_a_number, (np.int32(0), message), message)
    # That result stays on the first device until an ordinary operation reads it.
    numbered = optax.tree.where(numbered[0] > 0, numbered, optax.tree.zeros_like(numbered))
    jax.debug.callback(inbox.numbered, *numbered, partitioned=True)


def _in_pieces(array: Array) -> list[Array]:
    return jnp.array_split(array.ravel(), 1 + array.size * array.dtype.itemsize // _PIECE_BYTES)


def _joined(whole: jax.ShapeDtypeStruct, pieces: list[Array]) -> np.ndarray:
    return np.concatenate([np.asarray(piece) for piece in pieces]).reshape(whole.shape)


def _raise_if(error: str | None) -> None:
    """Raises what JAX makes of any error in a callback, so that it is the same without `jit`."""
    if error:
        raise jax.errors.JaxRuntimeError(error)
