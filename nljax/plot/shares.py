"""Observed against fitted shares."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from nljax.plot import style
from nljax.tables.results.table_fit import TableFit


def shares(fit: TableFit, axes: Any = None) -> Figure:
    """Rows with similar fitted shares are pooled; bars span ± 2 binomial standard errors."""
    figure, (ax,) = style.get_axes(axes, 1)
    fitted, observed, trials = fit.calibration[["fitted", "observed", "chances"]].to_numpy().T
    margin = 2 * np.sqrt(np.maximum(fitted * (1 - fitted), 0) / trials)
    ax.axline((0, 0), slope=1, color="0.6", linewidth=1, label="perfect fit")
    series_style = style.get_series_style(0)
    ax.errorbar(fitted, observed, margin, ls="", label="pooled rows, ± 2 s.e.", **series_style)
    ax.set(xlabel="fitted share of attacks", ylabel="observed share", xlim=0, ylim=0)
    ax.grid(color=style.GRID_COLOR)
    ax.legend(frameon=False)
    return figure
