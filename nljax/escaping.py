"""Escape users' text, so that a terminal, a figure or a spreadsheet does not interpret it."""

import re

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""C0 and C1 controls, Unicode's line and paragraph separators, and its bidirectional embeddings,
overrides and isolates. `str.isprintable` would also reject the joiners that Persian needs."""

_FORMULA_PREFIX = re.compile(r"\s*[=+@-]")
_SIGNED_NUMBER = re.compile(r"[+-][0-9]+(\.[0-9]+)?")


def escape_controls(text: str) -> str:
    """Replace each control character, newlines included, with its Python escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def escape_multiline(text: str) -> str:
    """Apply `escape_controls` to each line of `text`."""
    return "\n".join(map(escape_controls, text.split("\n")))


def escape_formula(cell: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    if isinstance(cell, str) and _FORMULA_PREFIX.match(cell) and not _SIGNED_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
