"""Convert Arrow data, from Polars, Parquet or pandas, to the dtypes that the readers expect."""

import sys
from pathlib import Path
from typing import Any

import pandas as pd

from nljax.tables.readers import labels


def convert_arrow_table(source: Any) -> pd.DataFrame:
    """`source` is any object that implements the Arrow C stream interface."""
    import pyarrow

    source, object_columns = _split_object_columns(source)
    table = pyarrow.table(source)
    frame = table.to_pandas(types_mapper=_get_nullable_dtype).assign(**object_columns)
    for field in table.schema:
        # Unlike an Enum or an R factor, a Polars Categorical lists its values as they first appear.
        if any(key.startswith(b"_PL_CATEGORICAL") for key in field.metadata or ()):
            frame[field.name] = _sort_categories(frame[field.name])
    return frame


def read_parquet(path: Any) -> pd.DataFrame:
    import pyarrow.parquet

    Path(path).stat()  # pyarrow's FileNotFoundError has no errno or filename.
    return convert_arrow_table(pyarrow.parquet.read_table(path))


def convert_arrow_column(column: pd.Series) -> pd.Series:
    """Return a column that has no `ArrowDtype` unchanged."""
    if not isinstance(column.dtype, pd.ArrowDtype):
        return column
    import pyarrow

    converted = convert_arrow_table(pyarrow.table({"values": pyarrow.array(column)})).pop("values")
    if isinstance(converted.dtype, pd.CategoricalDtype) and not converted.dtype.ordered:
        converted = _sort_categories(converted)
    return converted.set_axis(column.index)


def _split_object_columns(source: Any) -> tuple[Any, dict[str, pd.Series]]:
    """Remove the Polars dtypes that Arrow lacks. `polars.read_csv` infers Int128 for 20 digits."""
    polars = sys.modules.get("polars")
    if polars is None or not isinstance(source, polars.DataFrame):
        return source, {}
    selected = source.select(polars.col(polars.Int128, polars.UInt128, polars.Object))
    columns = {column.name: pd.Series(column.to_list(), dtype=object) for column in selected}
    return source.drop(selected.columns), columns


def _get_nullable_dtype(arrow_type: Any) -> Any:
    """By default one null makes a 64-bit integer column float, which rounds values above 2**53."""
    return {"int64": pd.Int64Dtype(), "uint64": pd.UInt64Dtype()}.get(str(arrow_type))


def _sort_categories(column: Any) -> pd.Series:
    return column.cat.reorder_categories(sorted(column.cat.categories, key=labels.get_sort_key))
