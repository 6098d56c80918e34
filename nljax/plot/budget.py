"""The defender's utility against the budget."""

from __future__ import annotations

from typing import Annotated, Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from nljax.checks import Numbers
from nljax.defence.defend import Plan
from nljax.plot import style
from nljax.tables.advice.summary import Advice

_BUDGET_COUNT = 9
"""Each budget costs one optimization. An odd count puts a point near the planned budget."""


def budget(budgets: Annotated[Numbers, " n"], plans: Plan | Advice, axes: Any = None) -> Figure:
    """Draw what `defend` gives for a list of budgets, or what a fit would advise at each."""
    if isinstance(plans, Advice):
        return plot_budget_curve(plans.by_budget(budgets), plans.budget, axes)
    figure, (ax,) = style.get_axes(axes, 1)
    budgets = np.asarray(budgets)
    ax.plot(budgets, plans.value, label="best coverage found", **style.get_series_style(0))
    if np.isfinite(np.asarray(plans.upper_bound)).all():
        ax.plot(budgets, plans.upper_bound, "k:", label="upper bound for this model")
    _label_axes(ax)
    return figure


def compute_budget_curve(advice: Advice) -> pd.DataFrame:
    """Evaluate `advice.by_budget` from the smallest feasible budget to twice `advice.budget`."""
    open_target_count = len(advice.targets) - len(advice.closed_targets)
    max_budget = max(min(2 * advice.budget, open_target_count), advice.budget, 1)
    budgets = np.linspace(advice.least_budget(), max_budget, _BUDGET_COUNT)
    return advice.by_budget(np.union1d(budgets, advice.budget))


def plot_budget_curve(curve: pd.DataFrame, planned_budget: float, axes: Any = None) -> Figure:
    """Plot a result of `Advice.by_budget`, with a vertical line at `planned_budget`."""
    figure, (ax,) = style.get_axes(axes, 1)
    budgets, (mean, low, high) = curve.index.to_numpy(), curve.to_numpy().T
    line_style = style.get_series_style(0)
    ax.plot(budgets, mean, label="best plan", **line_style)
    if np.isfinite(low).all():
        color = line_style["color"]
        ax.fill_between(budgets, low, high, color=color, alpha=0.2, lw=0, label="90% interval")
    ax.axvline(planned_budget, color="0.3", ls="--", label=f"your budget, {planned_budget:g}")
    _label_axes(ax)
    return figure


def _label_axes(ax: Any) -> None:
    ax.set(xlabel="budget", ylabel="defender's expected utility")
    ax.grid(color=style.GRID_COLOR)
    ax.legend(frameon=False)
