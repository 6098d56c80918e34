"""Parse and look up labels: the names of targets, periods, nests and levels."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from nljax import checks
from nljax.escaping import escape_controls
from nljax.tables.readers.header import normalize_name

NULL_MARKERS = ("na", "n/a", "#n/a", "<na>", "nan", "null", "-", "?", ".")
"""How R, Excel, pandas, SQL, Stata and people write a missing value."""

MISSING = (*NULL_MARKERS, "none")
"""The markers of a missing period, nest or number. "none" is a valid categorical level."""

_FORMULA_ERRORS = [
    *("#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#FIELD!"),
    *("#BLOCKED!", "#BUSY!", "#CONNECT!", "#PYTHON!", "#UNKNOWN!", "#GETTING_DATA", "#ERROR!"),
]
"""As Excel and Google Sheets export them to text, where a cell has no type."""


def format_label(cell: Any) -> str:
    """A spreadsheet's 7.0 is the label 7."""
    is_integer = isinstance(cell, float) and cell.is_integer()
    return unicodedata.normalize("NFC", str(int(cell) if is_integer else cell)).strip()


def get_row_name(rows: pd.Index, index: Any) -> str:
    """Return a file's row number or a frame's index label, for an error message."""
    return escape_controls(str(rows[index : index + 1].tolist()[0]))


def make_cell_error(column: pd.Series, name: str, index: Any, problem: str) -> ValueError:
    return ValueError(f"In row {get_row_name(column.index, index)}, column {name!r}, {problem}.")


def make_formula_error(column: pd.Series, name: str, index: Any) -> ValueError:
    problem = f"{column.iloc[index]} is a formula's error; correct it"
    return make_cell_error(column, name, index, problem)


def parse_labels(column: pd.Series, name: str) -> pd.Categorical:
    """The result is `ordered` if `column` is categorical, and then keeps its category order."""
    is_ordered = isinstance(column.dtype, pd.CategoricalDtype)
    codes, cells = pd.factorize(column, sort=is_ordered)
    if cells.dtype.kind in "iu":  # Already distinct, and there may be millions.
        return pd.Categorical.from_codes(codes, cells)
    if (is_error := pd.Index(cells).isin(_FORMULA_ERRORS)).any():
        raise make_formula_error(column, name, np.argmax(codes == is_error.argmax()))
    if cells.dtype.kind == "f" and (is_rounded := abs(np.asarray(cells, float)) >= 2**53).any():
        problem = f"the identifier {cells[is_rounded.argmax()]} is a float too large to be exact"
        hint = "load the column as integers or strings"
        index = np.argmax(codes == is_rounded.argmax())
        raise make_cell_error(column, name, index, f"{problem}; {hint}")
    texts = np.array([format_label(cell) or None for cell in cells.tolist()], object)
    merged_codes, names = pd.factorize(texts)
    codes = np.append(merged_codes, -1)[codes]
    return pd.Categorical.from_codes(codes, pd.Index(names, dtype=object), is_ordered)


def concatenate_labels(chunks: list[pd.Categorical]) -> pd.Categorical:
    """pandas' `union_categoricals` would traverse all the labels again for every chunk."""
    if len(chunks) == 1:
        return chunks[0]
    indices, names = pd.factorize(np.concatenate([chunk.categories for chunk in chunks]))
    ends = np.cumsum([len(chunk.categories) for chunk in chunks])
    pairs = zip(chunks, np.split(indices.astype(np.int32), ends[:-1]), strict=True)
    codes = np.concatenate([np.append(remap, np.int32(-1))[chunk.codes] for chunk, remap in pairs])
    return pd.Categorical.from_codes(codes, pd.Index(names, dtype=names.dtype))


def is_missing(labels: pd.Categorical) -> Bool[np.ndarray, " rows"]:
    return drop_missing(labels).codes < 0


def drop_missing(labels: pd.Categorical, markers: Collection[str] = MISSING) -> pd.Categorical:
    """Replace each of the `markers` with NaN."""
    spellings = [case(marker) for marker in markers for case in (str.lower, str.upper, str.title)]
    is_marker = labels.categories.isin([*spellings, "NaN"])
    return labels.set_categories(labels.categories[~is_marker]) if is_marker.any() else labels


def find_indices(kind: str, queries: Iterable[Any], names: Sequence[str]) -> list[int]:
    """Return the index in `names` of each query, ignoring letter case and spacing."""
    index_by_key = {normalize_name(name): index for index, name in enumerate(names)}
    indices = []
    for name in map(format_label, queries):
        if (index := index_by_key.get(normalize_name(name))) is None:
            raise checks.make_unknown_name_error(kind, name, names[:30])
        indices.append(index)
    return indices


def find_index(kind: str, name: Any, names: Sequence[str]) -> int:
    return find_indices(kind, [name], names)[0]


def sort_distinct(names: Iterable[Any]) -> list[str]:
    """One spelling of each name, in natural order, so that the order of rows does not matter."""
    spellings = {normalize_name(name): name for name in sorted(map(format_label, names))}
    return sorted(spellings.values(), key=get_sort_key)


def get_sort_key(name: Any) -> list[Any]:
    """Natural order, in which "zone 2" precedes "zone 10"."""
    parts = re.split(r"([0-9]+)", normalize_name(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def encode_labels(
    labels: pd.Categorical, kind: str, names: Sequence[str]
) -> Int[np.ndarray, " rows"]:
    """Return each row's index in `names`, or −1 for an empty cell."""
    return np.array([*find_indices(kind, labels.categories, names), -1], np.int32)[labels.codes]
