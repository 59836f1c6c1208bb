"""A run's metrics as series, read from what a training loop has collected."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

# The key of a group's metric: the name of a state if there are several, the metric and the group.
_OF_A_GROUP = re.compile(
    r"(.*?/)??(grad_norm|param_norm|update_norm|update_ratio|noise_scale|attention_logit|headroom"
    r"|activation_max|activation_rms|activation_grad_max|activation_grad_rms)/(.+)"
)
# The key by which a row says that the run has gone back from it to the step that it holds.
ROLLED_BACK = "rolled_back_to"
_FORMS = "history must be a list with one dict for each step, or a dict of series of one length."


class Rows(list):
    """The history of `supervise`. Growth is measured from the `baseline`, before its first row."""

    baseline: Mapping[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class History:
    """One float for each step and key, NaN where there is none. A key is read only on demand.

    Attributes:
        columns: For each key, the rows that may hold it and its name in them, or else its series.
        rows: The numbers of the rows that this history covers.
        member: Which of the values that `vmap` or `pmap` gave for one step to take. By default
            they are averaged.
        calls: How many calls the run has made, if that is known.
    """

    columns: Mapping[str, Any]
    rows: range
    member: tuple[int, ...] = ()
    calls: int | None = None
    _read: dict[tuple[str, range], np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, history: Any, members: tuple[int, ...] = ()) -> Self:
        """Reads one dict for each step, or one dict of series.

        `members` is the shape of a `vmap` around the run, whose axes may come before the steps.
        """
        if not isinstance(history, Mapping):
            rows = list(history)
            if isinstance(history, Rows) and history.baseline:
                rows.insert(0, history.baseline)
            if not all(issubclass(kind, Mapping) for kind in set(map(type, rows))):
                raise ValueError(_FORMS)
            return cls(_columns_of_rows(rows), range(len(rows)))
        columns = _flattened(history)
        length = next((len(x) for x in columns.values() if _rank(x) == 1), None)
        columns = {key: _steps_first(key, x, members, length) for key, x in columns.items()}
        lengths = {len(x) if _rank(x) else None for x in columns.values()}
        if None in lengths or len(lengths) > 1:
            raise ValueError(_FORMS)
        return cls(columns, range(next(iter(lengths), None) or 0))

    def __contains__(self, key: str) -> bool:
        return key in self.columns

    def __getitem__(self, key: str) -> np.ndarray:
        if (key, self.rows) not in self._read:
            self._read[key, self.rows] = _as_floats(self.columns[key], self.rows)
        values = self._read[key, self.rows]
        if self.member and values.ndim > len(self.member):
            values = np.moveaxis(values, 0, -1)[self.member].T
        return values.reshape(len(values), -1).mean(1) if values.ndim > 1 else values

    def has_value(self, key: str) -> np.ndarray:
        """Which rows hold the key. In an array, a gap cannot be told from a NaN."""
        column = self.columns[key]
        if hasattr(column, "shape"):
            return np.ones(len(self.rows), bool)
        return np.array([value is not None for value in _values(column, self.rows)], bool)

    def between(self, start: int, stop: int | None, stride: int = 1) -> Self:
        """The history of some of these rows."""
        return dataclasses.replace(self, rows=self.rows[start:stop:stride])

    def groups(self, metric: str) -> dict[str, str]:
        """For each group that has the metric, its key."""
        found = filter(None, map(_OF_A_GROUP.fullmatch, self.columns))
        return {(key[1] or "") + key[3]: key[0] for key in found if key[2] == metric}

    @functools.cached_property
    def steps(self) -> np.ndarray:
        """The key `step`, where it is there, or else the numbers of the rows from 1."""
        numbers = np.arange(self.rows.start, self.rows.stop, self.rows.step) + 1
        known = np.isfinite(self["step"]) if "step" in self else np.zeros(0, bool)
        if not known.any():
            return numbers
        # Before the first row with a step and after the last, each row counts as one step.
        beyond = numbers - np.clip(numbers, numbers[known][0], numbers[known][-1])
        return np.interp(numbers, numbers[known], self["step"][known]) + beyond

    @functools.cached_property
    def is_current(self) -> np.ndarray:
        """False for the rows that a return to an earlier step has left behind."""
        reached = np.fmin(self.steps, self[ROLLED_BACK]) if ROLLED_BACK in self else self.steps
        return self.steps <= np.minimum.accumulate(reached[::-1])[::-1]

    def step_at(self, row: int) -> int | None:
        """The step of a row, if the history tells it."""
        return round(self.steps[row]) if self.tells_steps else None

    @property
    def tells_steps(self) -> bool:
        """Whether it has the key `step`, or else a row for each call, as far as is known."""
        return "step" in self or len(self.rows) >= (self.calls or 0)

    def when(self, row: Any) -> str:
        """The time of a row, in words."""
        number = f"{self.steps[row]:.0f}"
        return f"step {number}" if self.tells_steps else f"row {number} of the history"

    @functools.cached_property
    def series(self) -> dict[str, np.ndarray]:
        """The metrics of the whole model, each once."""
        keys = [key for key in self.columns if not _OF_A_GROUP.fullmatch(key)]
        return {key: self[key] for key in keys if not self._is_repeat(key)}

    def by_group(self, metric: str) -> dict[str, np.ndarray]:
        """Each group's series of a metric, once."""
        keys = self.groups(metric).items()
        return {group: self[key] for group, key in keys if not self._is_repeat(key)}

    @property
    def overflows(self) -> np.ndarray:
        """The steps that a guard skipped."""
        return self._any(["skipped"])

    @property
    def spikes(self) -> np.ndarray:
        """The steps that were dropped for any other reason."""
        keys = [key for key in self.columns if key.rpartition("/")[2] == "dropped"]
        return self._any(keys) & ~self.overflows

    def _any(self, keys: list[str]) -> np.ndarray:
        flags = [self[key] > 0 for key in keys if key in self]
        return np.any([np.zeros(len(self.rows), bool), *flags], axis=0)

    def _is_repeat(self, key: str) -> bool:
        """Whether the key repeats a plainer one, as those of the first in a dict of states do."""
        plain = key.partition("/")[2]
        return plain in self and np.array_equal(self[key], self[plain], equal_nan=True)


