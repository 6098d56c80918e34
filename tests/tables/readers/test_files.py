"""Every file format gives the same cells, and a malformed row raises instead of being lost."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nljax as nl
from nljax.tables.readers import cells
from nljax.tables.readers.header import normalize_name

LOG_PATH = Path(__file__).parents[3] / "examples" / "attacks.csv"
DATA_DIRECTORY = Path(__file__).parents[1] / "awkward"
HEADER = "period,target,coverage,attacks"
FRAME = pd.read_csv(LOG_PATH).replace({"target": {"cargo": "café −1", "harbour": "NA"}})


def read_attack_log(source):
    return cells.read_columns(source, ["period", "target"], ["coverage", "attacks"])


def assert_matches_frame(table, expected=FRAME):
    assert list(table.labels["target"]) == list(expected.target)
    for name in ("coverage", "attacks"):
        np.testing.assert_allclose(table.numbers[name], expected[name], rtol=1e-14)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("log.csv.gz", lambda path: FRAME.to_csv(path, index=False)),
        ("log.parquet", FRAME.to_parquet),
        ("log.dta", lambda path: FRAME.to_stata(path, version=118)),
        ("log.txt", lambda path: FRAME.to_csv(path, sep=" ", index=False)),
        ("log.csv", lambda path: FRAME.to_csv(path, sep=";", decimal=",", lineterminator="\r")),
        ("log.csv", lambda path: FRAME.assign(**{"a\nb": "one,\ntwo"}).to_csv(path)),
    ],
)
def test_file_format_preserves_cells(tmp_path, name, write):
    write(tmp_path / name)
    assert_matches_frame(read_attack_log(tmp_path / name))


def test_arrow_table_preserves_cells():
    assert_matches_frame(read_attack_log(pyarrow.table(FRAME)))


def test_numeric_labels_keep_their_spelling(tmp_path):
    (tmp_path / "log.csv").write_text("period,target,coverage,attacks\n1,007,0.5,1\n1,1.10,0,2\n")
    assert list(read_attack_log(tmp_path / "log.csv").labels["target"]) == ["007", "1.10"]


def test_later_chunks_are_parsed_like_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr("nljax.tables.readers.text._CHUNK_ROWS", 1000)
    long_frame = pd.concat([FRAME] * 20, ignore_index=True)
    mixed_frame = long_frame.astype({"attacks": object})
    mixed_frame.loc[2500, "attacks"], long_frame.loc[2500, "attacks"] = "1,200", 1200
    mixed_frame.to_csv(path := tmp_path / "log.csv", index=False)
    assert_matches_frame(read_attack_log(path), long_frame)
    for periods in (["1.1", "1.10"], ["", "x"]):
        relabeled = long_frame.astype({"period": str})
        relabeled.loc[[2500, 2501], "period"] = periods
        relabeled.to_csv(tmp_path / "periods.csv", index=False)
        table = cells.read_columns(
            tmp_path / "periods.csv", ["period"], ["coverage"], integer_labels=["period"]
        )
        assert table.labels["period"][2501] == periods[1]
    mixed_frame.assign(coverage=1).to_csv(path, index=False)
    with pytest.raises(ValueError, match=r"row 2502, .* decimals or thousands"):
        read_attack_log(path)


@pytest.mark.parametrize(
    ("notes", "message"),
    [
        ({24: '"urgent'}, "In row 25 a cell starts with a quote"),
        ({24: '"', 80: '"'}, "In row 25 a cell starts with a quote"),
        ({3: "a,b"}, "Row 4 has more cells"),
        ({100: "a,b"}, "Row 101 has more cells"),
        ({100: "a,b,c,d"}, "Row 101 has more cells"),
    ],
)
def test_unmatched_quote_or_extra_separator_is_rejected_with_its_row(tmp_path, notes, message):
    lines, notes = LOG_PATH.read_text().splitlines(), {0: "note"} | notes
    text = "\n".join(f"{line},{notes.get(number, '')}" for number, line in enumerate(lines))
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_attack_log(tmp_path / "log.csv")


@pytest.mark.parametrize("name", ["hidden_sheet.xlsx", "merged_periods.xlsx"])
def test_hidden_sheets_are_skipped_and_merged_cells_are_filled(name):
    table, expected = read_attack_log(DATA_DIRECTORY / name), pd.read_csv(LOG_PATH)
    assert_matches_frame(table, expected)
    assert list(table.labels["period"]) == list(map(str, expected.period))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("error_row.xlsx", "In row 2, .* #REF! is a formula's error"),
        ("second_sheet_typo.xlsx", "no column 'attacks'; did you mean 'attack'"),
    ],
)
def test_invalid_workbook_is_rejected(name, message):
    with pytest.raises(ValueError, match=message):
        nl.fit(DATA_DIRECTORY / name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("period target attacks coverage x\n1 a 1 0.5 2\n1 b  0.5 2", "Row 3 has fewer cells"),
        (
            f'{HEADER},note,extra\n1,a,0,1,"\n1,b,0,1,"\n1,c,1,0',
            "In row 2 a cell starts with a quote",
        ),
    ],
)
def test_shifted_cells_and_merged_rows_are_rejected(tmp_path, text, message):
    (tmp_path / "log.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        nl.fit(tmp_path / "log.txt")


def test_r_row_numbers_without_a_header_cell_are_skipped(tmp_path):
    FRAME.set_axis(FRAME.index + 1).to_csv(tmp_path / "log.txt", sep=" ", index_label=False)
    assert_matches_frame(read_attack_log(tmp_path / "log.txt"))


def test_typographic_punctuation_is_normalized():
    assert normalize_name("St Mary’s – East") == normalize_name("st mary's - east")


NAMES = st.sampled_from(
    ["a", "NA", "café", "x, y", 'the "pier"', "b;c", "007", "1.10", "=A1", "Ž €"]
)
NUMBERS = st.integers(-(10**8), 10**8).map(lambda n: n / 100)
CSV_OPTIONS = st.fixed_dictionaries(
    {
        "sep": st.sampled_from(",;\t| "),
        "decimal": st.sampled_from(".,"),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
        "lineterminator": st.sampled_from(["\n", "\r\n", "\r"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    }
)


@settings(max_examples=150)
@given(
    rows=st.lists(st.tuples(st.integers(1, 99), NAMES, NUMBERS, st.integers(0, 9999)), min_size=1),
    suffix=st.sampled_from([".csv", ".csv", ".txt", ".csv.gz", ".xlsx", ".parquet", ".dta"]),
    csv_options=CSV_OPTIONS,
    column_order=st.permutations(["period", "target", "coverage", "attacks"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
)
def test_write_and_read_round_trip(tmp_path_factory, rows, suffix, csv_options, column_order, case):
    frame = pd.DataFrame(rows, columns=["period", "target", "coverage", "attacks"])
    exported, path = (
        frame[column_order].rename(columns=case),
        tmp_path_factory.getbasetemp() / f"t{suffix}",
    )
    writers = {
        ".xlsx": lambda: exported.replace("=A1", "+A1").to_excel(path, startrow=2, index=False),
        ".parquet": lambda: exported.to_parquet(path),
        ".dta": lambda: exported.to_stata(path, version=118),
    }
    writers.get(suffix, lambda: exported.to_csv(path, index=False, **csv_options))()
    table = read_attack_log(path)
    assert_matches_frame(table, frame.replace("=A1", "+A1") if suffix == ".xlsx" else frame)
    assert list(map(int, table.labels["period"])) == list(frame.period)
