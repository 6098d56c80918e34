"""Arrow-backed pandas frames, Polars frames and typed workbook cells."""

import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow
import pytest

import nljax as nl
from nljax.tables.readers import cells, levels
from nljax.tables.readers.row_groups import RowGroups

SURVEY = Path(__file__).parents[3] / "examples" / "survey.csv"
SURVEY_OPTIONS = {"shared": ["cost", "time"], "constants": False, "cluster": "person"}


@pytest.fixture(params=["eager", "lazy", "arrow", "arrow_dtypes", "parquet"])
def exporter(request, tmp_path):
    def export_frame(frame):
        if request.param == "parquet":
            frame.write_parquet(tmp_path / "table.parquet")
            return tmp_path / "table.parquet"
        if request.param == "arrow_dtypes":
            return frame.to_pandas(use_pyarrow_extension_array=True)
        return {"eager": frame.clone, "lazy": frame.lazy, "arrow": frame.to_arrow}[request.param]()

    return export_frame


@pytest.fixture(scope="module")
def survey_fit():
    return nl.fit(SURVEY, **SURVEY_OPTIONS)


def test_frame_gives_the_same_fit_and_predictions(exporter, survey_fit):
    source = exporter(pl.read_csv(SURVEY))
    fit = nl.fit(source, **SURVEY_OPTIONS)
    pd.testing.assert_frame_equal(fit.coefficients, survey_fit.coefficients)
    expected = survey_fit.predict(SURVEY).probability
    np.testing.assert_allclose(fit.predict(source).probability, expected)


def test_arrow_backed_index_gives_the_same_fit(survey_fit):
    frame = pd.read_csv(SURVEY, dtype_backend="pyarrow").set_index(["period", "target"])
    fit = nl.fit(frame, **SURVEY_OPTIONS)
    pd.testing.assert_frame_equal(fit.coefficients, survey_fit.coefficients)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (pl.String, ["2 a", "10 a", "low"]),
        (pl.Categorical, ["2 a", "10 a", "low"]),
        (pl.Enum(["10 a", "unused", "low", "2 a"]), ["10 a", "low", "2 a"]),
    ],
)
def test_base_level_is_independent_of_row_order(exporter, dtype, expected):
    for values in (["low", "10 a", None, "2 a"], ["10 a", "2 a", "low", None]):
        frame = pl.DataFrame({"grade": pl.Series(values, dtype=dtype), "cost": 1.0})
        table = cells.read_columns(
            exporter(frame),
            [],
            ["grade", "cost"],
            infer_from_values=["grade"],
            infer_from_dtype=["grade"],
        )
        assert levels.find_levels(table, ["grade"]) == {"grade": expected}


def test_parquet_keeps_the_order_of_a_pandas_categorical(tmp_path):
    frame = pd.DataFrame({"grade": pd.Categorical(["high", "low"], ["low", "high"])})
    frame.to_parquet(tmp_path / "table.parquet")
    table = cells.read_columns(tmp_path / "table.parquet", ["grade"], [])
    assert levels.find_levels(table, ["grade"]) == {"grade": ["low", "high"]}


@pytest.mark.parametrize(
    ("dtype", "first"), [(pl.Int64, 2**53), (pl.UInt64, 2**63), (pl.Decimal(38, 0), 2**70)]
)
def test_large_identifiers_stay_distinct_next_to_a_null_row(exporter, dtype, first):
    identifiers = pl.Series([first, first + 1, None, first + 2], dtype=dtype)
    frame = pl.DataFrame({"person": identifiers, "cost": [1, 2, None, 3]})
    table = cells.read_columns(exporter(frame), ["person"], ["cost"])
    groups = RowGroups.from_columns(table, ["person"])
    assert list(map(groups.get_name, groups.codes)) == [str(first + k) for k in range(3)]


@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128, pl.Object])
def test_polars_dtypes_that_arrow_lacks_are_converted(dtype):
    identifiers = pl.Series([2**70, 2**70 + 1, None], dtype=dtype)
    frame = pl.DataFrame({"person": identifiers, "cost": pl.Series([1, 2, None], dtype=dtype)})
    table = cells.read_columns(
        frame, ["person"], ["cost"], infer_from_values=["cost"], infer_from_dtype=["cost"]
    )
    assert list(table.labels["person"]) == [str(2**70), str(2**70 + 1)]
    assert table.numbers["cost"].tolist() == [1, 2]


def test_rounded_float_identifier_is_rejected():
    with pytest.raises(ValueError, match=r"row 1, column 'person', .* too large to be exact"):
        cells.read_columns(pd.DataFrame({"person": [1.0, 2.0**53]}), ["person"], [])


def test_booleans_decimals_and_nulls_become_floats(exporter):
    columns = {
        "flag": [True, None, False],
        "price": [Decimal("1.500"), None, Decimal("0.250")],
        "count": pl.Series([1, None, 3], dtype=pl.UInt8),
        "empty": [None] * 3,
    }
    frame = pl.DataFrame({"target": [*"abc"], "unused": [[1], [], [2]], **columns})
    table = cells.read_columns(
        exporter(frame), ["target"], [*columns], infer_from_values=[*columns], decimal=","
    )
    expected = [[1, np.nan, 0], [1.5, np.nan, 0.25], [1, np.nan, 3], [np.nan] * 3]
    np.testing.assert_array_equal([table.numbers[name] for name in columns], expected)


@pytest.mark.parametrize("column", [pd.Series([1]), pl.Series([1]), pyarrow.chunked_array([[1]])])
def test_single_column_is_rejected(column):
    with pytest.raises(ValueError, match="The table"):
        cells.read_columns(column, ["target"], [])


def test_missing_pyarrow_names_the_extra(monkeypatch):
    frame = pl.DataFrame({"target": ["a"]})
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ValueError, match=r"install nljax\[arrow\]"):
        cells.read_columns(frame, ["target"], [])


@pytest.mark.parametrize("code", ["#BLOCKED!", "#FIELD!", "#GETTING_DATA", "#N/A", "#WERT!"])
def test_workbook_error_cell_is_rejected_only_in_a_used_column(code, tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "table.xlsx"
    for row in [["target", "grade"], ["a", "low"], ["b", code], ["c", "high"]]:
        workbook.active.append(row)
    workbook.active["B3"].data_type = "e"
    workbook.save(path)
    for labels, numbers in [(["target", "grade"], []), (["target"], ["grade"])]:
        with pytest.raises(ValueError, match=r"row 3, column 'grade', #.* is a formula's error"):
            cells.read_columns(path, labels, numbers, infer_from_values=numbers)
    assert list(cells.read_columns(path, ["target"], []).labels["target"]) == [*"abc"]
