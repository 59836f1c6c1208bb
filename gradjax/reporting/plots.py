"""One figure of a run's history."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gradjax.reporting.history import ROLLED_BACK, History

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FIRST = ("loss", "grad_norm", "loss_scale", "noise_scale", "clip_factor")
_LOGARITHMIC = ("grad_norm", "loss_scale", "noise_scale", "attention_logit")
_DRAWN_OVER = {
    "clip_threshold": "grad_norm",
    "skip_threshold": "grad_norm",
    "loss_threshold": "loss",
    "batch_size": "noise_scale",
    "batch_grad_norm": "grad_norm",
    "batch_loss": "loss",
}
_NOT_DRAWN = (
    *("skipped", "skipped_steps", "diverged", "dropped"),
    *("updated", "calls_per_update", "spikes", "step", ROLLED_BACK),
)
_HEAT_MAPS = ("grad_norm", "update_ratio", "param_norm", "activation_max")
_MOST_LINES = 6
_MOST_ROW_LABELS = 25
_MOST_NAMED_SPIKES = 5


def plot_metrics(
    history: Iterable[Mapping[str, Any]] | Mapping[str, Any],
    path: str | os.PathLike[str] | None = None,
) -> "Figure":
    """Draws a panel for each metric, and marks overflows, spikes and rollbacks in all of them.

    Thresholds are drawn over what they limit, and the batch size over the noise scale. The groups
    of `track_layers` become three heat maps: each group's gradient norm against its own median, in
    which a spike stands out however small the group is, the update ratios, and the norm of the
    weights against their first, in which slow growth shows. Of `activation_stats`, the attention
    logits get a panel, and the largest activations a heat map against their first.

    Args:
        history: One dict for each step, such as `{"loss": loss, **metrics(state)}`, or one dict of
            series, as from `jax.lax.scan`. Dicts may be nested, and a key may be missing on some
            steps. `"step"`, if it is there, is the horizontal axis. A series with several axes
            must have the steps first, beside one series with a single axis such as `"step"`. It is
            averaged over its other axes.
        path: Where to save the figure, if anywhere.

    Returns:
        A matplotlib figure, which a notebook shows as it is.
    """
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(
            "plot_metrics needs matplotlib. Install it, or gradjax's 'plots' extra."
        ) from error

    run = History.of(history)
    panels = _panels(run)
    heat_maps = {name: run.by_group(name) for name in _HEAT_MAPS if run.groups(name)}
    if not panels and not heat_maps:
        raise ValueError(
            "history holds nothing to draw. Append {'loss': loss, **gradjax.metrics(state)} at "
            "each step."
        )
    heights = [1.6] * len(panels)
    heights += [np.clip(0.17 * len(groups), 1.6, 4.2) for groups in heat_maps.values()]
    figure = Figure(figsize=(9.5 if heat_maps else 8, 0.6 + sum(heights)), layout="constrained")
    column = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]

    for axes, (title, lines) in zip(column, panels.items(), strict=False):
        for key, values in lines.items():
            label = key.replace("_", " ") if len(lines) > 1 else None
            label = _as_text(key) if title == "attention_logit" else label
            _draw_line(axes, run.steps, values, key, label)
        _mark_drops(axes, run, labelled=axes is column[0])
        _finish(axes, title, np.concatenate(list(lines.values())))
    for axes, (name, groups) in zip(column[len(panels) :], heat_maps.items(), strict=True):
        _draw_heat_map(axes, run, name, groups)
        _mark_drops(axes, run, labelled=False, start=1.0, end=1.05)
    column[-1].set_xlabel("step")
    if path is not None:
        figure.savefig(path, dpi=120)
    return figure


def _as_text(name: str) -> str:
    """Matplotlib would read a name as a formula between dollars, or hide it after a `_`."""
    return " " * name.startswith("_") + name.replace("$", r"\$")


def _base(key: str) -> str:
    return key.rpartition("/")[2]


def _panels(run: History) -> dict[str, dict[str, np.ndarray]]:
    """The lines of each panel, by its title."""

    def rank(key: str) -> int:
        return _FIRST.index(key) if key in _FIRST else len(_FIRST)

    panels: dict[str, dict[str, np.ndarray]] = {}
    for key in sorted(run.series, key=rank):
        base = _base(key)
        values = run.series[key]
        if base.startswith("batch_") and base in _DRAWN_OVER:
            # It is 0 until it is known.
            values = np.where(values != 0, values, np.nan)
        if base in _NOT_DRAWN or (base in _DRAWN_OVER and not np.isfinite(values).any()):
            continue
        title = _DRAWN_OVER.get(base, base if base in _FIRST[1:] else key)
        if base == "batch_size" and not any(_base(other) == title for other in run.series):
            title = base
        panels.setdefault(title, {})[key] = values
    for group, values in run.by_group("noise_scale").items():
        panels.setdefault("noise_scale", {})[f"noise_scale/{group}"] = values
    logits = run.by_group("attention_logit")
    highest = sorted(logits, key=lambda layer: -np.nanmax(logits[layer]))[:_MOST_LINES]
    for layer in sorted(highest, key=_in_natural_order):
        panels.setdefault("attention_logit", {})[layer] = logits[layer]
    return panels


def _draw_line(
    axes: Any, steps: np.ndarray, values: np.ndarray, key: str, label: str | None
) -> None:
    shown = np.isfinite(values)
    style: dict[str, Any] = {
        "linewidth": 1.1,
        "marker": "o" if shown.sum() < 30 else None,
        "markersize": 3,
    }
    if _base(key) in _DRAWN_OVER:
        style["linestyle"] = "--"
    if key in ("loss_scale", "batch_size"):
        style["drawstyle"] = "steps-post"
    axes.plot(steps[shown], values[shown], label=label, **style)


def _draw_heat_map(axes: Any, run: History, name: str, groups: dict[str, np.ndarray]) -> None:
    from matplotlib.colors import LogNorm

    steps = run.steps
    names = sorted(groups, key=_in_natural_order)
    values = np.ma.masked_invalid([groups[group] for group in names])
    values = np.ma.masked_less_equal(values, 0)
    style: dict[str, Any] = {"cmap": "viridis", "norm": LogNorm() if values.count() else None}
    label = name.replace("_", " ")
    if name == "update_ratio":
        values = _without_dropped_batches(values, run.spikes)
    elif name in ("param_norm", "activation_max"):
        # These may have been taken on some steps only.
        is_known = ~np.isnan(list(groups.values())).all(0)
        steps, values = (
            (steps[is_known], values[:, is_known]) if is_known.any() else (steps, values)
        )
        firsts = np.take_along_axis(values, np.ma.getmaskarray(values).argmin(1)[:, None], axis=1)
        values = values / firsts
        widest = np.clip(np.exp(abs(np.ma.log(values)).filled(0).max()), 1.1, 100)
        style = {"cmap": "RdBu_r", "norm": LogNorm(1 / widest, widest)}
        label += " ÷ its first"
    else:
        values = values / np.ma.median(values, axis=1, keepdims=True)
        style = {"cmap": "RdBu_r", "norm": LogNorm(0.1, 10)}
        label += " ÷ its median"
        # Among hundreds of groups a spike is a single pixel, so the latest ones are named.
        for place in np.flatnonzero(run.spikes)[-_MOST_NAMED_SPIKES:]:
            row = values[:, place].argmax()
            axes.plot(steps[place], row, "o", color="black", markerfacecolor="none")
            text = {"xytext": (-6, 0), "textcoords": "offset points", "ha": "right", "va": "center"}
            axes.annotate(_as_text(names[row]), (steps[place], row), fontsize="small", **text)
    # With more steps than pixels, a column shows its largest value, so that no spike is lost.
    starts = np.unique(np.linspace(0, len(steps), 400, endpoint=False).astype(int))
    columns = np.ma.masked_equal(np.maximum.reduceat(values.filled(0), starts, axis=1), 0)
    mesh = axes.pcolormesh(
        steps[starts], np.arange(len(names)), columns, shading="nearest", **style
    )
    axes.figure.colorbar(mesh, ax=axes, label=label, pad=0.01, aspect=12)
    labelled = range(0, len(names), -(-len(names) // _MOST_ROW_LABELS))
    axes.set_yticks(labelled, [_as_text(names[place]) for place in labelled], fontsize="x-small")
    axes.set_ylim(len(names) - 0.5, -0.5)


def _without_dropped_batches(ratios: np.ma.MaskedArray, spikes: np.ndarray) -> np.ma.MaskedArray:
    """Holds the earlier ratios over the zeros of a dropped batch, which would look like a stall."""
    is_blank = ratios.count(axis=0) == 0
    sources = np.arange(len(spikes))
    for place in range(1, len(spikes)):
        is_holding = spikes[place] or sources[place - 1] != place - 1
        if is_blank[place] and is_holding:
            sources[place] = sources[place - 1]
    return ratios[:, sources]


def _in_natural_order(name: str) -> list[tuple[int, str]]:
    """Puts `blocks/2` before `blocks/10`."""
    parts = re.split(r"(\d+)", name)
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in parts]


def _mark_drops(axes: Any, run: History, labelled: bool, start: float = 0, end: float = 1) -> None:
    """Draws a line at each dropped step and rollback, between two shares of the panel's height."""
    rollbacks = run[ROLLED_BACK] >= 0 if ROLLED_BACK in run else np.zeros(0, bool)
    for kind, colour, marked in (
        ("dropped: overflow", "tab:red", run.overflows),
        ("dropped: spike", "tab:purple", run.spikes),
        ("rollback", "black", rollbacks),
    ):
        if marked.any():
            axes.vlines(
                run.steps[marked],
                start,
                end,
                transform=axes.get_xaxis_transform(),
                color=colour,
                alpha=0.35 if start == 0 else 1,
                linewidth=1,
                clip_on=False,
                label=f"{kind} ({marked.sum()})" if labelled else None,
            )


def _labelled_digits(decades: float) -> str:
    """The first digits of those ticks between two powers of ten that have room for a label."""
    if decades > 2.5:
        return ""
    return "25" if decades > 1 else "23457"


def _is_logarithmic(title: str, values: np.ndarray) -> bool:
    finite = values[np.isfinite(values)]
    positive = finite[finite > 0]
    if not len(positive):
        return False
    if title == "loss":
        # One spike must not flatten the whole curve, and a loss may be negative.
        return bool(len(positive) == len(finite) and positive.max() > 10 * np.median(positive))
    return bool(title in _LOGARITHMIC and positive.max() > 3 * positive.min())


def _finish(axes: Any, title: str, values: np.ndarray) -> None:
    if _is_logarithmic(title, values):
        axes.set_yscale("log", base=2 if title == "loss_scale" else 10)
        if title != "loss_scale":
            digits = _labelled_digits(decades=np.ptp(np.log10(axes.get_ylim())))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in digits else "")
    axes.set_ylabel(title.replace("_", " "))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="best", fontsize="small")
