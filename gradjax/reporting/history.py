"""A run's metrics as series, read from what a training loop has collected."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

# The key of a group's metric: the name of a state if there are several, the metric and the group.
_OF_A_GROUP = re.compile(
    r"(.*?/)??(grad_norm|param_norm|update_norm|update_ratio|noise_scale)/(.+)"
)


class History(NamedTuple):
    """One float for each step and key, NaN where there is none. Values from `pmap` are averaged.

    Attributes:
        series: The metrics of the whole model.
        by_group: For each metric that groups have, each group's series.
    """

    steps: np.ndarray
    series: dict[str, np.ndarray]
    by_group: dict[str, dict[str, np.ndarray]]

    @classmethod
    def of(cls, history: Any) -> "History":
        """Reads one dict for each step, or one dict of series."""
        columns = _columns(history)
        lengths = {_length(values) for values in columns.values()}
        if None in lengths or len(lengths) > 1:
            raise ValueError(
                "history must be a list with one dict for each step, or a dict of series of one "
                "length."
            )
        means = {key: _means(values) for key, values in columns.items()}
        series = {}
        by_group: dict[str, dict[str, np.ndarray]] = {}
        for key, values in means.items():
            if _is_repeat(key, means):
                continue
            if parts := _OF_A_GROUP.fullmatch(key):
                owner, name, group = parts.groups("")
                by_group.setdefault(name, {})[owner + group] = values
            else:
                series[key] = values
        count = next(iter(lengths), None) or 0
        return cls(series.get("step", np.arange(1, count + 1)), series, by_group)

    @property
    def overflows(self) -> np.ndarray:
        """The steps that a guard skipped. Without a guard, `skipped` is that of `skip_spikes`."""
        has_no_guard = "skip_threshold" in self.series and "diverged" not in self.series
        return self._any([] if has_no_guard else ["skipped"])

    @property
    def spikes(self) -> np.ndarray:
        """The steps that were dropped for any other reason."""
        # An inner `skipped` stays true while calls are kept, so `dropped` is used if it is there.
        flag = "dropped" if "dropped" in self.series else "skipped"
        keys = [key for key in self.series if key.rpartition("/")[2] == flag]
        return self._any(keys) & ~self.overflows

    def _any(self, keys: list[str]) -> np.ndarray:
        flags = [self.series[key] > 0 for key in keys if key in self.series]
        return np.any([np.zeros(len(self.steps), bool), *flags], axis=0)


def _is_repeat(key: str, series: dict[str, np.ndarray]) -> bool:
    """Whether a key with a path in front holds the same figures as a plainer one."""
    plainer = [key.partition("/")[2], f"batch_{key.rpartition('/')[2]}"]
    twins = [series[other] for other in plainer if "/" in key and other in series]
    return any(np.array_equal(series[key], twin, equal_nan=True) for twin in twins)


def _columns(history: Any) -> dict[str, Any]:
    if isinstance(history, Mapping):
        return jax.device_get(_flattened(history))
    rows = jax.device_get([_flattened(row) for row in history])
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: [row.get(key, np.nan) for row in rows] for key in keys}


def _flattened(metrics: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in metrics.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}/{inner}": leaf for inner, leaf in _flattened(value).items()}
        else:
            flat[str(key)] = value
    return flat


def _length(values: Any) -> int | None:
    return len(values) if isinstance(values, list) or np.ndim(values) else None


def _means(values: Any) -> np.ndarray:
    return np.array(
        [np.mean(value, dtype=float) if np.ndim(value) else value for value in values], float
    )