@dataclasses.dataclass(frozen=True)
class _InRows:
    rows: list[Mapping[Any, Any]]
    name: Any


def _columns_of_rows(rows: list[Mapping[Any, Any]]) -> dict[str, _InRows]:
    names = dict.fromkeys(itertools.chain(*rows[:1], *rows[-1:]))
    # A long history has the same keys in most rows, which a set finds out far sooner than a dict.
    names |= dict.fromkeys(sorted(set().union(*rows) - names.keys(), key=str))
    columns: dict[str, _InRows] = {}
    for name in names:
        first = next(row[name] for row in rows if name in row)
        if isinstance(first, Mapping):
            inner = _columns_of_rows([row.get(name) or {} for row in rows])
            columns |= {f"{name}/{key}": column for key, column in inner.items()}
        else:
            columns[str(name)] = _InRows(rows, name)
    return columns


def _flattened(metrics: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in metrics.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}/{inner}": leaf for inner, leaf in _flattened(value).items()}
        else:
            flat[str(key)] = value
    return flat


def _rank(values: Any) -> int:
    return 1 if isinstance(values, list) else np.ndim(values)


def _steps_first(key: str, values: Any, members: tuple[int, ...], length: int | None) -> Any:
    """The series with its steps on the first axis, if something tells which axis that is.

    `length` is that of a series with a single axis. A `scan` inside a `vmap` has the steps last.
    """
    if _rank(values) < 2:
        return values
    shape = values.shape
    if members and shape[:-1] == members and shape[1:] != members:
        return np.moveaxis(np.asarray(values), -1, 0)
    if (members and shape[1 : 1 + len(members)] == members) or shape[0] == length:
        return values
    rows = np.reshape(values, (len(values), -1))
    # The replicas of a `pmap` all have the same values.
    if np.array_equal(rows, np.broadcast_to(rows[:, :1], rows.shape), equal_nan=True):
        return values
    raise ValueError(
        f"history['{key}'] has the shape {shape}, and nothing tells which axis holds the steps. "
        "Pass the series of one member, or put the steps first and add the key 'step' with their "
        "numbers."
    )


def _values(column: Any, rows: range) -> list[Any]:
    chosen = slice(rows.start, rows.stop, rows.step)
    if isinstance(column, _InRows):
        return [row.get(column.name) for row in column.rows[chosen]]
    return column[chosen]


def _as_floats(column: Any, rows: range) -> np.ndarray:
    if hasattr(column, "shape"):
        return np.asarray(column)[rows.start : rows.stop : rows.step].astype(float)
    values = _values(column, rows)
    places = [place for place, value in enumerate(values) if value is not None]
    known: list[Any] = [values[place] for place in places]
    if known and isinstance(known[0], jax.Array):
        known = jax.device_get(known)
    try:
        present = np.array(known, float)
    except ValueError:
        # The run went on with another number of devices, or a scalar stands in for a gap.
        present = np.array([np.asarray(value, float).mean() for value in known])
    series = np.full((len(values), *present.shape[1:]), np.nan)
    series[places] = present
    return series
