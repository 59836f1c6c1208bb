"""Reporting from inside a trainer that keeps the loop and the state to itself."""

import dataclasses
import functools
import logging
import traceback
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from gradjax.core import checks
from gradjax.core.norms.measurement import measure
from gradjax.core.norms.rows import whole_leaves
from gradjax.core.numerics import as_count, float32
from gradjax.core.sharding import collectives, types
from gradjax.core.trees import Path, Tree, differentiated, gradients
from gradjax.pipeline.branching import branch, zeros
from gradjax.pipeline.call import Call
from gradjax.pipeline.pipeline import Pipeline, Stages, pack
from gradjax.reporting import delivery
from gradjax.reporting.diagnosis import explain_counters
from gradjax.reporting.metrics import pipeline_metrics

Log = Callable[[int, dict[str, Any]], Any]

_LOGGER = logging.getLogger("gradjax")
_SHORT_LINE = ("grad_norm", "clip_factor", "loss_scale", "noise_scale", "skipped_steps", "spikes")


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
            of `explain`. Every process raises it, and a state that was donated is lost. Under
            `supervise`, which rolls back such a run, it must be false.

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

    def metrics_of(self, member: tuple[int, ...]) -> dict[str, Any]:
        """One member's metrics, as Python numbers."""
        return {
            key: value
            for keys, vector in self.vectors.items()
            for key, value in zip(keys, vector[member].tolist(), strict=True)
        }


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
        delivery.send(
            functools.partial(self._receive, list(gradients(differentiated(call.params)))),
            is_logged | (state.guard.diverged & self.stop),
            Message(is_logged, vectors, pack(counters), nonfinite_params),
            axes=call.axes,
            mesh=delivery.mesh_of((call.grads, call.params, state)),
        )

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
            metrics = message.metrics_of(member)
            has_incident |= metrics["dropped"]
            try:
                self.log(step, metrics)
            except Exception as error:
                errors.append(_log_failed(step, error))
                break

        warns = has_incident and self._may_warn(int(guard.attempted_steps.max()))
        stops = has_diverged and self.stop
        if warns or stops:
            nonfinite = dict(zip(paths, np.moveaxis(message.nonfinite, -1, 0), strict=True))
            explanation = explain_counters(message.counters, nonfinite)
            if warns:
                _LOGGER.warning(explanation)
            if stops:
                errors.append(explanation)
        return "\n\n".join(errors) or None

    def _may_warn(self, step: int) -> bool:
        """Whether a warning is due. A step that is not after the last one's begins a new run."""
        if self.warned_at is not None and 0 < step - self.warned_at < self.every:
            return False
        self.warned_at = step
        return True


def _write_a_line(step: int, metrics: dict[str, Any]) -> None:
    """The `log` of a `monitor` that was given none."""
    shown = {key: metrics[key] for key in _SHORT_LINE if key in metrics}
    texts = [f"{key} {x:.4g}" if type(x) is float else f"{key} {x}" for key, x in shown.items()]
    outcome = " was dropped" if metrics["dropped"] else ""
    _LOGGER.info("step %d%s: %s", step, outcome, ", ".join(texts))


def _log_failed(step: int, error: Exception) -> str:
    return (
        f"{''.join(traceback.format_exception(error))}\n"
        f"The log function of gradjax.monitor raised {error!r} at step {step}. It is called as "
        "log(step, metrics), with an integer and a dict of Python numbers. Repair it, or catch "
        "the error inside it so that training goes on."
    )


def _stacked(metrics: dict[str, Array]) -> dict[tuple[str, ...], Array]:
    """One vector for each dtype, under the keys of its metrics. Scalars are slow to hand over."""
    keys_by_dtype = defaultdict(list)
    for key, value in metrics.items():
        keys_by_dtype[value.dtype].append(key)
    return {tuple(keys): types.stack([metrics[k] for k in keys]) for keys in keys_by_dtype.values()}
