"""Render the brief's figures as data URIs."""

import base64
import io

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nljax.plot import style
from nljax.plot.budget import plot_budget_curve
from nljax.plot.coverage import SERIES_INDEX, draw_targets
from nljax.tables.advice.summary import Advice

_WIDTH_INCHES, _DPI = 4.8, 220
"""10-point labels stay legible at a phone's width, and sharp at twice the page's CSS size."""

MAX_TARGET_COUNT, _MAX_NAME_LENGTH = 20, 23
"""The rows fit one phone screen, and the labels leave half of the width to the data."""


def render_coverage_figure(advice: Advice) -> str:
    figure, ax = _create_figure(1.4 + 0.22 * min(len(advice.targets), MAX_TARGET_COUNT))
    draw_targets(ax, advice, MAX_TARGET_COUNT, _MAX_NAME_LENGTH)
    ax.set_xlabel("share of days patrolled")
    ax.locator_params(axis="x", nbins=5)
    style.add_legend(figure, [ax], ax.get_legend_handles_labels()[0])
    return _encode_figure(figure)


def render_gain_figure(gains: pd.DataFrame) -> str:
    """Plot the rows of `Advice.gain` against a reference line at zero."""
    figure, ax = _create_figure(1 + 0.45 * len(gains))
    for index, (name, (mean, low, high)) in enumerate(gains.iterrows()):
        series_style = style.get_series_style(SERIES_INDEX[str(name)])
        ax.hlines(index, low, high, color=series_style["color"], linewidth=2)
        ax.plot(mean, index, **series_style)
    ax.axvline(0, **style.REFERENCE_LINE)
    ax.set_yticks(range(len(gains)), [f"over {name}\ncoverage" for name in gains.index])
    ax.set(xlabel="the plan's gain per attack", ylim=(len(gains) - 0.5, -0.5))
    ax.locator_params(axis="x", nbins=5)
    ax.grid(axis="x", color=style.GRID_COLOR)
    return _encode_figure(figure)


def render_budget_figure(curve: pd.DataFrame, planned_budget: float) -> str:
    figure, ax = _create_figure(3.2)
    plot_budget_curve(curve, planned_budget, ax)
    ax.set(xlabel="budget, in patrols a day", ylabel="expected payoff per attack")
    return _encode_figure(figure)


def _create_figure(height_inches: float) -> tuple[Figure, Axes]:
    # Without pyplot, which would retain the figure and display it in a notebook.
    figure = Figure((_WIDTH_INCHES, height_inches), _DPI, layout="constrained")
    return figure, style.get_axes(figure.subplots(), 1)[1][0]


def _encode_figure(figure: Figure) -> str:
    figure.savefig(buffer := io.BytesIO(), format="png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
