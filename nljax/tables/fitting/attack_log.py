"""Read a table's attacks, features and nests, as the arguments of `fit` specify."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from nljax.choice.tree import Tree
from nljax.estimators.standard_errors import Clusters, Sampling
from nljax.hints import format_option
from nljax.tables.fitting.options import FitOptions
from nljax.tables.fitting.specification import build_nest_tree
from nljax.tables.readers import attacks, cells, incidents, levels, wide
from nljax.tables.readers.columns import as_list, is_coverage
from nljax.tables.readers.files import Source
from nljax.tables.readers.panel import Panel
from nljax.tables.readers.row_groups import RowGroups

_MAX_COVERAGE_SHARE = 1.01
"""A rounded `full_coverage` may be slightly below the largest coverage."""

_MIN_PEAK_SHARE = 0.05
"""If no coverage exceeds this share of `full_coverage`, the column is taken to have other units."""


def read_rows(
    table: Source,
    columns: Mapping[str, Any],
    features: Sequence[str],
    labels: Sequence[str],
    numbers: Sequence[str] = (),
    **read_options: Any,
) -> cells.Table:
    """The coverage column is returned under its feature's name."""
    sources = {name: columns["coverage"] if is_coverage(name) else name for name in features}
    with wide.explain_wide_table(columns):
        rows = cells.read_columns(
            table,
            [*as_list(columns["period"]), columns["target"], *labels],
            [*numbers, *sources.values(), columns["available"]],
            decimal=columns["decimal"],
            **read_options,
        )
    coverage = {name: rows.numbers[sources[name]] for name in filter(is_coverage, features)}
    return rows._replace(numbers=rows.numbers | coverage)


def build_panel(
    rows: cells.Table,
    columns: Mapping[str, Any],
    features: Sequence[str],
    targets: Sequence[str] | None = None,
) -> Panel:
    """Add an indicator for each categorical level, and divide coverage by `full_coverage`.

    `targets` is set for a table to predict, which must have the units of the fitted log.
    """
    rows = levels.add_indicators(rows, columns["levels"])
    panel = Panel.from_table(rows, columns["period"], columns["target"], targets)
    if (scale := columns["full_coverage"]) is not None:
        name, option = next(filter(is_coverage, features)), format_option("full_coverage")
        share, peak = rows.numbers[name] / scale, np.nanmax(rows.numbers[name], initial=0)
        if 0 < peak <= min(1, _MIN_PEAK_SHARE * scale):
            hint = "give it as the fitted log did" if targets else f"leave out {option}"
            raise ValueError(
                f"The coverage never exceeds {peak:g}, so it seems to be a share already (a cell "
                f"of 34% is read as 0.34); {hint}."
            )
        hint = "correct it" if targets else f"correct it, or raise {option}"
        is_invalid = (share < 0) | (share > _MAX_COVERAGE_SHARE)
        panel.reject_rows(is_invalid, f"has a coverage outside 0 to {scale:g}; {hint}")
        rows.numbers[name] = np.minimum(share, 1)
    return dataclasses.replace(panel, has_implicit_rows=columns["incidents"])


class AttackLog(NamedTuple):
    panel: Panel
    columns: dict[str, Any]
    requested_options: FitOptions
    options: FitOptions
    """`requested_options`, with categorical features expanded to indicators."""
    available_rows: Bool[np.ndarray, " rows"]
    counts: Float[np.ndarray, "K N"]
    """Multiplied by the survey weights, if any."""
    nests: Tree
    sampling: Sampling

    @classmethod
    def from_table(
        cls,
        table: Source,
        incident_table: Any,
        columns: dict[str, Any],
        requested: FitOptions,
        is_available_required: bool = False,
    ) -> "AttackLog":
        optional = [] if is_available_required else [columns["available"]]
        if requested.nests is None and "nest" not in requested.utility_inputs:
            optional.append("nest")
        rows = _read_log_rows(table, columns, requested, optional)
        columns = columns | {"levels": levels.find_levels(rows, requested.features)}
        options = requested.expand_levels(columns["levels"])
        panel = build_panel(rows, columns, options.features)

        available_rows = panel.read_available_rows(columns["available"])
        tree = build_nest_tree(panel, "nest" if options.nests is None else options.nests)
        if incident_table is None:
            has_coverage = options.coverage_feature is not None
            counts = attacks.read_attack_counts(panel, columns, available_rows, has_coverage)
            attacks.reject_total_rows(panel, counts, tree)
        else:
            counts = incidents.count_incidents(incident_table, panel, columns)
            is_attacked = counts.ravel()[panel.flat_index] > 0
            panel.reject_rows(is_attacked & ~available_rows, attacks.NOT_AVAILABLE_MESSAGE)
        if len(panel.targets) < 2 or not counts.any():
            raise ValueError("The table needs at least two targets and one attack.")
        if is_weighted := columns["weights"] is not None:
            counts = attacks.apply_weights(panel, counts, columns["weights"])
        sampling = Sampling(is_weighted, _read_clusters(panel, columns["cluster"]))
        return cls(panel, columns, requested, options, available_rows, counts, tree, sampling)

    def find_invalid_coverage(self) -> Bool[np.ndarray, " rows"]:
        if (name := self.options.coverage_feature) is None:
            return np.zeros_like(self.available_rows)
        return self.available_rows & is_outside_unit_interval(self.panel.table.numbers[name])

    def reject_invalid_coverage(self) -> None:
        hint = f"correct it, or give {format_option('full_coverage')} in its units"
        is_invalid = self.find_invalid_coverage()
        self.panel.reject_rows(is_invalid, f"has a coverage outside 0 to 1; {hint}")

    def compute_feature_means(self) -> dict[str, Float[np.ndarray, " N"]]:
        """By target, over the periods in which it is available."""
        panel, means = self.panel, {}
        period_counts = np.maximum(panel.get_available_grid(self.available_rows).sum(0), 1)
        for name in self.options.utility_inputs:
            values = panel.table.numbers[name]
            values = np.where(self.available_rows & np.isfinite(values), values, 0)
            means[name] = np.bincount(panel.target, values) / period_counts
        return means


def _read_log_rows(
    table: Source, columns: dict[str, Any], options: FitOptions, optional: list[str]
) -> cells.Table:
    """A feature or the attacks column is read as labels if it is categorical or holds text."""
    categorical, attacks_column = columns["categorical"], columns["attacks"]
    counts = [] if columns["incidents"] or attacks_column in categorical else [attacks_column]
    features = [name for name in options.utility_inputs if name not in categorical]
    maybe_labels = [name for name in features if not is_coverage(name) and name != options.offset]
    nests = [] if isinstance(options.nests, dict) else [options.nests or "nest"]
    return read_rows(
        table,
        columns,
        features,
        labels=[*categorical, *nests, *as_list(columns["cluster"])],
        numbers=[*counts, *as_list(columns["weights"])],
        optional=optional,
        infer_from_values=[*counts, *maybe_labels],
        infer_from_dtype=maybe_labels,
        integer_labels=as_list(columns["period"]),
    )


def is_outside_unit_interval(coverage: Float[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
    """By more than rounding error."""
    return abs(coverage - 0.5) > 0.5 + 1e-9


def _read_clusters(panel: Panel, columns: Any) -> Clusters | None:
    if columns is None:
        return None
    row_cluster, names = RowGroups.from_columns(panel.table, as_list(columns))
    if len(names) < 2:
        raise ValueError(f"Column {columns!r} has one value; clustering needs several.")
    period_cluster: Any = panel.collect_by_period(row_cluster.astype(np.int32), columns)
    return Clusters(period_cluster, len(names))
