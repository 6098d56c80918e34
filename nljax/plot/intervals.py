"""How often a study's 95% intervals contain the true value."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from nljax.plot import series, style

_NOMINAL_LEVEL = 0.95


def intervals(result: xr.Dataset, axes: Any = None) -> Figure:
    """A panel for each parameter, from a study with `measures=["covered"]`.

    A line is the mean over the parameter's entries, and its band spans the worst to the best.
    """
    if "covered_w" not in result:
        raise ValueError("intervals needs a study of a NestedLogit with measures=['covered'].")
    result = series.require_one_extra_dim(result, "intervals")
    views, lines = series.split_by_parameter(result), series.list_series(result)
    figure, axes = style.get_axes(axes, len(views))
    margin = 2 * np.sqrt(_NOMINAL_LEVEL * (1 - _NOMINAL_LEVEL) / result.attrs["runs"])
    for ax, (parameter, (title, view)) in zip(axes, views.items(), strict=True):
        series.set_samples_axis(ax, result)
        ax.set_title(title)
        ax.axhspan(
            _NOMINAL_LEVEL - margin, min(_NOMINAL_LEVEL + margin, 1), color="0.88", linewidth=0
        )
        ax.axhline(_NOMINAL_LEVEL, **style.REFERENCE_LINE)
        covered = view[f"covered_{parameter}"].transpose("samples", ...)
        for _, line_style, indexers in lines:
            shares = covered.isel(indexers).to_pandas()
            band = shares.min(axis=1), shares.max(axis=1)
            ax.fill_between(view.samples, *band, color=line_style["color"], alpha=0.16, linewidth=0)
            ax.plot(view.samples, shares.mean(axis=1), **line_style)
    axes[0].set_ylabel("share of intervals containing the true value")
    handles = [
        Line2D([], [], label="nominal 95%", **style.REFERENCE_LINE),
        Patch(color="0.88", label="± 2 Monte Carlo errors"),
        Patch(color=lines[0].line_style["color"], alpha=0.16, label="worst to best entry"),
    ]
    style.add_legend(figure, axes, series.build_handles(lines) + handles)
    return figure
