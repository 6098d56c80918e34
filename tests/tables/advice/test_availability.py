"""Closed targets and unused columns in the payoffs."""

import dataclasses
import itertools

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import nljax as nl
from nljax.cli import app
from tests.tables.samples import ATTACKS, EXAMPLES

CLOSED = "north terminal"


@pytest.fixture(scope="module")
def pooled_fit():
    return nl.fit(ATTACKS)


@pytest.fixture(scope="module")
def point_fit(pooled_fit):
    """One attacker with a different γ in each nest, which `predict` evaluates independently."""
    gamma = 1.5 + np.arange(len(pooled_fit.gamma))
    table = pooled_fit.gamma.assign(estimate=gamma, inverse=1 / gamma)
    return dataclasses.replace(pooled_fit, draws=None, gamma=table)


def build_payoffs(closed=(CLOSED,), **columns):
    payoffs = pd.read_csv(EXAMPLES / "payoffs.csv")
    return payoffs.assign(available=(~payoffs.target.isin(closed)).astype(int), **columns)


def predict_outcomes(fit, payoffs, coverages):
    """The attack shares and the value under each coverage, in the order of the payoffs' rows."""
    coverages = np.atleast_2d(coverages)
    table = payoffs.iloc[np.tile(np.arange(len(payoffs)), len(coverages))].reset_index(drop=True)
    table = table.assign(period=table.index // len(payoffs), coverage=coverages.ravel())
    shares = fit.predict(table).probability.to_numpy().reshape(coverages.shape)
    reward, penalty = payoffs.reward.to_numpy(), payoffs.penalty.to_numpy()
    return shares, (shares * (penalty + (reward - penalty) * coverages)).sum(1)


@pytest.mark.parametrize("has_parents", [False, True])
@pytest.mark.parametrize("closed_count", [1, 3, 5])
def test_values_and_shares_match_predictions(point_fit, closed_count, has_parents):
    fit = point_fit
    if has_parents:
        gamma = fit.gamma.reindex([*fit.gamma.index, "outer"])
        gamma.loc["outer", ["estimate", "inverse"]] = 1.25, 0.8
        parents = dict.fromkeys(fit.gamma.index[:2], "outer")
        fit = dataclasses.replace(fit, gamma=gamma, parents=parents)
    closed = build_payoffs().target[:closed_count].tolist()
    payoffs = build_payoffs(closed)
    advice = fit.defend(payoffs, 0.8)
    table, available = advice.targets.loc[payoffs.target], payoffs.available.to_numpy()

    assert sorted(advice.closed_targets) == sorted(closed)
    assert (table.loc[closed] == 0).all(axis=None)
    np.testing.assert_allclose(table.current, fit.usual.coverage[payoffs.target] * available)
    coverages = [table.planned, table.current, 0.8 * available / available.sum()]
    shares, values = predict_outcomes(fit, payoffs, coverages)
    np.testing.assert_allclose(table[["planned_share", "current_share"]].T, shares[:2])
    np.testing.assert_allclose(advice.value["mean"], values)


def test_plan_is_no_worse_than_grid_search(point_fit):
    payoffs = build_payoffs()
    grid = np.array([row for row in itertools.product(range(6), repeat=5) if sum(row) <= 5]) / 5
    _, values = predict_outcomes(point_fit, payoffs, np.insert(grid, 0, 0, axis=1))
    advice = point_fit.defend(payoffs, 1)
    assert advice.coverage.sum() <= 1 + 1e-9
    assert advice.value["mean"]["plan"] >= values.max() - 1e-9


def test_closed_row_needs_no_payoffs_features_or_limits(point_fit):
    utility = point_fit.utility.copy()
    utility.insert(0, "lighting", -0.5)
    fit = dataclasses.replace(point_fit, utility=utility)
    payoffs = build_payoffs(lighting=np.arange(6.0), lower=0.1, upper=0.9)
    expected = fit.defend(payoffs, 1)
    assert expected.least_budget() == pytest.approx(0.5)
    payoffs.loc[0, ["reward", "penalty", "lighting", "lower", "upper"]] = np.nan
    pd.testing.assert_frame_equal(fit.defend(payoffs[::-1], 1).targets, expected.targets)


@pytest.mark.parametrize("column", ["open", "available"])
def test_availability_column_may_have_the_logs_name(point_fit, column):
    fit = dataclasses.replace(point_fit, columns=point_fit.columns | {"available": "open"})
    advice = fit.defend(build_payoffs().rename(columns={"available": column}), 1)
    assert (advice.closed_targets, advice.unused_columns) == ([CLOSED], [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [(0, "every target as unavailable"), (0.5, "1 or 0"), ([np.nan, *[1] * 5], "no number")],
)
def test_invalid_availability_is_rejected(point_fit, flags, message):
    with pytest.raises(ValueError, match=message):
        point_fit.defend(build_payoffs().assign(available=flags), 1)


def test_group_limits_apply_to_available_targets(point_fit):
    limits = [0.7, np.nan, np.nan, np.nan, np.nan, np.nan]  # Stated in the closed row only.
    payoffs = build_payoffs(group=list("aabbcc"), group_lower=limits, group_upper=limits)
    advice = point_fit.defend(payoffs, 1)
    assert advice.coverage[payoffs.target[:2]].tolist() == pytest.approx([0, 0.7])
    assert advice.groups == payoffs.set_index("target").group[point_fit.targets].tolist()
    with pytest.raises(ValueError, match=r"at least 1\.5 and at most 1 .* group 'a'"):
        point_fit.defend(payoffs.assign(group_lower=[1.5, *limits[1:]], group_upper=2), 2)


def test_fully_closed_group_has_no_lower_limit(point_fit):
    payoffs = build_payoffs(group=list("abbccd"), group_lower=0.25)
    assert point_fit.defend(payoffs, 0.75).least_budget() == pytest.approx(0.75)


def test_summary_names_unused_columns(point_fit, tmp_path):
    build_payoffs(cost=3, owner="city").to_csv(tmp_path / "payoffs.csv")
    advice = point_fit.defend(tmp_path / "payoffs.csv", 1)
    assert advice.unused_columns == ["cost", "owner"]
    assert "Unused columns of the payoffs: 'cost', 'owner'." in advice.summary()
    assert "Unused" not in point_fit.defend(build_payoffs(), 1).summary()


def test_command_never_patrols_a_closed_target(pooled_fit, tmp_path):
    pooled_fit.save(tmp_path / "fit.json")
    build_payoffs(cost=3).to_csv(tmp_path / "payoffs.csv", index=False)
    files = [str(tmp_path / name) for name in ("fit.json", "payoffs.csv")]
    arguments = ["defend", *files, "--budget", "2", "--out", str(tmp_path)]
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).output
    assert f"no coverage and no attacks: {CLOSED!r}" in output
    assert "'cost'" in output
    assert not pd.read_csv(tmp_path / "coverage.csv", index_col="target").loc[CLOSED].any()
    assert not pd.read_csv(tmp_path / "schedule.csv")[CLOSED].any()
    assert CLOSED not in (tmp_path / "roster.csv").read_text()


def test_figure_marks_closed_targets(point_fit):
    axes = nl.plot.coverage(point_fit.defend(build_payoffs(), 1)).axes[0]
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert [label for label in labels if "closed" in label] == [f"{CLOSED} (closed)"]
