"""What `monitor` does on the host. It uses NumPy only: JAX can deadlock inside a callback."""

import dataclasses
import logging
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradjax.core.trees import Path
from gradjax.reporting.diagnosis import explain_counters
from gradjax.transforms.guard_state import SkipNonfiniteState

Log = Callable[[int, dict[str, Any]], Any]

_LOGGER = logging.getLogger("gradjax")
_SHORT_LINE = ("grad_norm", "clip_factor", "loss_scale", "noise_scale", "skipped_steps", "spikes")


class Message(NamedTuple):
    """What the host learns of one call. Under `vmap`, leading axes run over the members.

    Attributes:
        is_logged: Whether `log` is to get the call.
        figures: The metrics, as vectors under tuples of their keys.
        counters: The state, with `None` in place of all that no incident is told from.
        spoiled: For each parameter, whether it is not finite. It is known only on an overflow.
    """

    is_logged: Any
    figures: dict[tuple[str, ...], Any]
    counters: SkipNonfiniteState
    spoiled: Any

    def metrics_of(self, member: tuple[int, ...]) -> dict[str, Any]:
        """One member's metrics, as Python numbers."""
        return {
            key: figure
            for keys, vector in self.figures.items()
            for key, figure in zip(keys, vector[member].tolist(), strict=True)
        }


@dataclasses.dataclass
class Listener:
    """The settings of `monitor`, and the step of its last warning."""

    log: Log
    every: int
    stop: bool
    warned_at: int | None = None

    def receive(self, paths: list[Path], message: Message) -> str | None:
        """Logs one call, and gives the text of the error that is to end the run, if any.

        `paths` are those of the parameters.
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
            spoiled = dict(zip(paths, np.moveaxis(message.spoiled, -1, 0), strict=True))
            explanation = explain_counters(message.counters, spoiled)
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


def write_a_line(step: int, metrics: dict[str, Any]) -> None:
    """The `log` of a `monitor` that was given none."""
    shown = {key: metrics[key] for key in _SHORT_LINE if key in metrics}
    figures = [f"{key} {x:.4g}" if type(x) is float else f"{key} {x}" for key, x in shown.items()]
    outcome = " was dropped" if metrics["dropped"] else ""
    _LOGGER.info("step %d%s: %s", step, outcome, ", ".join(figures))


def _log_failed(step: int, error: Exception) -> str:
    return (
        f"{''.join(traceback.format_exception(error))}\n"
        f"The log function of gradjax.monitor raised {error!r} at step {step}. It is called as "
        "log(step, metrics), with an integer and a dict of Python numbers. Repair it, or catch "
        "the error inside it so that training goes on."
    )
