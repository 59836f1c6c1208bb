"""Reporting from inside a trainer that keeps the loop and the state to itself.

A plain callback under `jit` runs on the first device alone. If it raised there, the other devices
would wait for that one in their next collective. So every device calls, and every device raises.
"""

import dataclasses
import functools
import itertools
import logging
import threading
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec

from gradjax.core import checks
from gradjax.core.norms.measurement import measure
from gradjax.core.norms.rows import whole_leaves
from gradjax.core.numerics import as_count, float32
from gradjax.core.sharding import collectives, types
from gradjax.core.trees import Path, Tree, differentiated, gradients
from gradjax.pipeline.branching import branch, zeros
from gradjax.pipeline.call import Call
from gradjax.pipeline.pipeline import Pipeline, Stages, pack
from gradjax.reporting.diagnosis import explain_counters
from gradjax.reporting.metrics import pipeline_metrics

Log = Callable[[int, dict[str, Any]], Any]
# Takes a message as NumPy, and gives the text of the error that is to end the run, if any.
Receive = Callable[[Any], str | None]

_LOGGER = logging.getLogger("gradjax")
_SHORT_LINE = ("grad_norm", "clip_factor", "loss_scale", "noise_scale", "skipped_steps", "spikes")
# These numbers go on rising when a step is traced again, as it may be in one process only.
_MESSAGE_NUMBERS = itertools.count(1)
# From 100 KB on, JAX has another thread copy the argument of a callback. With several CPU devices
# all threads may be inside that callback, where they would wait for the copy for ever.
_PIECE_BYTES = 2**16


def monitor(
    tx: optax.GradientTransformation, log: Log | None = None, *, every: int = 100, stop: bool = True
) -> optax.GradientTransformationExtraArgs:
    """Logs metrics, explains dropped steps and stops a diverged run, from inside the optimizer.

    It is for a trainer that takes an optax optimizer and keeps the loop to itself. It changes no
    update, and its state is exactly that of `tx`. The text of `explain` on a dropped call goes to
    the `logging` logger `gradjax` as a warning, at most once in `every` calls.

    Only counters and metrics go to the host, never parameters or moments. A step that can call
    the host is slower to start, and JAX 0.10 does not keep it in the persistent compilation cache.
    On a GPU, every step waits for the host.

    Args:
        tx: The whole optimizer. The pipeline must have the guard too, as `skip_nonfinite` or from
            a `TrainState`.
        log: Called as `log(step, metrics)` with Python numbers, on every `every`-th call and on
            each dropped one. `step` counts calls from 1. It runs once in each process, and under
            `vmap` once for each member. It must not compute with JAX. If it raises, the run ends.
            By default a short line goes to the logger `gradjax`, at the level `INFO`.
        every: The number of calls from one regular log to the next.
        stop: Whether a diverged run ends with `jax.errors.JaxRuntimeError`, which carries the text
            of `explain`. Every process raises it, and a state that was donated is lost.

    Examples:
        >>> def log(step, metrics):
        ...     print(step, metrics["grad_norm"])
        >>> tx = gradjax.monitor(gradjax.skip_nonfinite(optax.sgd(0.1)), log, every=2)
        >>> state = tx.init(jnp.zeros(2))
        >>> for _ in range(5):
        ...     updates, state = tx.update(jnp.array([0.0, 4.0]), state)
        2 4.0
        4 4.0
    """
    if log is not None and not callable(log):
        raise ValueError(
            f"log must be a function of (step, metrics) or None, got {log!r}. Pass every= and "
            "stop= by keyword."
        )
    checks.concrete("every", every)
    checks.count("every", every)
    checks.flag("stop", stop)
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        raise ValueError(
            "monitor calls the host, for which JAX needs its CPU backend, but JAX_PLATFORMS is "
            f"{platforms!r}. Set JAX_PLATFORMS={platforms},cpu."
        )
    stage = Monitor(_write_a_line if log is None else log, int(every), bool(stop))
    return Pipeline.of(tx).with_stage(monitor=stage).transformation()


class Message(NamedTuple):
    """What the host learns of one call. Under `vmap`, leading axes run over the members.

    Attributes:
        is_logged: Whether `log` is to get the call.
        vectors: The metrics, as vectors under tuples of their keys.
        counters: The pipeline's state without its large arrays.
        nonfinite: For each parameter, whether it is not finite. It is known only on an overflow.
    """

    is_logged: Any
    vectors: dict[tuple[str, ...], Any]
    counters: Tree
    nonfinite: Any


