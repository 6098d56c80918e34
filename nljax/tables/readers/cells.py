"""Parse a table's columns as labels and numbers. Errors name the invalid cell."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from pandas.api.types import infer_dtype, is_hashable, is_numeric_dtype

from nljax.hints import format_option
from nljax.tables.readers import files, frames
from nljax.tables.readers.header import MissingColumnError, normalize_name
from nljax.tables.readers.labels import (
    concatenate_labels,
    get_row_name,
    is_missing,
    make_formula_error,
    parse_labels,
)
from nljax.tables.readers.numerals import contains_labels, detect_decimal_mark, parse_numbers
from nljax.tables.readers.text import TextTable
from nljax.tables.readers.workbook import ErrorCell


class Table(NamedTuple):
    """Columns under the names that the caller requested. Missing cells are NaN."""

    rows: pd.Index
    labels: dict[str, pd.Categorical]
    numbers: dict[str, Float[np.ndarray, " rows"]]
    unused_columns: Sequence[str] = ()

    def get_row_name(self, index: Any) -> str:
        return get_row_name(self.rows, index)

    def get_codes(
        self, column: str, labels: pd.Categorical | None = None
    ) -> Int[np.ndarray, " rows"]:
        """Return the codes of `column`, or of `labels` derived from it. No cell may be empty."""
        codes = (self.labels[column] if labels is None else labels).codes
        if (codes < 0).any():
            row = self.get_row_name(codes.argmin())
            raise ValueError(f"Row {row} has no {column!r}; fill it in or delete the row.")
        return codes


def read_columns(
    source: Any,
    labels: Sequence[str],
    numbers: Sequence[str],
    *,
    optional: Sequence[str] = (),
    infer_from_values: Collection[str] = (),
    infer_from_dtype: Collection[str] = (),
    integer_labels: Collection[str] = (),
    decimal: Any = None,
    fallbacks: Mapping[str, str] | None = None,
) -> Table:
    """Read the named columns, and drop the rows that are empty in all of them.

    Args:
        infer_from_values: Columns of `numbers` that become labels if they contain text.
        infer_from_dtype: Those that also become labels if their dtype is string or categorical.
        integer_labels: Columns of `labels` to parse as integers if possible, which is faster.
        fallbacks: Alternative column names, which are tried if any required column is missing.
    """
    if not isinstance(decimal, str | None) or decimal not in (None, ".", ","):
        raise ValueError(f"{format_option('decimal')} must be '.' or ',', not {decimal!r:.60}.")
    names = {name: name for name in (*labels, *numbers)}
    try:
        content = files.open_table(source, [name for name in names if name not in optional])
    except MissingColumnError:
        if not fallbacks:
            raise
        names = {name: fallbacks.get(name, name) for name in names}
        content = files.open_table(source, [names[name] for name in names if name not in optional])
    head = content.read_head() if isinstance(content, TextTable) else content
    keys = {name: key for name in names if (key := normalize_name(names[name])) in head}
    unused_columns = [key for key in head.columns if key not in keys.values()]
    sample = _select_columns(head, keys)
    for name, column in sample.items():
        if column.dtype == object and ErrorCell in (types := list(map(type, column))):
            raise make_formula_error(column, name, types.index(ErrorCell))

    inferred = [name for name in infer_from_values if contains_labels(sample[name])]
    inferred += [name for name in infer_from_dtype if _has_label_dtype(sample[name], head)]
    labels = [name for name in (*labels, *inferred) if name in keys]
    numbers = [name for name in numbers if name in keys and name not in inferred]

    def parse_chunks(chunks: Iterable[pd.DataFrame], decimal: str | None) -> Table:
        tables = []
        for chunk in chunks:
            columns = _select_columns(chunk, keys)
            decimal = decimal or detect_decimal_mark({name: columns[name] for name in numbers})
            texts = {name: parse_labels(columns[name], name) for name in labels}
            values = {
                name: parse_numbers(columns[name], name, decimal, name in infer_from_values)
                for name in numbers
            }
            tables.append(_drop_empty_rows(Table(chunk.index, texts, values)))
        return _concatenate_tables(tables)._replace(unused_columns=unused_columns)

    if not isinstance(content, TextTable):
        return parse_chunks([content], decimal)
    # pandas parses numbers much faster, but needs the decimal mark in advance.
    decimal = decimal or detect_decimal_mark({name: sample[name] for name in numbers}, strict=False)
    numeric = {keys[name] for name in numbers if decimal} - {keys[name] for name in labels}
    integer = {
        keys[name] for name in integer_labels if sample[name].dropna().map(str.isdigit).all()
    }
    try:
        chunks = content.read_chunks(numeric | integer, decimal)
        return parse_chunks(_cast_to_integers(chunks, integer), decimal)
    except _NonIntegerError:
        return parse_chunks(content.read_chunks(numeric, decimal), decimal)


class _NonIntegerError(Exception):
    """A column whose first rows are integers has another value further down, such as 1.10."""


def _cast_to_integers(chunks: Iterable[pd.DataFrame], names: set[str]) -> Iterator[pd.DataFrame]:
    for chunk in chunks:
        for name in (name for name in names if chunk[name].dtype.kind != "i"):
            column: Any = chunk[name].dropna()  # Empty rows turn integers into floats.
            if column.dtype.kind != "f" or not ((column % 1 == 0) & (abs(column) < 2**53)).all():
                raise _NonIntegerError
            chunk[name] = chunk[name].astype("Int64")
        yield chunk


def _concatenate_tables(tables: list[Table]) -> Table:
    if not sum(len(table.rows) for table in tables):
        raise ValueError("The table has a header but no rows.")
    first, *rest = tables
    rows = first.rows.append([table.rows for table in rest]) if rest else first.rows
    labels = {name: concatenate_labels([x.labels[name] for x in tables]) for name in first.labels}
    numbers = {name: np.concatenate([x.numbers[name] for x in tables]) for name in first.numbers}
    return Table(rows, labels, numbers)


def _select_columns(chunk: pd.DataFrame, keys: dict[str, str]) -> dict[str, Any]:
    columns = {name: chunk[key] for name, key in keys.items()}
    for name, column in columns.items():
        if isinstance(column, pd.DataFrame):
            raise ValueError(f"Two columns are called {name!r}; rename one.")
        columns[name] = column = frames.convert_arrow_column(column)
        if column.dtype == object and not all(map(is_hashable, column.iloc[:100])):
            raise ValueError(f"Column {name!r} holds lists; give each of its cells one value.")
    return columns


def _has_label_dtype(column: pd.Series, frame: pd.DataFrame) -> bool:
    """Digits stored as strings are deliberate if other columns of `frame` have numeric dtypes."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        # A numeric Stata column is also categorical if some of its values have a label.
        return infer_dtype(column.dtype.categories) not in ("mixed", "mixed-integer")
    if infer_dtype(column) == "string" and any(map(is_numeric_dtype, frame.dtypes)):
        cells = column.dropna().unique()
        return len(cells) > 0 and all(cell.isdigit() for cell in cells)
    return False


def _drop_empty_rows(table: Table) -> Table:
    is_empty = np.all([np.isnan(column) for column in table.numbers.values()], axis=0)
    if is_empty.any():
        is_empty = is_empty & np.all([*map(is_missing, table.labels.values())], axis=0)
    if not is_empty.any():
        return table
    labels = {name: x[~is_empty].remove_unused_categories() for name, x in table.labels.items()}
    numbers = {name: x[~is_empty] for name, x in table.numbers.items()}
    return Table(table.rows[~is_empty], labels, numbers)
