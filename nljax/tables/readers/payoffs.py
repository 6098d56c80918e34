"""Read tables with one row per target: features, payoffs, coverage limits and plans."""

import difflib
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from nljax.tables.readers import cells, labels, levels
from nljax.tables.readers.files import Source
from nljax.tables.readers.header import normalize_name, normalize_names
from nljax.tables.readers.panel import Panel

_TARGET_LIMITS, _GROUP_LIMITS = ("lower", "upper"), ("group_lower", "group_upper")
_SYNONYMS = {
    **dict.fromkeys(["lower", "min", "minimum", "least", "low"], "lower"),
    **dict.fromkeys(["upper", "max", "maximum", "most", "high", "cap", "budget"], "upper"),
}
_GROUP_WORD = re.compile("group|district")
_STOP_WORDS = re.compile(r"cover(age)?|limit|bound|share|percent|pct|patrols?|hours|\bat\b|[^a-z]")
_MIN_SIMILARITY = 0.8
"""A `difflib` ratio, which admits one wrong letter in five."""


class PayoffTable(NamedTuple):
    panel: Panel
    available_rows: Bool[np.ndarray, " N"]
    """In the order of the table's rows. Every other field is in the order of the fit's targets."""
    available: Bool[np.ndarray, " N"]
    defend_arguments: dict[str, Any]
    """The arguments of `nl.defend`, for the available targets only."""
    groups: list[str] | None
    """The group of every target, available or not."""
    new_nests: dict[str, str | None]
    """The nest of each target that is not in the log; None for a singleton. These come last."""

    @property
    def unused_columns(self) -> list[str]:
        """A column with no header, such as a saved DataFrame's index, has no name to report."""
        return [name for name in self.panel.table.unused_columns if name]


def _read_rows(
    source: Source,
    columns: Mapping[str, Any],
    features: Sequence[str],
    optional_numbers: Sequence[str] = (),
    optional_labels: Sequence[str] = (),
) -> cells.Table:
    """`columns` are the fit's, with this table's `decimal`."""
    categorical, numeric = levels.split_source_columns(features, columns["levels"])
    required = columns["target"], *categorical, *numeric
    label_columns = [*categorical, *(name for name in optional_labels if name not in numeric)]
    table = cells.read_columns(
        source,
        list(dict.fromkeys([columns["target"], *label_columns])),
        [*numeric, *optional_numbers],
        optional=[name for name in (*optional_numbers, *optional_labels) if name not in required],
        decimal=columns["decimal"],
        fallbacks={columns["target"]: "target"},
    )
    return levels.add_indicators(table, columns["levels"])


def _build_complete_panel(table: cells.Table, column: str, targets: Sequence[str]) -> Panel:
    panel = Panel.from_table(table, None, column, targets)
    if missing := set(range(len(targets))) - set(panel.target):
        raise ValueError(f"The table has no row for target {targets[min(missing)]!r}; add one.")
    return panel


def read_target_features(
    source: Source, columns: Mapping[str, Any], targets: Sequence[str], features: Sequence[str]
) -> Panel:
    return _build_complete_panel(_read_rows(source, columns, features), columns["target"], targets)


def read_payoffs(
    source: Source,
    columns: Mapping[str, Any],
    targets: Sequence[str],
    features: list[str],
    nests: list[str] | None,
) -> PayoffTable:
    """The row of a target with `available` = 0 needs no payoffs, features or limits.

    `nests` are those that a new target may join, and None if the fit allows no new target.
    """
    numeric, nest_columns = ["reward", "penalty", *features], [columns["nest"], "nest"]
    flags = [x for x in dict.fromkeys([columns["available"], "available"]) if x not in numeric]
    optional = [*_TARGET_LIMITS, *_GROUP_LIMITS, *flags]
    table = _read_rows(source, columns, numeric, optional, ["group", *nest_columns])
    listed = labels.sort_distinct(table.labels[columns["target"]].categories)
    fitted_keys = set(normalize_names(targets))
    new_targets = [name for name in listed if normalize_name(name) not in fitted_keys]
    # If a fitted target has no row, an unknown name is a misspelling, which `Panel` rejects.
    all_targets = [*targets, *(new_targets if fitted_keys <= set(normalize_names(listed)) else [])]
    panel = _build_complete_panel(table, columns["target"], all_targets)
    _reject_misspelled_limits(table.unused_columns)
    available_rows = np.ones(len(all_targets), bool)
    for name in flags:
        available_rows &= panel.read_available_rows(name)
    if not available_rows.any():
        raise ValueError("The payoffs mark every target as unavailable; set at least one to 1.")

    names = [name for name in ("reward", "penalty", *_TARGET_LIMITS) if name in table.numbers]
    rows = {name: panel.get_column(name, available_rows) for name in names}
    panel.reject_rows(rows["reward"] < rows["penalty"], "has a reward below its penalty; swap them")
    lower, upper = rows.get("lower", 0 * panel.target), rows.get("upper", 1)
    problem = "needs 0 ≤ lower ≤ upper ≤ 1; give its limits as shares of full coverage"
    panel.reject_rows((lower < 0) | (lower > upper) | (np.asarray(upper) > 1), problem)

    available = panel.to_grid(available_rows)[0]
    groups, group_arguments = _read_groups(panel, available)
    arguments = {name: panel.to_grid(values)[0][available] for name, values in rows.items()}
    new_nests = {
        name: _find_nest(panel, index, nest_columns, nests, bool(available[index]))
        for index, name in enumerate(new_targets, len(targets))
    }
    arguments |= group_arguments
    return PayoffTable(panel, available_rows, available, arguments, groups, new_nests)


