"""Looking at the state that a call has left, and acting on what it shows."""

import functools
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from gradjax.core.sharding.types import on_host
from gradjax.core.states import read
from gradjax.core.trees import name_of, named_leaves
from gradjax.pipeline.pipeline import pipelines_in
from gradjax.reporting.diagnosis import explain, findings
from gradjax.reporting.finding import Finding
from gradjax.reporting.history import ROLLED_BACK, History, Rows
from gradjax.reporting.incidents import is_routine
from gradjax.reporting.metrics import metrics
from gradjax.supervision.evidence import Evidence
from gradjax.supervision.snapshots import Snapshot, Snapshots
from gradjax.supervision.state import State
from gradjax.supervision.trouble import Trouble, relapse, trouble_in
from gradjax.supervision.weights import Growth, leapt_weights

Row = dict[str, Any]

_LOGGER = logging.getLogger("gradjax")
_REPLAY = "replay its incident: print(gradjax.check_numerics(train_step)(*incident.arguments))"
_MOST_ROWS = 1000
_RATE_DIVISOR = 3
# A run is healthy again once it has come this many rows beyond the place of its last trouble.
_HEALTHY_ROWS = 20
# After slow trouble, a relapse counts for this many rows.
_PROBATION_ROWS = 6


class Watch:
    """The history, the snapshots and the incidents of a run.

    Attributes:
        call: The latest call.
        first_row: That of the first call that was not dropped. Growth is measured against it.
        error: What is to be raised, as soon as that would not lose the caller's state.
    """

    def __init__(
        self,
        evidence: Evidence,
        functions: Mapping[str, Callable[..., Any]],
        every: int,
        max_rollbacks: int,
    ) -> None:
        self.evidence = evidence
        self.every = every
        self.history = Rows()
        self.error: Exception | None = None
        self._functions = functions
        self._max_rollbacks = max_rollbacks

    def start(self, state: State) -> None:
        """Begins to watch a run, which may be one that the user has restored."""
        self._leave_behind(state.counters.step)
        self.call: Any = None
        self.first_row: Row = {}
        self._first_arguments: list[Any] = []
        self._snapshots = Snapshots(copies=self._max_rollbacks > 0)
        self._snapshots.take(state, self.first_row, self.every)
        self._growth = Growth(state.counters, state.counters)
        self._rollbacks = 0
        self._healthy_from = 0
        self._probation: tuple[Snapshot, int] | None = None
        self._has_moved = False
        self._is_sweep = False
        self._logged_until: dict[str, float] = {}
        # A model may have parameters of minus infinity on purpose.
        self._known = {own[:3] for own in findings(state.tree) if own.kind.startswith("nonfinite")}

    def review(self, state: State, is_row: bool) -> State:
        """Looks at the latest call, once. It returns the state to go on with."""
        call = self.call
        if call is None:
            return state
        is_dropped = call.drop_in(state) is not None
        if not is_dropped:
            self._growth = self._growth.after(state.counters)
        huge = leapt_weights(state, call.before, is_dropped) or self._growth.explosion(is_dropped)
        is_urgent = state.counters.diverged or huge
        if call.is_reviewed and not is_urgent:
            return state
        self._has_moved |= not is_dropped
        self._is_sweep |= bool(state.counters.members_differ)
        if not is_dropped and not self.first_row:
            self.first_row.update(self._row(state), step=call.before.step)
            self._first_arguments = call.arguments
            self.history.baseline = self.history.baseline or self.first_row
        self.record_drop(state)
        call.is_reviewed = True
        if not (is_row or call.is_incident or is_urgent):
            return state

        row = self._row(state)
        if is_row:
            self.history.append(row)
        found = self._findings(state, row) + huge
        trouble = self._trouble(state, row, found, is_row)
        # A drop and the cause of a rollback are logged with their incidents.
        in_incidents = ["overflow", "spike", *(trouble.kinds if trouble else ())]
        for finding in found:
            if finding.kind not in in_incidents:
                self._warn(finding.kind, finding.text, until=np.inf)
        if trouble:
            state = self._rolled_back(state, trouble)
        elif is_row and not is_dropped and not state.counters.streak:
            self._snapshots.take(state, row, self._row_steps(state))
            if state.counters.step >= self._healthy_from:
                self._rollbacks = 0
        if is_row:
            self._thin_out()
            self._notify("log", row["step"], dict(row))
        return state

    def record_drop(self, state: State) -> None:
        """Makes an incident of the latest call, if it was dropped and that was not routine."""
        call = self.call
        kind = call.drop_in(state)
        if kind is None or call.is_incident or call.is_reviewed:
            return
        if kind == "overflow" and self._is_routine(state):
            return
        call.is_incident = True
        texts = [own.text for own in findings(state.tree) if own.kind == kind]
        text = "\n".join([f"Step {state.counters.step} was dropped.", *texts])
        text = re.sub("run that step.*check_numerics.*", _REPLAY, text)
        self._warn(kind, text, until=state.counters.step + self._row_steps(state))
        self._notify("on_incident", self.evidence.record(kind, text, call, state))

    @jax.transfer_guard("allow")
    def figures(self, arguments: list[Any]) -> Mapping[str, Any]:
        """What the probe gives for these arguments, of which the last holds the keywords."""
        probe = self._functions.get("probe", lambda *args, **kwargs: {})
        try:
            figures = probe(*arguments[:-1], **arguments[-1])
            if not isinstance(figures, Mapping):
                raise ValueError(f"probe must return a dict, got a {type(figures).__name__}.")
        except Exception as error:
            error.add_note(
                "This came from the probe of gradjax.supervise, which gets the arguments of "
                "train_step: probe=lambda state, batch: stats(state.params, batch, state=state)"
            )
            self._fail(error)
            return {}
        return {name_of(path): figure for path, figure in named_leaves(figures, is_leaf=None)}

    def raise_any_error(self) -> None:
        """Raises the error that is waiting, if there is one."""
        error, self.error = self.error, None
        if error:
            raise error

    def _row(self, state: State) -> Row:
        values = {**metrics(state.tree), **self.call.scalars, "step": state.counters.step}
        return {key: _number(value) for key, value in values.items()}

    def _row_steps(self, state: State) -> int:
        """The steps from one row to the next. A call with a `scan` inside takes several."""
        return self.every * max(state.counters.step - self.call.before.step, 1)

    def _findings(self, state: State, row: Row) -> list[Finding]:
        """The findings on the state and on the history, which ends in this row."""
        steps = range(self.first_row.get("step", 0) + 1, row["step"])
        rows = [self.first_row, *(own for own in self.history if own["step"] in steps), row]
        found = findings(state.tree, history=rows if self.first_row else None)
        if self._probation and self._rollbacks < self._max_rollbacks:
            start, end = self._probation
            found += relapse(row, start) if row["step"] <= end else []
        return [own for own in found if own[:3] not in self._known]

    def _trouble(
        self, state: State, row: Row, found: list[Finding], is_row: bool
    ) -> Trouble | None:
        """The reason to roll back, if the findings hold one."""
        if self._is_sweep and state.counters.not_diverged:
            return None
        may_slow_down = is_row and state.form.rate_factors and "probe" in self._functions
        confirm = functools.partial(self._on_first_batch, state, row) if may_slow_down else None
        trouble = trouble_in(state, found, self._rollbacks > 0, confirm)
        # Trouble that has crept up since before the oldest snapshot may be the run's nature.
        is_old = trouble and trouble.is_slow and trouble.onset <= self._snapshots.kept[0].step
        return None if is_old else trouble

    def _on_first_batch(self, state: State, row: Row) -> list[Finding]:
        figures = self.figures(self.call.signature.with_state(self._first_arguments, state.parts))
        row = row | {key: _number(x) for key, x in figures.items()}
        return self._findings(state, row) if figures else []

    def _is_routine(self, state: State) -> bool:
        """Whether the overflow is one by which a dynamic loss scale finds its limit."""
        pipelines = pipelines_in(read(state.tree, view=lambda x: on_host(x).max()))
        overflowed = [own for own in pipelines if own.overflowed]
        has_bad_loss = not np.isfinite(_number(self.call.scalars.get("loss", 0.0)))
        are_routine = [is_routine(own.guard, own.loss_scale) for own in overflowed]
        return not state.agreed(has_bad_loss or not are_routine or not all(are_routine))[0]

    def _rolled_back(self, state: State, trouble: Trouble) -> State:
        step = state.counters.step
        if self._rollbacks >= self._max_rollbacks:
            self._fail(self._last_words(state, trouble))
            return state
        # The rate is not blamed for a first divergence, or if no step has been applied since.
        is_rate = trouble.is_slow or (self._rollbacks and self._has_moved)
        divisor = _RATE_DIVISOR if is_rate and state.form.rate_factors else 1
        self._snapshots.forget_from(trouble.onset)
        target = self._snapshots.kept[-1].step
        lowered = f", and the learning rate was divided by {divisor}" if divisor > 1 else ""
        text = f"After step {step} the run went back to step {target}{lowered}.\n{trouble.text}"
        _LOGGER.warning(text)
        self._leave_behind(target)
        self._notify("on_incident", self.evidence.record("rollback", text, self.call, state))
        self._rollbacks += 1
        self._healthy_from = 2 * step - target + _HEALTHY_ROWS * self._row_steps(state)
        if trouble.is_slow:
            start = self._snapshots.kept[-1]._replace(leaves=[])
            self._probation = start, step + _PROBATION_ROWS * self._row_steps(state)
        self._has_moved = False
        self._logged_until.clear()
        restored = self._snapshots.restored(state, divisor, self.call.donated)
        self.call.before = restored.counters
        self._growth = Growth(restored.counters, restored.counters)
        return restored

    def _last_words(self, state: State, trouble: Trouble) -> FloatingPointError:
        text = explain(state.tree, history=self.history or None)
        lines = [
            f"The run has stopped after step {state.counters.step}, because its trouble has "
            f"outlasted {self._rollbacks} rollbacks (max_rollbacks).",
            *(line for line in trouble.text.splitlines() if line.partition(": ")[0] not in text),
            text,
        ]
        if not state.form.rate_factors and self._has_moved:
            lines.append("For rollbacks to lower the rate, end the chain in gradjax.rate_factor().")
        return FloatingPointError("\n".join(lines))

    def _leave_behind(self, step: int) -> None:
        """Marks the rows after this step as no longer part of the run."""
        if self.history:
            self.history[-1][ROLLED_BACK] = min(step, self.history[-1].get(ROLLED_BACK, step))

    def _thin_out(self) -> None:
        if len(self.history) > _MOST_ROWS:
            current = np.flatnonzero(History.of(list(self.history)).is_current[: _MOST_ROWS // 2])
            self.history[: _MOST_ROWS // 2] = [self.history[row] for row in current[::2]]

    def _warn(self, kind: str, text: str, until: float) -> None:
        """Logs a finding, unless one of its kind has been logged lately."""
        if self.call.before.step >= self._logged_until.get(kind, 0):
            _LOGGER.warning(text)
        self._logged_until[kind] = until

    def _notify(self, name: str, *args: Any) -> None:
        try:
            self._functions.get(name, lambda *args: None)(*args)
        except Exception as error:
            error.add_note(
                f"This came from the function {name} of gradjax.supervise. Your state is intact. "
                "Repair that function, or catch the error inside it so that training goes on."
            )
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        # There may be no next call to raise it.
        _LOGGER.error("gradjax.supervise is stopping the run: %r", error)
        self.error = self.error or error


def _number(value: Any) -> Any:
    """A Python number. The members of a `vmap` or `pmap` count by their mean."""
    array = on_host(value)
    return array.astype(float).mean().item() if array.ndim else array.item()
