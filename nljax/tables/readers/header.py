"""Normalize names, and find a table's header among its first rows."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from nljax import checks

HEADER_SEARCH_ROWS = 50

_TO_ASCII = str.maketrans("‘’“”‐–—−", "''\"\"----", "\0")
"""Replaces typographic quotes and dashes, and deletes a fixed-width export's NUL padding."""

_INTEGRAL_DECIMAL = re.compile(r"^(-?\d+)[.,]00?$")


class MissingColumnError(ValueError):
    def __init__(self, message: str, header: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.header = header


def normalize_name(name: Any) -> str:
    """Fold letter case and spacing, and strip quotes and an integer's ".0"."""
    spaced = re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", str(name)))
    return _INTEGRAL_DECIMAL.sub(r"\1", spaced.translate(_TO_ASCII).strip(" \"'\ufeff")).casefold()


def normalize_names(names: Iterable[Any]) -> list[str]:
    return list(map(normalize_name, names))


def find_header(rows: Sequence[Any], required: Sequence[str]) -> int:
    """Return the first row with every `required` name, or raise what the closest row lacks."""
    normalized, required_keys = list(map(normalize_names, rows)), set(normalize_names(required))
    if not any(map(any, normalized)):
        raise ValueError("The table is empty; it needs a header and a row per period and target.")
    for index, row in enumerate(normalized):
        if required_keys <= set(row):
            return index
    scores = [
        (len(required_keys & set(row)), sum(cell[:1].isalpha() for cell in row))
        for row in normalized
    ]
    index = scores.index(max(scores))
    closest = [cell for cell in normalized[index] if cell]
    missing = next(name for name in required if normalize_name(name) not in closest)
    message = str(checks.make_unknown_name_error("column", missing, closest[:30]))
    raise MissingColumnError(message, list(map(str, rows[index])))
