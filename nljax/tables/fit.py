"""`nl.fit`: from a long table to a fitted model."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from nljax import checks
from nljax.checks import Numbers
from nljax.estimators.bounds import GAMMA_BOUNDS
from nljax.hints import format_option
from nljax.tables.fitting.attack_log import AttackLog
from nljax.tables.fitting.maximum_likelihood import estimate_mle
from nljax.tables.fitting.options import DEFAULT_HORIZON, check_columns, check_options
from nljax.tables.fitting.pooled import estimate_pooled, find_pooling_conflict
from nljax.tables.readers.files import Source
from nljax.tables.results.mle_report import report_mle
from nljax.tables.results.pooled_report import report_pooled
from nljax.tables.results.table_fit import TableFit


def fit(
    table: Source,
    *,
    period: str | Sequence[str] = "period",
    target: str = "target",
    attacks: str = "attacks",
    coverage: str = "coverage",
    full_coverage: float | int | None = None,
    incidents: Source | None = None,
    detection: float | int | None = None,
    prevention: float | int | None = None,
    horizon: int = DEFAULT_HORIZON,
    drift: bool = True,
    method: str | None = None,
    nests: str | Mapping[Any, Any] | None = None,
    shared: Sequence[str] | None = None,
    per_target: Sequence[str] | Mapping[str, Any] | None = None,
    constants: bool | Sequence[Any] = True,
    gamma: Mapping[Any, Any] | float | int | str | None = None,
    gamma_bounds: Numbers | None = GAMMA_BOUNDS,
    offset: str | None = None,
    categorical: Sequence[str] | None = None,
    weights: str | None = None,
    cluster: str | Sequence[str] | None = None,
    available: str | None = None,
    decimal: str | None = None,
) -> TableFit:
    """Fit a nested logit to a table with a row per period and target.

    Args:
        table: A text file, a workbook, a Parquet or Stata file, or a data frame.
        period: The column that names the period, or several that do so together.
        target: The column that names the target.
        attacks: The column of counts, fractional ones too, or of 1 and 0 for single choices. It
            may also hold the name of each period's chosen target.
        coverage: The coverage column. The report calls it "coverage", as a share of full coverage.
        full_coverage: Full coverage in that column's units, such as 56 hours or 100 percent.
        incidents: Replaces `attacks`: a table with each attack's `date`, target and perhaps `time`.
            A period is then named by its start, and a target with no row has no coverage.
        detection: The fraction of attacks that are recorded at a target with no patrol. By default
            all are taken to be, and `defend` raises unless the log clearly shows deterrence.
        prevention: The fraction of deterred attacks that do not happen; the others move to another
            target. By default it is learned from the periods' totals.
        horizon: The number of periods after the log that the estimates and plans are for.
        drift: Whether each target's risk may change over the periods, if they are dates or numbers.
        method: "pooled" shrinks the targets' estimates toward each other, and "mle" is maximum
            likelihood. By default a model with coverage is pooled, if its options allow that.
        nests: A column, or a mapping from each nest to its members, which are targets or other
            nests. By default the column `nest`, if any.
        shared: Features with one coefficient for all targets.
        per_target: Features with a coefficient per target, or a mapping from each to its targets.
            With neither this nor `shared`, it is `["coverage"]`.
        constants: Whether all targets but the last have one, or which targets do.
        gamma: Maps a nest to a fixed number, or to a name that nests with one γ share.
        gamma_bounds: With `None`, 1/γ may be any number in the paper's model, and γ any positive
            one in another, also below its parent's.
        offset: A column that is added to the utility, such as the logarithm of a zone's size.
        categorical: Columns whose numbers are names: features with a coefficient for each level
            but the first, or `attacks`. Columns of text and pandas Categoricals are so anyway.
        weights: A column with each period's survey weight, at any scale.
        cluster: One or several columns that group the periods, for clustered standard errors.
        available: A column of 1 and 0; by default `available`, if any. A target with no row in a
            period is unavailable too.
        decimal: "." or ",", for a file whose numbers do not show which it uses.
    """
    options = check_options(
        coverage=coverage,
        nests=nests,
        shared=shared,
        per_target=per_target,
        constants=constants,
        gamma=gamma,
        gamma_bounds=gamma_bounds,
        offset=offset,
        detection=detection,
        prevention=prevention,
        horizon=horizon,
        drift=drift,
    )
    checks.check_choice("method", method, ["pooled", "mle", None])
    columns = check_columns(
        options,
        has_incidents=incidents is not None,
        period=period,
        target=target,
        attacks=attacks,
        coverage=coverage,
        full_coverage=full_coverage,
        categorical=categorical,
        weights=weights,
        cluster=cluster,
        available=available,
        decimal=decimal,
    )
    log = AttackLog.from_table(table, incidents, columns, options, available is not None)
    conflict = find_pooling_conflict(log)
    if method == "pooled" and conflict:
        raise ValueError(f"Pooling does not allow {conflict}; drop that, or use the method 'mle'.")
    if method != "mle" and not conflict:
        return report_pooled(log, estimate_pooled(log))
    if name := options.find_pooled_option():
        option, conflict = format_option(name), conflict or "the method 'mle'"
        raise ValueError(f"{option} needs a pooled fit, which {conflict} rules out; drop one.")
    if method == "mle" or not options.coverage_feature:
        return report_mle(log, estimate_mle(log))
    log.reject_invalid_coverage()
    result = report_mle(log, estimate_mle(log))
    note = f"This is a maximum-likelihood fit, since pooling does not allow {conflict}."
    return dataclasses.replace(result, notes=[note, *result.notes])
