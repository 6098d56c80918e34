"""Open a file or a data frame with the library for its format."""

import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import pandas as pd

from nljax.tables.readers import frames, workbook
from nljax.tables.readers.header import find_header, normalize_name, normalize_names
from nljax.tables.readers.text import TextTable


@runtime_checkable
class ArrowStream(Protocol):
    """Such as a Polars DataFrame or an Arrow table."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


@runtime_checkable
class LazyFrame(Protocol):
    """Such as a Polars query."""

    def collect(self) -> Any: ...


@runtime_checkable
class PandasConvertible(Protocol):
    def to_pandas(self) -> Any: ...


Source = str | os.PathLike[str] | pd.DataFrame | ArrowStream | LazyFrame | PandasConvertible

_READERS: dict[str, Any] = {".parquet": frames.read_parquet, ".dta": pd.read_stata}


def open_table(source: Any, required: Sequence[str]) -> pd.DataFrame | TextTable:
    """Return the rows below the header, under normalized column names.

    A sheet is indexed by row number. A frame keeps its index, whose named levels become columns.
    """
    if isinstance(source, str | os.PathLike):
        path, suffix = Path(source), Path(source).suffix.lower()
        if suffix in workbook.SUFFIXES:
            return workbook.read_sheet(path, required)
        if suffix not in _READERS:
            return TextTable.from_path(path, required)
    frame = _load_frame(source)
    keys = normalize_names(frame.columns)
    if levels := [x for x in frame.index.names if x is not None and normalize_name(x) not in keys]:
        frame = frame.reset_index(levels).set_axis(frame.index)
    find_header([frame.columns], required)
    return frame.set_axis(normalize_names(frame.columns), axis=1)


def _load_frame(source: Any) -> pd.DataFrame:
    try:
        if isinstance(source, pd.DataFrame):
            return source
        if isinstance(source, ArrowStream) and not isinstance(source, pd.Series):
            return frames.convert_arrow_table(source)
        if isinstance(source, PandasConvertible):
            return source.to_pandas()
        if isinstance(source, LazyFrame):
            return _load_frame(source.collect())
        if isinstance(source, str | os.PathLike):
            return _READERS[Path(source).suffix.lower()](source)
    except ImportError:
        raise ValueError("This kind of table needs pyarrow; install nljax[arrow].") from None
    except (ValueError, struct.error) as error:
        raise ValueError(f"The table cannot be read ({error}); save it again.") from None
    raise ValueError(f"The table must be a path or a DataFrame, not a {type(source).__name__}.")
