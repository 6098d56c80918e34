"""The shared style of all figures, legible in greyscale and to colour-blind readers."""

import textwrap
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend

from nljax.escaping import escape_controls

CORE_DIMS = ("estimator", "known_gamma", "samples", "parameter")
FAILURE_THRESHOLD = 0.05
FAILED_LABEL = f"over {FAILURE_THRESHOLD:.0%} of runs failed"
SYMBOLS = {"w": "w", "c": "c", "gamma": "γ"}
COLORMAP = "cividis"
GRID_COLOR = "0.92"
REFERENCE_LINE = {"color": "k", "linestyle": ":", "linewidth": 1.4}
"""The style of a true value, a bound or a nominal level."""

_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")  # Okabe and Ito
_MARKERS = "os^Dv<"
_LEGEND_LOCATION = "outside lower center"

_LABEL_WRAP_WIDTH = 50
"""In characters. One legend column of this width fits the narrowest figure."""


def get_series_style(index: int) -> dict[str, Any]:
    """Vary both colour and marker, so that neither alone has to distinguish the series."""
    cycle, color_index = divmod(index, len(_COLORS))
    marker = _MARKERS[(color_index + cycle) % len(_MARKERS)]
    return {"color": _COLORS[color_index], "marker": marker, "markersize": 5}


def format_dimension(dimension: str) -> str:
    """Return the axis label for `samples` or for a dimension of a γ grid."""
    if dimension == "samples":
        return "attacks per coverage"
    return "γ" if dimension == "gamma" else f"γ of nest {dimension.removeprefix('gamma_')}"


def restore_dimensions(result: xr.Dataset) -> xr.Dataset:
    """Restore the `CORE_DIMS` that a selection dropped, and sort by samples and known_gamma."""
    missing = [name for name in CORE_DIMS if name not in result.dims]
    return result.expand_dims(missing).sortby(["samples", "known_gamma"])


def get_axes(axes: Any, count: int) -> tuple[Figure, list[Axes]]:
    """Return the figure and a flat list of `count` axes, which are created if `axes` is None."""
    if axes is None:
        size = (max(4.2 * count, 6.4), 4.4)
        _, axes = plt.subplots(1, count, figsize=size, dpi=130, layout="constrained")
    row = list(np.ravel(axes))
    if len(row) != count:
        raise ValueError(f"This figure needs {count} axes, but {len(row)} were given.")
    for ax in row:
        ax.spines[["top", "right"]].set_visible(False)
        ax.set_axisbelow(True)
    return row[0].get_figure(root=True), row


def add_legend(figure: Figure, axes: list[Axes], handles: list[Any]) -> None:
    """Put the legend below the panels if the layout allows that, and else in the first panel."""
    if not figure.get_constrained_layout() or figure.axes != axes:
        _escape_labels(axes[0].legend(handles=handles, fontsize="small", frameon=False))
        return
    for ncols in range(min(len(handles), len(axes) + 2), 0, -1):
        legend = figure.legend(handles=handles, loc=_LEGEND_LOCATION, ncols=ncols, frameon=False)
        _escape_labels(legend)
        if ncols == 1 or legend.get_window_extent().width < figure.bbox.width:
            return
        legend.remove()


def _escape_labels(legend: Legend) -> None:
    for text in legend.get_texts():
        label = textwrap.fill(escape_controls(text.get_text()), _LABEL_WRAP_WIDTH)
        text.set(parse_math=False, text=label)
