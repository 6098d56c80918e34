"""Fill the brief's template from an `Advice`."""

from decimal import Decimal
from typing import Any

import jinja2
import pandas as pd

from nljax.brief import figures
from nljax.escaping import escape_controls
from nljax.plot.budget import compute_budget_curve
from nljax.tables.advice.summary import Advice

_MAX_LISTED_COUNT = 8
"""Targets per table or sentence, so that the increases and decreases fit one screen."""

_MIN_CHANGE = 0.0005
"""A smaller change in coverage would be displayed as 0.0 percentage points."""


def render_brief(advice: Advice, *, budget_curve: pd.DataFrame | None = None) -> str:
    """One self-contained HTML page: what to change, the expected gain, and the assumptions.

    `budget_curve` is a result of `advice.by_budget`. By default it is computed for budgets up to
    twice the plan's. Save the page as UTF-8.
    """
    if budget_curve is None:
        budget_curve = compute_budget_curve(advice)
    gains = advice.gain.dropna(how="all")
    has_current = "current" in gains.index
    targets = advice.targets.sort_values("planned", ascending=False, kind="stable")
    targets = targets.assign(change=targets.planned - targets.current)
    changes = targets.sort_values("change", key=abs, ascending=False, kind="stable")
    template = _create_environment().get_template("template.html")
    return template.render(
        advice=advice,
        baseline="current" if has_current else "uniform",
        has_current=has_current,
        has_proposed="proposed" in gains.index,
        has_intervals=gains.low.notna().all(),
        values=advice.value.dropna(how="all").to_dict("index"),
        gains=gains.to_dict("index"),
        # Rounded, so that floating-point noise is not reported as a negative count.
        incidents=None if advice.incidents is None else advice.incidents.round(6).to_dict("index"),
        totals=targets.sum().to_dict(),
        targets=list(targets.itertuples()),
        increases=list(changes[changes.change >= _MIN_CHANGE].itertuples()),
        decreases=list(changes[changes.change <= -_MIN_CHANGE].itertuples()),
        max_listed_count=_MAX_LISTED_COUNT,
        max_plotted_count=figures.MAX_TARGET_COUNT,
        coverage_figure=figures.render_coverage_figure(advice),
        gain_figure=figures.render_gain_figure(gains),
        budget_figure=figures.render_budget_figure(budget_curve, advice.budget),
    )


def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nljax", "brief"),
        autoescape=True,
        finalize=_escape_text_controls,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=_format_number, percent="{:z.1%}".format, integer="{:,}".format
    )
    return environment


def _escape_text_controls(value: Any) -> Any:
    """Escape control characters in strings, except in the markup that a macro returns."""
    is_text = isinstance(value, str) and not hasattr(value, "__html__")
    return escape_controls(value) if is_text else value


def _format_number(value: float) -> str:
    """Three significant digits without an exponent. Rounding first removes floating-point noise."""
    return f"{Decimal(f'{round(value, 12):z.3g}'):,f}".replace("-", "−")
