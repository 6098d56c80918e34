"""Rows of totals are rejected, because they would count attacks twice."""

from pathlib import Path

import pandas as pd
import pytest

import nljax as nl

LOG = pd.read_csv(Path(__file__).parents[3] / "examples" / "attacks.csv")


def test_target_named_total_is_rejected():
    message = "target 'Total', which has the most attacks, seem to be totals"
    with pytest.raises(ValueError, match=message):
        nl.fit(Path(__file__).parents[1] / "awkward" / "subtotals.csv")


@pytest.mark.parametrize(
    ("rows", "group_column", "labels"),
    [
        (LOG[LOG.nest == "air"], "period", {"target": "air total"}),
        (LOG[LOG.nest == "air"], "period", {"target": "airport", "nest": "air"}),
        (LOG[LOG.nest == "air"], "period", {"target": "air"}),
        (LOG[LOG.period < 9], "target", {"period": "H1 total"}),
        (LOG, "target", {"period": "2026"}),
    ],
)
def test_totals_over_a_nest_or_over_periods_are_rejected(rows, group_column, labels):
    totals = rows.groupby(group_column).attacks.sum().reset_index().assign(**labels)
    with pytest.raises(ValueError, match="seem to be totals"):
        nl.fit(pd.concat([LOG, totals]))
