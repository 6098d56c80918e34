"""Categorical features. Each level but the first becomes a 0/1 indicator, like "grade=2"."""

from collections.abc import Mapping, Sequence

import numpy as np

from nljax.tables.readers import labels
from nljax.tables.readers.cells import Table
from nljax.tables.readers.header import normalize_name

Levels = Mapping[str, Sequence[str]]

_MAX_LEVELS = 1000
"""The limit on the coefficients of a maximum-likelihood fit."""


def find_levels(table: Table, features: Sequence[str]) -> dict[str, list[str]]:
    """List the levels of each feature that was read as labels, in category order if it has one."""
    levels = {}
    for name in (name for name in features if name not in table.numbers):
        column = labels.drop_missing(table.labels[name], labels.NULL_MARKERS)
        if not 2 <= len(column.categories) <= _MAX_LEVELS:
            raise ValueError(
                f"A categorical feature has 2 to {_MAX_LEVELS:,} levels, but {name!r} has "
                f"{len(column.categories):,}; drop it, or give it as numbers."
            )
        distinct = {normalize_name(x): labels.format_label(x) for x in column.categories}.values()
        levels[name] = list(distinct) if column.ordered else labels.sort_distinct(distinct)
    return levels


def get_indicator_names(name: str, levels: Levels) -> list[str]:
    """Return `[name]` for a numeric column."""
    return [f"{name}={level}" for level in levels[name][1:]] if name in levels else [name]


def split_source_columns(features: Sequence[str], levels: Levels) -> tuple[list[str], list[str]]:
    """Return the label columns and the numeric columns that `features` come from."""
    indicators = {feature for name in levels for feature in get_indicator_names(name, levels)}
    return list(levels), [feature for feature in features if feature not in indicators]


def add_indicators(table: Table, levels: Levels) -> Table:
    """An indicator is NaN where the level is missing."""
    indicators = {}
    for name in levels:
        column = labels.drop_missing(table.labels[name], labels.NULL_MARKERS)
        codes = labels.encode_labels(column, f"level of {name!r} called", levels[name])
        for code, feature in enumerate(get_indicator_names(name, levels), 1):
            indicators[feature] = np.where(codes < 0, np.nan, codes == code)
    return table._replace(numbers=table.numbers | indicators)
