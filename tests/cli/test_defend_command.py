"""The options and output files of `nljax defend`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from nljax.cli import app

ROOT = Path(__file__).parents[2]
INPUTS = ROOT / "tests/kept/fit_1.json", ROOT / "examples/payoffs.csv"


def run_defend(output_directory, *options):
    arguments = "defend", *INPUTS, "--out", output_directory, *options
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def get_printed_rows(output):
    return [" ".join(line.split()) for line in output.splitlines()]


@pytest.mark.parametrize("balanced", [False, True])
def test_planned_and_rostered_days(tmp_path, balanced):
    options = "--budget", 2, "--days", 200, "--seed", 0, *["--balanced"] * balanced
    printed_rows = get_printed_rows(run_defend(tmp_path, *options).output)
    totals = pd.read_csv(tmp_path / "totals.csv", index_col="target")
    coverage = pd.read_csv(tmp_path / "coverage.csv", index_col="target")
    schedule = pd.read_csv(tmp_path / "schedule.csv", index_col="day")
    assert list(coverage) == ["current", "planned", "current_share", "planned_share"]
    np.testing.assert_allclose(totals.planned_days, 200 * coverage.planned, atol=2e-4)
    assert totals.rostered_days.to_dict() == schedule.sum().to_dict()
    assert ((totals.rostered_days - totals.planned_days).abs() < 1).all() == balanced
    for name, planned_days, rostered_days in totals.itertuples():
        assert f"{name} {planned_days:.1f} {rostered_days}" in printed_rows


@pytest.mark.parametrize(("options", "expected_budget"), [((), 1.75), (("--budget", 2), 2)])
def test_evaluate_reports_the_proposed_plan(tmp_path, options, expected_budget):
    (plan := tmp_path / "plan.csv").write_text("target,coverage\ncargo,1\nharbour,0.75\n")
    output = run_defend(tmp_path, "--evaluate", plan, *options).output
    table = pd.read_csv(tmp_path / "coverage.csv", index_col="target")
    assert table.proposed[table.proposed > 0].to_dict() == {"cargo": 1, "harbour": 0.75}
    assert table.planned.sum() == pytest.approx(expected_budget, abs=1e-4)
    row = table.loc["harbour"]
    expected = f"- {row.planned:.1%} 75.0% - {row.planned_share:.1%} {row.proposed_share:.1%}"
    assert f"harbour {expected}" in get_printed_rows(output)
    assert "Your proposed coverage" in (tmp_path / "brief.html").read_text("utf-8")


def test_zero_budget_gives_a_roster_of_dates_only(tmp_path):
    run_defend(tmp_path, "--budget", 0, "--days", 2, "--start", "2027-02-28")
    assert (tmp_path / "roster.csv").read_text().split() == ["date", "2027-02-28", "2027-03-01"]


def test_budget_is_required_without_a_plan(tmp_path):
    result = run_defend(tmp_path)
    assert result.exit_code == 1
    assert "--budget is required unless --evaluate" in result.output
    assert not list(tmp_path.iterdir())