@dataclasses.dataclass(eq=False)
class Monitor:
    """The settings of `monitor`, and the step of its last warning."""

    name = "monitor"
    log: Log
    every: int
    stop: bool
    warned_at: int | None = None

    def nonfinite_params(self, call: Call) -> Array:
        """For each parameter, 1 if it is not finite and else 0. Only an overflow pays this read."""
        params = gradients(differentiated(call.params))

        def read() -> Array:
            # A test of each element would store a mask for each leaf. The norms need no room.
            norms = measure(params, rows=whole_leaves(params)).row_norms()
            # Without the barrier, XLA for GPUs would run both sides of the branch.
            flags = ~jnp.isfinite(lax.optimization_barrier(norms))
            return collectives.worst(float32(flags), call.axes)

        return branch(~jnp.isfinite(call.norm), read, zeros)

    def report(self, state: Stages, call: Call, nonfinite_params: Array) -> None:
        """Sends the call's metrics to the host, if they are due or the call was dropped."""
        is_regular = state.guard.attempted_steps % as_count(self.every) == 0
        # Along an axis of `vmap`, replicas would look like members. The first speaks for all.
        speaks = collectives.index(types.without(call.axes, types.manual_axes())) == 0
        is_logged = speaks & (is_regular | state.dropped)
        accumulator = state.accumulator and state.accumulator._replace(batch=None)
        counters = state._replace(fp8=None, accumulator=accumulator, rounding=None, optimizer=None)
        vectors = _stacked(pipeline_metrics(state))
        message = Message(is_logged, vectors, pack(counters), nonfinite_params)
        sent = lax.stop_gradient((is_logged | (state.guard.diverged & self.stop), message))
        # Devices that train separate models send one message together, as members of a `vmap` do.
        if separate := types.without(types.manual_axes(), call.axes):
            sent = jax.tree.map(lambda x: lax.all_gather(x, separate), types.vary(sent, separate))
        receive = functools.partial(self._receive, list(gradients(differentiated(call.params))))
        meshes = types.meshes_of((call.grads, call.params, state))
        _send(receive, next((mesh for mesh in meshes if not mesh.empty), meshes[0]), sent)

    def _receive(self, paths: list[Path], message: Message) -> str | None:
        """Logs one call, and gives the text of the error that is to end the run, if any.

        `paths` are those of the parameters. This uses NumPy only, because JAX can deadlock inside
        a callback.
        """
        guard = message.counters.guard
        has_diverged = guard.diverged.any()
        has_incident = has_diverged
        errors = []
        for member in map(tuple, np.argwhere(message.is_logged)):
            step = int(guard.attempted_steps[member])
            metrics: dict[str, Any] = {}
            for keys, vector in message.vectors.items():
                metrics.update(zip(keys, vector[member].tolist(), strict=True))
            has_incident |= metrics["dropped"]
            try:
                self.log(step, metrics)
            except Exception as error:
                errors.append(
                    f"{''.join(traceback.format_exception(error))}\n"
                    f"The log function of gradjax.monitor raised {error!r} at step {step}. It is "
                    "called as log(step, metrics), with an integer and a dict of Python numbers. "
                    "Repair it, or catch the error inside it so that training goes on."
                )
                break

        # A step that is not after that of the last warning begins a new run.
        latest = int(guard.attempted_steps.max())
        has_just_warned = self.warned_at is not None and 0 < latest - self.warned_at < self.every
        warns = has_incident and not has_just_warned
        if warns:
            self.warned_at = latest
        stops = has_diverged and self.stop
        if warns or stops:
            nonfinite = dict(zip(paths, np.moveaxis(message.nonfinite, -1, 0), strict=True))
            explanation = explain_counters(message.counters, nonfinite)
            if warns:
                _LOGGER.warning(explanation)
            if stops:
                errors.append(explanation)
        return "\n\n".join(errors) or None


def _write_a_line(step: int, metrics: dict[str, Any]) -> None:
    """The `log` of a `monitor` that was given none."""
    shown = {key: metrics[key] for key in _SHORT_LINE if key in metrics}
    texts = [f"{key} {x:.4g}" if type(x) is float else f"{key} {x}" for key, x in shown.items()]
    outcome = " was dropped" if metrics["dropped"] else ""
    _LOGGER.info("step %d%s: %s", step, outcome, ", ".join(texts))


def _stacked(metrics: dict[str, Array]) -> dict[tuple[str, ...], Array]:
    """One vector for each dtype, under the keys of its metrics. Scalars are slow to hand over."""
    keys_by_dtype = defaultdict(list)
    for key, value in metrics.items():
        keys_by_dtype[value.dtype].append(key)
    return {tuple(keys): types.stack([metrics[k] for k in keys]) for keys in keys_by_dtype.values()}


def _send(receive: Receive, mesh: AbstractMesh, sent: tuple[Array, Any]) -> None:
    """Has each process receive the message once, if it is due for any member."""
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

        _send(receive, mesh, jax.tree.map(with_members, sent, is_batched[0]))
        return None, None

    send_one(sent)


class _Inbox:
    """The devices of one process each bring the same messages. The first to bring one is heard."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._lock = threading.Lock()
        self._brought: Counter[int] = Counter()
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
    def in_pieces(array: Array) -> list[Array]:
        return jnp.array_split(array.ravel(), 1 + array.size * array.dtype.itemsize // _PIECE_BYTES)

    def joined(whole: jax.ShapeDtypeStruct, pieces: list[Array]) -> np.ndarray:
        return np.concatenate([np.asarray(piece) for piece in pieces]).reshape(whole.shape)

    shapes = jax.eval_shape(lambda: sent[1])
    inbox = _Inbox(lambda pieces: receive(jax.tree.map(joined, shapes, pieces)))

    def call_from_this_device(pieces: Tree) -> None:
        jax.debug.callback(inbox.from_device, collectives.index(types.manual_axes()), pieces)

    def call(message: Any) -> None:
        pieces = jax.tree.map(in_pieces, message)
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


def _raise_if(error: str | None) -> None:
    """Raises what JAX makes of any error in a callback, so that it is the same without `jit`."""
    if error:
        raise jax.errors.JaxRuntimeError(error)
