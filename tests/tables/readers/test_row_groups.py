"""Spellings of one period are merged, and ambiguous spellings are rejected."""

from pathlib import Path

import pandas as pd
import pytest

import nljax as nl
from nljax.tables.readers import cells
from nljax.tables.readers.row_groups import RowGroups


@pytest.mark.parametrize(
    "periods",
    [
        [["Week 1", "week 1", "WEEK_01", "week1"], ["Week 10"]],
        [["1", "1.0", "01", "1,00"], ["10"], ["1.1"], ["1.10"], ["1.01"], ["100", "100.0"]],
        [
            ["2024-01-13", "13/1/2024", "13.01.2024", "2024-01-13 00:00:00", "13 Jan 2024"],
            ["2/1/24"],
        ],
        [["13/01/2026", "13/01/26", "2026-01-13", "13-01-2026", "20260113", "13 January 2026"]],
        [["1/2/2024", "01/02/2024"], ["2/1/2024"]],
        [["1_12"], ["11_2"], ["2024-01-01 A"], ["2024-01-01 B"], ["1.2.00"], ["1.2"]],
    ],
)
def test_spellings_of_one_period_form_one_group(periods):
    names = [name for spellings in periods for name in spellings]
    table = cells.read_columns(pd.DataFrame({"period": names}), ["period"], [])
    groups = RowGroups.from_columns(table, ["period"])
    expected = [spellings[0] for spellings in periods for _ in spellings]
    assert list(groups.names[groups.codes]) == expected


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("13/1/2026", "1/13/2026", "13/1/2026 with the day first"),
        ("1.5", "1.50", "'1.5' and '1.50' are the same number"),
    ],
)
def test_spellings_that_may_split_a_period_are_rejected(tmp_path, first, second, message):
    path = tmp_path / "log.txt"
    path.write_text(f"period,target,coverage,attacks\n{first},a,0,1\n{second},b,1,0")
    with pytest.raises(ValueError, match=message):
        nl.fit(path)


def test_ambiguous_day_and_month_order_is_rejected():
    with pytest.raises(ValueError, match="2/1/2024, whose day or month may come first"):
        nl.fit(Path(__file__).parents[1] / "awkward" / "period_dates.csv")
