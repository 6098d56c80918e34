"""Parse numbers with decimal commas, thousands separators, currency symbols or percent signs."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from pandas.api.types import is_numeric_dtype

from nljax.hints import format_option
from nljax.tables.readers.labels import MISSING, NULL_MARKERS, make_cell_error

_BOOLEANS = {"yes": 1.0, "y": 1.0, "true": 1.0, "no": 0.0, "n": 0.0, "false": 0.0}
_MISSING = ("", *MISSING)
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_PATTERNS = {
    ".": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?(e[-+]?\d+)?"),
    ",": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?(e[-+]?\d+)?"),
}
_QUANTITY = re.compile(r"[-+(<>~]?\d|.*\d[.,]\d|(usd|eur|gbp|chf|kr|rs|zł)\.?\d|#")
"""Matches the start of "12 min", "EUR 3.50" or a formula error, none of which is a label."""


def detect_decimal_mark(columns: dict[str, pd.Series], strict: bool = True) -> str | None:
    """Use the first unambiguous number. If `strict`, raise if all are like 1,234 or 1.234."""
    error = None
    for name, column in columns.items():
        for cell in () if is_numeric_dtype(column) else column.unique():
            if not isinstance(cell, str) or not ("," in cell or "." in cell):
                continue
            text = _strip_symbols(cell).removesuffix("%")
            marks = [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(text)]
            if len(marks) == 1 and text not in _MISSING:
                return marks[0]
            if strict and error is None and _AMBIGUOUS.fullmatch(text):
                hint = f"set {format_option('decimal')} to ',' or '.'"
                problem = f"{cell!r} may have decimals or thousands; {hint}"
                error = make_cell_error(column, name, (column == cell).argmax(), problem)
    if error is not None:
        raise error
    return None


def contains_labels(column: pd.Series) -> bool:
    """Whether `column` is clearly text. A single number among words makes it numeric."""
    cells = [] if is_numeric_dtype(column) else column.dropna().unique().tolist()
    if not all(isinstance(cell, str) for cell in cells):
        return False
    texts = set(map(_strip_symbols, cells)) - {"", *NULL_MARKERS, *_BOOLEANS}
    if any(_parse_cell(text, mark) is not None for text in texts - {"none"} for mark in _PATTERNS):
        return False
    characters = "".join(cell for cell in cells if cell[-1:].isdigit())
    has_currency = "Sc" in map(unicodedata.category, characters)
    return not has_currency and not all(map(_QUANTITY.match, texts))


def parse_numbers(
    column: pd.Series, name: str, decimal: str | None, may_be_categorical: bool
) -> Float[np.ndarray, " rows"]:
    if is_numeric_dtype(column):
        return column.to_numpy(float, na_value=np.nan)
    codes, cells = pd.factorize(column)
    values = [_parse_cell(cell, decimal or ".") for cell in cells.tolist()]
    if None in values:
        code = values.index(None)
        hint = f", or list the column in {format_option('categorical')} if it holds names"
        problem = f"{cells[code]!r} is not a number; correct it{hint * may_be_categorical}"
        raise make_cell_error(column, name, np.argmax(codes == code), problem)
    return np.array([*values, np.nan])[codes]


def _strip_symbols(text: str) -> str:
    return re.sub(r"[\s'’$€£¥]", "", text).replace("−", "-").casefold()


def _parse_cell(cell: Any, decimal: str) -> float | None:
    if isinstance(cell, int | float | Decimal):
        return float(cell)
    text = str(cell)
    if not _PATTERNS[decimal].fullmatch(text) or text in _MISSING:
        text = _strip_symbols(text)
        if text in _BOOLEANS or text in _MISSING:
            return _BOOLEANS.get(text, np.nan)
        if text.endswith("%") and (percent := _parse_cell(text[:-1], decimal)) is not None:
            return percent / 100
    try:
        literal = text.replace("," if decimal == "." else ".", "").replace(",", ".")
        return float(literal) if _PATTERNS[decimal].fullmatch(text) else None
    except ValueError:
        return None
