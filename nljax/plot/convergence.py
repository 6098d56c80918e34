"""Error against sample size: the paper's Figure 1."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from nljax.plot import series, style

_RUN_STYLE: dict[str, Any] = {"color": "0.25", "linewidth": 0.6}
_FAILURE_STYLE: dict[str, Any] = {"marker": "X", "markersize": 10, "mfc": "w", "linestyle": ""}

_MAX_BANDED_SERIES = 4
"""Above this count only medians are drawn, since the quantile bands would overlap."""


def convergence(result: xr.Dataset, axes: Any = None) -> Figure:
    """A log-log panel for each estimated parameter, with every estimator of a study.

    A study with γ both known and learned shows w and c with γ known, as the paper does.
    One extra dimension, such as the designs, gives more lines. A single line also gets its first
    three runs. If the true model is not a `NestedLogit`, one panel shows the measure `divergence`.
    """
    result = series.require_one_extra_dim(result, "convergence")
    if "true_w" not in result and result.mse.isnull().all():
        return _plot_divergence(result, axes)
    views, lines = series.split_by_parameter(result), series.list_series(result)
    figure, axes = style.get_axes(axes, len(views))
    extra_dims, has_bands = series.get_extra_dims(result), len(lines) <= _MAX_BANDED_SERIES
    for ax, (title, view) in zip(axes, views.values(), strict=True):
        series.set_samples_axis(ax, result)
        ax.set(yscale="log", title=title)
        for index, (_, line_style, indexers) in enumerate(lines):
            if has_bands:
                _draw_spread(ax, view.isel(indexers), line_style, draw_runs=len(lines) == 1)
            _draw_median(ax, view.isel(indexers), line_style, index)
        for _, line_style, indexers in lines if has_bands else []:
            if indexers["estimator"] == 0:
                color = {"color": line_style["color"]} if extra_dims else {}
                ax.plot(view.samples, view.isel(indexers).crlb, **style.REFERENCE_LINE | color)
    axes[0].set_ylabel("squared error, mean over entries")

    handles = series.build_handles(lines, ", median")
    if has_bands:
        handles += [
            Line2D([], [], color="0.4", linestyle="--", label="mean, with hollow markers"),
            Line2D([], [], label="Cramér–Rao bound, if unbiased", **style.REFERENCE_LINE),
            Patch(color="0.8", label="50% and 90% of runs"),
        ]
    if len(lines) == 1:
        handles.append(Line2D([], [], label="three single runs", **_RUN_STYLE))
    if (result.failed > style.FAILURE_THRESHOLD).any():
        handles.append(Line2D([], [], label=style.FAILED_LABEL, color="0.4", **_FAILURE_STYLE))
    style.add_legend(figure, axes, handles)
    return figure


def _plot_divergence(result: xr.Dataset, axes: Any) -> Figure:
    if "divergence" not in result:
        raise ValueError("This attacker has no true w, c and γ; add the measure divergence.")
    figure, (ax,) = style.get_axes(axes, 1)
    series.set_samples_axis(ax, result)
    ax.set(yscale="log", ylabel="mean divergence from the true model")
    for _, line_style, indexers in (lines := series.list_series(result)):
        ax.plot(result.samples, result.divergence.isel(known_gamma=0).isel(indexers), **line_style)
    style.add_legend(figure, [ax], series.build_handles(lines))
    return figure


def _draw_spread(ax: Axes, errors: xr.Dataset, line_style: dict[str, Any], draw_runs: bool) -> None:
    samples, quantile = errors.samples.values, errors.error_quantile.sel
    for low, high in ((0.05, 0.95), (0.25, 0.75)):
        band = quantile(level=low), quantile(level=high)
        ax.fill_between(samples, *band, color=line_style["color"], alpha=0.16, linewidth=0)
    if draw_runs:
        ax.plot(samples, errors.run_error.transpose("samples", "run"), **_RUN_STYLE)
    ax.plot(samples, errors.mse, linestyle="--", markerfacecolor="w", **line_style)


def _draw_median(ax: Axes, errors: xr.Dataset, line_style: dict[str, Any], index: int) -> None:
    samples, median = errors.samples.values, errors.error_quantile.sel(level=0.5).values
    ax.plot(samples, median, **line_style)
    is_flagged, color = errors.failed.values > style.FAILURE_THRESHOLD, line_style["color"]
    ax.plot(samples[is_flagged], median[is_flagged], color=color, **_FAILURE_STYLE)
    # The median is NaN where most runs failed, so those markers go along the top edge.
    nan_samples = samples[is_flagged & np.isnan(median)]
    heights = np.full(len(nan_samples), 0.97 - 0.05 * (index % _MAX_BANDED_SERIES))
    ax.plot(nan_samples, heights, transform=ax.get_xaxis_transform(), color=color, **_FAILURE_STYLE)
