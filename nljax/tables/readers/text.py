"""Read a delimited text file with pandas, after detecting its header and separator."""

import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nljax.storage import decode_text
from nljax.tables.readers.header import HEADER_SEARCH_ROWS, find_header, normalize_names

_SEPARATORS = ",;\t| "
_HEADER_SEARCH_CHARACTERS = 2**17
"""Enough for the title rows, and no more than `csv` accepts in one field."""

_HEAD_ROWS, _CHUNK_ROWS = 2_000, 500_000

_EXTRA_CELLS = "Row {} has more cells than the header; quote any cell that contains the separator."
_UNCLOSED_QUOTE = (
    'In row {} a cell starts with a quote (") that is not closed in that row; close or delete it.'
)


class TextTable(NamedTuple):
    path: Path
    body: bytes
    """The text below the header, as UTF-8."""
    separator: str
    names: list[str]
    width: int
    """One more than the cell count of the first rows. The extra cell must stay empty."""
    first_row_number: int
    has_quotes: bool
    min_separators: int
    """The separator count of the shortest row that has all the required columns."""

    @classmethod
    def from_path(cls, path: Path, required: Sequence[str]) -> "TextTable":
        text = _read_text(path)
        lines = io.StringIO(text[:_HEADER_SEARCH_CHARACTERS], newline="").readlines()
        splits = {separator: _split_first_rows(lines, separator) for separator in _SEPARATORS}
        positions = [(key, index) for key, rows in splits.items() for index in range(len(rows))]
        candidates = [cells for rows in splits.values() for cells, _ in rows]
        separator, index = positions[find_header(candidates, required)]
        rows, end_lines = zip(*splits[separator], strict=True)
        body = text[sum(map(len, lines[: end_lines[index]])) :].encode()
        names, width = normalize_names(rows[index]), max(map(len, rows)) + 1
        if _has_row_numbers(rows[index + 1 :], len(names)):
            names.insert(0, "")
        min_separators = max(2, *map(names.index, normalize_names(required)))
        return cls(path, body, separator, names, width, index + 2, b'"' in body, min_separators)

    def read_head(self) -> pd.DataFrame:
        """Read the first rows, with every cell as text."""
        return next(self._parse_body((), None, _HEAD_ROWS))

    def read_chunks(self, numeric: Collection[str], decimal: str | None) -> Iterator[pd.DataFrame]:
        """Yield frames indexed by row number, while a thread parses the next one.

        A `numeric` column is returned as text only if pandas cannot parse it.
        """
        with ThreadPoolExecutor(1) as executor:
            chunks = self._parse_body(numeric, decimal, _CHUNK_ROWS)
            future = executor.submit(next, chunks, None)
            while (chunk := future.result()) is not None:
                future = executor.submit(next, chunks, None)
                yield chunk

    def _parse_body(
        self, numeric: Collection[str], decimal: str | None, chunk_rows: int
    ) -> Iterator[pd.DataFrame]:
        names = [*self.names, *[""] * (self.width - len(self.names))]
        options: dict[str, Any] = {
            "sep": r"\s+" if self.separator == " " else self.separator,
            "names": range(self.width),
            "dtype": {index: object for index, name in enumerate(names) if name not in numeric},
            "decimal": decimal or ".",
            "keep_default_na": False,
            "na_values": [""],
            "skipinitialspace": True,
            "skip_blank_lines": False,
            "low_memory": False,
        }
        try:
            reader: Any = pd.read_csv(io.BytesIO(self.body), chunksize=chunk_rows, **options)
            with reader:
                for chunk in reader:
                    chunk.index += self.first_row_number
                    yield self._validate_chunk(chunk)
        except pd.errors.ParserError as error:
            message = f"{self.path} cannot be read as CSV ({error}); save it again."
            if match := re.search(r"inside string starting at row (\d+)", str(error)):
                message = _UNCLOSED_QUOTE.format(int(match[1]) + self.first_row_number)
            elif match := re.search(r"fields in line (\d+)", str(error)):
                message = _EXTRA_CELLS.format(int(match[1]) - 1 + self.first_row_number)
            raise ValueError(message) from None

    def _validate_chunk(self, chunk: pd.DataFrame) -> pd.DataFrame:
        column_count = max(number for number, name in enumerate(self.names, 1) if name)
        if (is_long := chunk.iloc[:, column_count:].notna().any(axis=1)).any():
            raise ValueError(_EXTRA_CELLS.format(is_long.idxmax()))
        # With spaces as separators, an empty cell would shift the following cells to the left.
        is_short: Any = self.separator == " " and chunk[0].notna() & chunk[column_count - 1].isna()
        if np.any(is_short):
            row = is_short.idxmax()
            raise ValueError(f"Row {row} has fewer cells than the header; write NA in empty cells.")
        min_separators = min(self.min_separators, column_count - 1)
        for _, column in chunk.items() if self.has_quotes else ():
            # The rows between two unmatched quotes are parsed as one cell with line breaks.
            texts = (x for x in column.unique() if isinstance(x, str) and re.search("[\r\n]", x))
            if merged := [text for text in texts if text.count(self.separator) >= min_separators]:
                raise ValueError(_UNCLOSED_QUOTE.format(column.isin(merged).idxmax()))
        return chunk.iloc[:, :column_count].set_axis(self.names[:column_count], axis=1)


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if path.suffix.lower() == ".gz" else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a complete gzip file ({error}); copy it again.") from None
    return decode_text(data)


def _split_first_rows(lines: list[str], separator: str) -> list[tuple[list[str], int]]:
    """Return each row's cells, and the number of its last line."""
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return [(cells, reader.line_num) for cells in itertools.islice(reader, HEADER_SEARCH_ROWS)]


def _has_row_numbers(rows: Sequence[list[str]], name_count: int) -> bool:
    """R's write.table starts each row with its number, in a column that the header omits."""
    return len(rows) > 1 and all(
        len(row) == name_count + 1 and row[0] == str(number) for number, row in enumerate(rows, 1)
    )
