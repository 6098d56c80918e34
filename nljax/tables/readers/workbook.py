"""Find the sheet of a workbook that contains a table, and read it with calamine."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetVisibleEnum

from nljax.tables.readers.header import HEADER_SEARCH_ROWS, find_header, normalize_names

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


@dataclass(frozen=True)
class ErrorCell:
    """A cell of the error type, which is invalid in any column that is read."""

    text: str

    def __str__(self) -> str:
        return self.text


def read_sheet(path: Path, required: Sequence[str]) -> pd.DataFrame:
    """Return a frame indexed by row number. Hidden sheets are skipped."""
    path.stat()  # Raises a FileNotFoundError with the file's name.
    has_merges = path.suffix.lower() != ".ods"  # calamine does not read them there.
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            sheets = [
                workbook.get_sheet_by_name(metadata.name, load_merged_cells=has_merges)
                for metadata in workbook.sheets_metadata
                if metadata.visible == SheetVisibleEnum.Visible
            ]
    except CalamineError as error:
        raise ValueError(f"{path} is not a workbook that can be read: {error}.") from None
    heads = [sheet.to_python(skip_empty_area=False, nrows=HEADER_SEARCH_ROWS) for sheet in sheets]
    is_header = set(normalize_names(required)).issubset
    matches = [k for k, head in enumerate(heads) if any(map(is_header, map(normalize_names, head)))]
    if not matches:  # Raises an error that names what the closest row of any sheet lacks.
        find_header([row for head in heads for row in head], required)
    if len(matches) > 1:
        first, second = (sheets[index].name for index in matches[:2])
        raise ValueError(f"Sheets {first!r} and {second!r} both hold such a table; keep one.")

    sheet, header = sheets[matches[0]], find_header(heads[matches[0]], required)
    rows: Any = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    rows = [[ErrorCell(x.value) if type(x) is CellError else x for x in row] for row in rows]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else ():
        for row in rows[top + 1 : bottom + 1] if top > header and left < len(rows[0]) else ():
            row[left] = rows[top][left]
    row_numbers, names = range(header + 2, len(rows) + 1), normalize_names(rows[header])
    _restore_midnights(rows[header + 1 :])
    return pd.DataFrame(rows[header + 1 :], row_numbers, names, dtype=object)


def _restore_midnights(rows: list[list[Any]]) -> None:
    """calamine returns a datetime at midnight as a date, which would mean the whole day."""
    for index, column in enumerate(zip(*rows, strict=True)):
        if datetime.datetime in map(type, column):
            for row in rows:
                if type(row[index]) is datetime.date:
                    row[index] = datetime.datetime.combine(row[index], datetime.time())