def _find_nest(
    panel: Panel, target: int, nest_columns: list[str], nests: list[str] | None, is_available: bool
) -> str | None:
    """A new target must name its nest, so that an unrelated row such as a total adds no target."""
    is_row, columns = panel.target == target, panel.table.labels
    if nests is None:
        problem = "is not in the log; delete it, or fit again with the method 'pooled' to add it"
        panel.reject_rows(is_row, problem)
    if nests is None or not is_available:
        return None
    entries = (labels.drop_missing(columns[x])[is_row] for x in nest_columns if x in columns)
    names = [labels.format_label(entry[0]) for entry in entries if entry.codes[0] >= 0]
    problem = (
        f"is not in the log; delete it or, to add it, give its nest in a column "
        f"{nest_columns[0]!r}, or its own name there if it stands alone"
    )
    panel.reject_rows(is_row & (not names), problem)
    key = normalize_name(names[0])
    is_singleton = key == normalize_name(panel.targets[target]) and key not in normalize_names(
        nests
    )
    return None if is_singleton else nests[labels.find_index("nest", names[0], nests)]


def read_plan(
    source: Source, columns: Mapping[str, Any], payoffs: PayoffTable
) -> Float[np.ndarray, " N"]:
    """Return the user's coverage for each target of `payoffs`, and 0 for one that has no row."""
    units = {"coverage": 1, "planned": 1, columns["coverage"]: columns["full_coverage"] or 1}
    table = _read_rows(source, columns, [], list(units))
    if len(names := [name for name in units if name in table.numbers]) != 1:
        options = ", ".join(map(repr, units))
        raise ValueError(f"The plan must have exactly one of the columns {options}.")
    panel = Panel.from_table(table, None, columns["target"], payoffs.panel.targets)
    name, unit, available = names[0], units[names[0]], payoffs.available[panel.target]
    values = panel.get_column(name, available | np.isfinite(table.numbers[name]))
    if 0 < values.max() <= 1 < unit:
        raise ValueError(
            f"The plan's {name!r} never exceeds 1, but full coverage in the log is {unit:g} (a "
            "cell of 34% is read as 0.34); give shares in a column 'planned' instead."
        )
    coverage = values / unit
    panel.reject_rows((coverage < 0) | (coverage > 1), f"must have {name!r} from 0 to {unit:g}")
    problem = "has coverage, but the payoffs close that target"
    panel.reject_rows(~available & (coverage > 0), problem)
    return panel.to_grid(coverage)[0]


def _read_groups(
    panel: Panel, available: Bool[np.ndarray, " N"]
) -> tuple[list[str] | None, dict[str, Any]]:
    """Return every target's group, and the group arguments of `nl.defend` for the `available`.

    A group's limit may be in one of its rows or in several. No limit applies to the group "".
    """
    limit_columns = [name for name in _GROUP_LIMITS if name in panel.table.numbers]
    if "group" not in panel.table.labels:
        if limit_columns:
            raise ValueError(f"The column {limit_columns[0]!r} needs a column 'group'; add one.")
        return None, {}
    column = labels.drop_missing(panel.table.labels["group"])
    names = labels.sort_distinct(column.categories)
    codes = labels.encode_labels(column, "group", names)
    groups = np.array([*names, ""])[panel.to_grid(codes)[0]].tolist()
    arguments: dict[str, Any] = {"groups": list(itertools.compress(groups, available))}
    for name in limit_columns:
        values, limits = panel.table.numbers[name], np.full(len(names) + 1, np.nan)
        has_value = ~np.isnan(values)
        panel.reject_rows(has_value & (codes < 0), f"has a {name} but no group; name its group")
        limits[codes[has_value]] = values[has_value]
        problem = f"differs in {name!r} from another row of its group; keep one number"
        panel.reject_rows(has_value & (limits[codes] != values), problem)
        limited_codes = np.intersect1d(codes[has_value], codes[available[panel.target]])
        arguments[name] = {names[code]: limits[code] for code in limited_codes}
    return groups, arguments


def _reject_misspelled_limits(unused_columns: Sequence[str]) -> None:
    """Ignoring a limit would give a plan that violates it."""
    for column in unused_columns:
        word = _STOP_WORDS.sub("", _GROUP_WORD.sub("", column))
        # Short synonyms must match exactly.
        candidates = [x for x in _SYNONYMS if x == word or (x[0] == word[:1] and len(x) > 4)]
        candidates += ["available", "availability"]
        if matches := difflib.get_close_matches(word, candidates, 1, _MIN_SIMILARITY):
            prefix = "group_" * bool(_GROUP_WORD.search(column))
            intended = prefix + _SYNONYMS[matches[0]] if matches[0] in _SYNONYMS else "available"
            raise ValueError(
                f"The payoffs have a column {column!r}, which nljax would ignore; call it "
                f"{intended!r} if it means that, and otherwise delete it."
            )
