"""Group rows into periods or clusters, merging different spellings of one name."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from nljax.tables.readers import dates, labels
from nljax.tables.readers.cells import Table

_DELIMITER = "\0"
"""There may be a million names, so they are joined by this and rewritten as one string."""

_NAME_SUBSTITUTIONS = [
    (r"[\s_]+", " "),
    (r"(?<=[^\W\d]) (?=\d)", ""),  # "week 1" is "week1".
    (r"(?<![\d.,])(\d+)[.,]00?\0", "\\1" + _DELIMITER),  # "1.0" is "1".
    (r"(?<![\d.,])0+(?=\d)", ""),  # "01" is "1", but "1.01" is not "1.1".
    (r"\.0(\d\.\d\d)", r".\1"),  # "1.02.2026" is "1.2.2026".
]
_FORMAT_SUBSTITUTIONS = [
    (r"[a-z]{4,}", "WORD"),
    (r"[a-z]+", "W"),
    (r"\d{3,}", "YEAR"),
    (r"\d+", "D"),
]
"""Turns "5 january 2026" into "D WORD YEAR"."""

_FULL_DATE = re.compile(
    r"\d[-./]\d\d?[-./]\d"  # 5/1/26
    r"|\d[-. ]*[a-z]{3,}[-., ]*\d\d"  # 5 jan 2026
    r"|[a-z]{3}\d\d?,? \d{4}"  # jan 5, 2026
    r"|\b(19|20)\d{6}\b"  # 20260105
)
_OVER_12 = r"(1[3-9]|[23]\d)"
_DAY_FIRST = re.compile(rf"(?<![\d./-]){_OVER_12}[-./]\d\d?[-./]\d{{4}}")
_MONTH_FIRST = re.compile(rf"(?<![\d./-])\d\d?[-./]{_OVER_12}[-./]\d{{4}}")


class RowGroups(NamedTuple):
    codes: Int[np.ndarray, " rows"]
    names: pd.Index
    """Each group's first spelling. With several columns, this is a MultiIndex."""

    @classmethod
    def from_columns(cls, table: Table, columns: Sequence[str]) -> "RowGroups":
        """Without columns, all rows are one group."""
        parts = [_group_by_column(table, column) for column in columns]
        if len(parts) < 2:
            return parts[0] if parts else cls(np.zeros(len(table.rows), int), pd.Index([""]))
        codes = np.zeros(len(table.rows), int)
        for part in parts:
            codes, _ = pd.factorize(codes * len(part.names) + part.codes)
        first_rows = _find_first_indices(codes)
        names = pd.MultiIndex([x.names for x in parts], [x.codes[first_rows] for x in parts])
        return cls(codes, names)

    def get_name(self, group: int | np.integer) -> str:
        name = self.names[group]
        return ", ".join(map(str, name)) if isinstance(name, tuple) else str(name)

    def merge_groups(self, new_codes: Int[np.ndarray, " names"]) -> "RowGroups":
        return RowGroups(new_codes[self.codes], self.names[_find_first_indices(new_codes)])

    def reject_equal_numbers(self, target: Int[np.ndarray, " rows"]) -> None:
        """1.1 and 1.10 may be January and October. If they share no target, they may be one."""
        if self.names.dtype != object or self.names.nlevels > 1:
            return
        numbers = pd.Series(pd.to_numeric(self.names.to_numpy(), errors="coerce")).dropna()
        duplicates: Any = numbers[numbers.duplicated(keep=False)]
        rows = pd.DataFrame({"number": duplicates.reindex(self.codes).to_numpy(), "target": target})
        shared = rows.dropna().loc[lambda rows: rows.duplicated()].number
        if len(disjoint := duplicates[~duplicates.isin(shared)]):
            first, second = self.names[disjoint.index[disjoint == disjoint.iloc[0]][:2]]
            raise ValueError(
                f"Periods {first!r} and {second!r} are the same number, and share no target; "
                "spell them alike if they are one period, and otherwise rename one."
            )


def _find_first_indices(codes: Int[np.ndarray, " n"]) -> Int[np.ndarray, " groups"]:
    """`codes` must be numbered in order of first appearance."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def _apply_substitutions(names: Sequence[str], substitutions: list[tuple[str, str]]) -> list[str]:
    text = _DELIMITER.join(name.replace(_DELIMITER, "") for name in names) + _DELIMITER
    text = unicodedata.normalize("NFKC", text).casefold()
    for pattern, replacement in substitutions:
        text = re.sub(pattern, replacement, text)
    return text.split(_DELIMITER)[:-1]


def _group_by_column(table: Table, column: str) -> RowGroups:
    values = labels.drop_missing(table.labels[column])
    groups = RowGroups(table.get_codes(column, values), values.categories)
    if groups.names.dtype.kind in "iu":
        return groups
    normalized = _apply_substitutions(groups.names.tolist(), _NAME_SUBSTITUTIONS)
    new_codes, keys = pd.factorize(np.array(normalized, object))
    groups, text = groups.merge_groups(new_codes), _DELIMITER.join(keys)
    if (day := _DAY_FIRST.search(text)) and (month := _MONTH_FIRST.search(text)):
        raise ValueError(
            f"Column {column!r} has {day[0]} with the day first, and {month[0]} with the month "
            f"first; {dates.ISO_DATE_HINT}."
        )
    return _merge_equal_dates(table, groups, keys.tolist()) if _FULL_DATE.search(text) else groups


def _merge_equal_dates(table: Table, groups: RowGroups, keys: list[str]) -> RowGroups:
    """Merge the names of one date, unless they share a format, like two shifts of a day."""
    formats = _apply_substitutions(keys, _FORMAT_SUBSTITUTIONS)
    if len(set(formats)) == 1:
        return groups
    pairs = zip(groups.names, keys, strict=True)
    texts = [name if _FULL_DATE.search(key) else "" for name, key in pairs]
    orders = [pd.DatetimeIndex(parsed.start) for parsed in dates.parse_both_orders(texts)]

    def encode_dates(starts: pd.DatetimeIndex) -> Int[np.ndarray, " names"]:
        date, _ = pd.factorize(starts)
        is_separate = pd.DataFrame({"date": date, "format": formats}).duplicated(keep=False)
        return pd.factorize(np.where(is_separate | (date < 0), -1 - np.arange(len(keys)), date))[0]

    # The day/month order that parses fewer names is wrong, as month-first is for 13/1/2026.
    max_parsed = max(starts.notna().sum() for starts in orders)
    first, *others = (encode_dates(x) for x in orders if x.notna().sum() == max_parsed)
    if others and (first != others[0]).any():
        is_merged = (np.bincount(first)[first] > 1) | (np.bincount(others[0])[others[0]] > 1)
        ambiguous = np.argmax(is_merged & (orders[0] != orders[1]))
        row = table.get_row_name(np.argmax(groups.codes == ambiguous))
        raise dates.make_order_error(f"Row {row}", groups.names[ambiguous])
    return groups.merge_groups(first)
