"""Plot current, planned and proposed coverage, and their values."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nljax.escaping import escape_controls
from nljax.plot import style
from nljax.tables.advice.summary import Advice

_MAX_TARGET_COUNT, _MAX_NAME_LENGTH = 40, 32

SERIES_INDEX = {"plan": 0, "planned": 0, "current": 1, "uniform": 2, "proposed": 3}
"""The index for `style.get_series_style`, so that a coverage has the same colour in every panel."""


def coverage(advice: Advice, axes: Any = None) -> Figure:
    """Coverage by target, and the value of each coverage, including a proposed one.

    Of many targets, those that change most are shown.
    """
    figure, (coverage_ax, value_ax) = style.get_axes(axes, 2)
    if axes is None:
        row_count = min(len(advice.targets), _MAX_TARGET_COUNT)
        figure.set_size_inches(10, max(4.4, 1.2 + 0.2 * row_count))
    draw_targets(coverage_ax, advice, _MAX_TARGET_COUNT, _MAX_NAME_LENGTH)
    _draw_values(value_ax, advice.value.dropna(how="all"))
    style.add_legend(figure, [coverage_ax, value_ax], coverage_ax.get_legend_handles_labels()[0])
    return figure


def draw_targets(ax: Axes, advice: Advice, max_target_count: int, max_name_length: int) -> None:
    """Draw one row per target, for the targets whose coverages differ most."""
    table = advice.targets.filter(["current", "proposed", "planned"])
    spread = np.ptp(table.fillna(0).to_numpy(), axis=1)
    subset = table.iloc[np.argsort(-spread, kind="stable")[:max_target_count]]
    subset = subset.sort_values("planned").dropna(axis="columns", how="all")

    rows = np.arange(len(subset))
    ax.hlines(rows, subset.min(axis="columns"), subset.max(axis="columns"), color="0.75", zorder=1)
    for name in subset.columns:
        series_style = style.get_series_style(SERIES_INDEX[name])
        ax.plot(subset[name], rows, linestyle="", label=name, **series_style)
    closed = advice.closed_targets
    labels = [_format_target(name, name in closed, max_name_length) for name in subset.index]
    ax.set_yticks(rows, labels, parse_math=False)
    note = f"\nthe {len(subset)} of {len(table):,} targets that change most"
    ax.set(xlabel="coverage" + note * (len(subset) < len(table)), ylim=(-1, len(subset)))
    ax.xaxis.set_major_formatter(lambda share, _: f"{100 * share:zg}%")
    ax.grid(color=style.GRID_COLOR)


def _draw_values(ax: Axes, values: pd.DataFrame) -> None:
    for index, (name, (mean, low, high)) in enumerate(values.iterrows()):
        series_style = style.get_series_style(SERIES_INDEX[str(name)])
        ax.vlines(index, low, high, color=series_style["color"])
        ax.plot(index, mean, **series_style)
        ax.annotate(f"{mean:.3g}", (index, mean), (8, -3), textcoords="offset points")
    ax.set_xticks(range(len(values)), values.index)
    interval = ", with 90% interval" if values.low.notna().any() else ", if the fit is exact"
    ax.set(ylabel="defender's expected utility" + interval, xlim=(-0.5, len(values) - 0.3))
    ax.grid(axis="y", color=style.GRID_COLOR)


def _format_target(name: str, is_closed: bool, max_length: int) -> str:
    label = escape_controls(name)
    if len(label) > max_length:
        # Keep both ends, since long names often differ only in a suffix.
        kept_length = (max_length - 1) // 2
        label = f"{label[:kept_length]}…{label[-kept_length:]}"
    return f"{label} (closed)" if is_closed else label
