"""The distribution of the estimation errors in a study's kept runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from nljax import checks
from nljax.escaping import escape_controls
from nljax.plot import series, style

_MAX_PANELS, _BIN_COUNT = 4, 40

_QUANTILE_RANGE = 0.01, 0.99
"""The histogram's range. Estimates of γ are so heavy-tailed that the full range fills one bin."""


def estimates(
    result: xr.Dataset,
    axes: Any = None,
    *,
    parameter: str | None = None,
    entries: Sequence[int] | None = None,
) -> Figure:
    """Estimate minus true value in the runs that a study kept, with a panel for each entry.

    One sample size gives histograms, and several give a box at each. By default the parameter is γ
    if the true nests' was learned and else w, and the entries are the first four that were learned.
    """
    if "w_runs" not in result or "true_w" not in result:
        raise ValueError("estimates needs a study of a NestedLogit with keep=, such as keep=1000.")
    result = series.require_one_extra_dim(result, "estimates")
    views, lines = series.split_by_parameter(result), series.list_series(result)
    if "gamma" in views and ("fitted_nest" in result.dims or views["gamma"][1].mse.isnull().all()):
        del views["gamma"]
    if not views:
        raise ValueError("No estimate here has a true value to compare with; choose w or c.")
    parameter = parameter or ("gamma" if "gamma" in views else next(iter(views)))
    checks.check_choice("learned parameter", parameter, views)
    title, view = views[parameter]
    truth, entry_dim = view[f"true_{parameter}"], "nest" if parameter == "gamma" else "target"
    if parameter == "c":
        truth = truth - truth.isel(target=-1)
    errors = view[f"{parameter}_runs"] - truth
    if entries is None:
        varies = errors.max("kept") > errors.min("kept")
        learned = varies.any([name for name in varies.dims if name != entry_dim])
        entries = [int(entry) for entry in np.flatnonzero(learned)[:_MAX_PANELS]] or [0]

    figure, axes = style.get_axes(axes, len(entries))
    label, is_histogram = f"estimate − truth of {title}", result.sizes["samples"] == 1
    for ax, entry in zip(axes, entries, strict=True):
        panel_title = escape_controls(f"{entry_dim} {errors[entry_dim].values[entry]}")
        ax.set_title(panel_title, parse_math=False)
        draw_panel = _draw_histograms if is_histogram else _draw_boxes
        draw_panel(ax, errors.isel({entry_dim: entry}), lines)
        ax.set_xlabel(label if is_histogram else "attacks per coverage")
    axes[0].set_ylabel("share of kept runs" if is_histogram else label)
    handles = series.build_handles(lines, "" if is_histogram else ", median")
    handles.append(Line2D([], [], label="true value", **style.REFERENCE_LINE))
    if not is_histogram:
        handles.append(Line2D([], [], color="0.4", linewidth=4, label="50% of runs; thin: 90%"))
    style.add_legend(figure, axes, handles)
    return figure


def _draw_histograms(ax: Axes, errors: xr.DataArray, lines: list[series.Series]) -> None:
    finite = errors.values[np.isfinite(errors.values)]
    limits = [0, *np.quantile(finite, _QUANTILE_RANGE)] if finite.size else []
    edges = np.histogram_bin_edges(limits, _BIN_COUNT)
    for _, line_style, indexers in lines:
        counts, _ = np.histogram(errors.isel(indexers).dropna("kept"), edges)
        ax.stairs(counts / errors.sizes["kept"], edges, color=line_style["color"], linewidth=1.4)
    ax.axvline(0, **style.REFERENCE_LINE)


def _draw_boxes(ax: Axes, errors: xr.DataArray, lines: list[series.Series]) -> None:
    """Group the boxes at each sample size, within half of the smallest step in log samples."""
    samples = errors.samples.values
    group_width = np.diff(np.log(samples)).min() / 2
    for index, (_, line_style, indexers) in enumerate(lines):
        runs = errors.isel(indexers).transpose("kept", "samples").to_pandas()
        low, lower, median, upper, high = runs.quantile([0.05, 0.25, 0.5, 0.75, 0.95]).to_numpy()
        positions = samples * np.exp(group_width * ((index + 0.5) / len(lines) - 0.5))
        ax.vlines(positions, low, high, color=line_style["color"], linewidth=1)
        ax.vlines(positions, lower, upper, color=line_style["color"], linewidth=4)
        ax.plot(positions, median, linestyle="", markerfacecolor="w", **line_style)
    ax.axhline(0, **style.REFERENCE_LINE)
    ax.set_xscale("log")
    # Spreads shrink by orders of magnitude, so the axis is linear only below the smallest.
    if (spreads := errors.to_masked_array().std(errors.get_axis_num("kept")).compressed()).any():
        ax.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(spreads[spreads > 0].min())))
    ax.grid(color=style.GRID_COLOR)
