"""Plans from a fit and a table of payoffs."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import nljax as nl
from nljax.cli import app
from tests.references import pooled_reference as reference
from tests.tables.samples import ATTACKS, EXAMPLES, STATIONS, sample_scarce_case


def test_plans_from_150_attacks_are_near_optimal():
    scores, is_covered = [], []
    for truth, log, game, payoffs in map(sample_scarce_case, range(10)):
        advice = nl.fit(log, prevention=0).defend(payoffs, game["budget"])
        optimum = nl.defend(nl.NestedLogit(**truth), **game, certify=False).value
        plan, uniform = (
            reference.compute_value(truth, game, coverage)
            for coverage in (advice.coverage.to_numpy(), np.full(30, 0.2))
        )
        scores.append((plan - uniform) / (optimum - uniform))
        is_covered.append(advice.value.low["plan"] < plan < advice.value.high["plan"])
        assert_allclose(advice.targets.current, log.groupby("target").coverage.mean())
    assert min(scores) > 0.7
    assert np.mean(scores) > 0.9
    assert np.mean(is_covered) >= 0.7


def test_fully_covered_unattacked_target_keeps_coverage():
    _, log, _, payoffs = sample_scarce_case(1)
    log.loc[log.target == 0, ["coverage", "attacks"]] = 1, 0
    advice = nl.fit(log).defend(payoffs.assign(reward=1, penalty=-5), 6)
    assert advice.coverage["0"] > 0.2


def test_positive_mean_slope_is_rejected_unless_deterrence_is_off(tmp_path):
    _, log, _, payoffs = sample_scarce_case(0, 1500)
    attracting = nl.fit(log.assign(coverage=1 - log.coverage))
    with pytest.raises(ValueError, match=r"coverage attracts attacks.*followed.*deterrence=False"):
        attracting.defend(payoffs, 6)
    assert attracting.defend(payoffs, 6, deterrence=False).gain["mean"]["uniform"] > 0
    attracting.save(tmp_path / "fit.json")
    payoffs.to_csv(tmp_path / "payoffs.csv")
    files = [str(tmp_path / name) for name in ("fit.json", "payoffs.csv")]
    assert "--no-deterrence" in CliRunner().invoke(app, ["defend", *files, "--budget", "6"]).output


def test_fit_without_a_valid_attacker_is_rejected():
    log = pd.read_csv(ATTACKS)
    percent_log = log.assign(coverage=100 * log.coverage)
    with pytest.raises(ValueError, match=r"Row 0 .* outside 0 to 1.*full_coverage"):
        nl.fit(percent_log)
    mle = nl.fit(log, method="mle")
    unattacked = mle.utility.assign(const=[-np.inf, 0, 0, 0, 0, 0])
    for fit, message in [
        (nl.fit(percent_log, method="mle"), "full_coverage"),
        (dataclasses.replace(mle, ok=False), "did not converge"),
        (dataclasses.replace(mle, utility=unattacked), "'cargo', which was never attacked"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.model  # noqa: B018
        with pytest.raises(ValueError, match=message):
            fit.defend(EXAMPLES / "payoffs.csv", 2)
    scaled = nl.fit(percent_log, method="mle", full_coverage=100)
    assert_allclose(scaled.predict(percent_log).probability, mle.predict(log).probability)
    advice = scaled.defend(EXAMPLES / "payoffs.csv", 2)
    assert advice.value[["low", "high"]].isna().all(axis=None)
    assert "90% interval" not in advice.summary()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"availble": 0}, "call it 'available'"),
        ({"Minimum": 0.1}, "'minimum', which nljax would ignore; call it 'lower'"),
        ({"Max cover (%)": 50}, "call it 'upper'"),
        ({"MinCoverage": 0.1}, "call it 'lower'"),
        ({"district_budget": 2}, "call it 'group_upper'"),
        ({"group_uper": 2}, "call it 'group_upper'"),
        ({"group_lower": range(30)}, "differs in 'group_lower' from another row"),
        ({"upper": 50}, "as shares of full coverage"),
    ],
)
def test_ambiguous_limit_columns_are_rejected(transit_fit, columns, message):
    with pytest.raises(ValueError, match=message):
        transit_fit.defend(pd.read_csv(STATIONS).assign(**columns), 6)


def test_command_writes_a_roster_within_group_limits(transit_fit, tmp_path):
    transit_fit.save(tmp_path / "fit.json")
    stations = pd.read_csv(STATIONS).assign(group_upper=2, owner="city", district="A", tower=1)
    stations.to_csv(tmp_path / "stations.csv", index=False)
    files = [str(tmp_path / name) for name in ("fit.json", "stations.csv")]
    options = ["--budget", "6", "--start", "2027-02-27", "--days", "3", "--out", str(tmp_path)]
    output = CliRunner().invoke(app, ["defend", *files, *options]).output
    advice = transit_fit.defend(stations, 6)
    assert advice.summary() in output
    table = pd.read_csv(tmp_path / "coverage.csv", index_col="target")
    assert_allclose(table, advice.targets, atol=1e-6)
    roster = pd.read_csv(tmp_path / "roster.csv", index_col="date")
    assert roster.index.tolist() == ["2027-02-27", "2027-02-28", "2027-03-01"]
    for _, names in roster.iterrows():
        by_line = names.map(stations.set_index("target").group).value_counts()
        assert (len(by_line), by_line.max()) == (4, 2)


def test_saved_fit_gives_the_same_advice(surge_case, tmp_path):
    _, fit, payoffs = surge_case
    fit.save(tmp_path / "fit.json")
    payoffs = pd.concat([payoffs, payoffs[:1].assign(target="new", nest=2)])
    expected, actual = fit.defend(payoffs, 6), nl.load(tmp_path / "fit.json").defend(payoffs, 6)
    assert (actual.summary(), actual.assumptions) == (expected.summary(), expected.assumptions)


def test_evaluated_plan_has_the_value_of_the_same_baseline(surge_case):
    _, fit, payoffs = surge_case
    advice = fit.evaluate_plan(payoffs, pd.DataFrame({"target": range(30), "coverage": 0.2})[::-1])
    assert advice.budget == pytest.approx(6)
    assert_allclose(advice.value.loc["proposed"], advice.value.loc["uniform"])
    assert_allclose(advice.coverage, fit.defend(payoffs, 6).coverage, atol=1e-5)
    expected = advice.value["mean"]["uniform"] - advice.value["mean"]["current"]
    assert advice.proposed_gain["mean"] == pytest.approx(expected)
    partial = fit.evaluate_plan(payoffs, pd.DataFrame({"target": [3], "planned": [0.5]}), 6)
    assert partial.targets.proposed[lambda coverage: coverage > 0].to_dict() == {"3": 0.5}


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"target": [0], "coverage": [20]}, "must have 'coverage' from 0 to 1"),
        ({"target": [0], "days": [2]}, "exactly one of the columns"),
        ({"target": [77], "coverage": [1]}, "no target '77'"),
        ({"target": [1], "coverage": [1]}, "the payoffs close that target"),
    ],
)
def test_invalid_plan_is_rejected(surge_case, plan, message):
    _, fit, payoffs = surge_case
    with pytest.raises(ValueError, match=message):
        fit.evaluate_plan(payoffs.assign(available=payoffs.target != 1), pd.DataFrame(plan))


@pytest.mark.parametrize("column", ["coverage", "cover"])
def test_plan_in_the_logs_units_is_scaled_once(surge_case, column):
    _, fit, payoffs = surge_case
    fit = dataclasses.replace(fit, columns=fit.columns | {"coverage": column, "full_coverage": 100})
    advice = fit.evaluate_plan(payoffs, pd.DataFrame({"target": [0, 1], column: [80, 60]}))
    assert advice.budget == pytest.approx(1.4)
    with pytest.raises(ValueError, match="give shares in a column 'planned'"):
        fit.evaluate_plan(payoffs, pd.DataFrame({"target": [0, 1], column: ["80%", "60%"]}))


def test_plan_is_not_evaluated_on_its_own_draws_when_few_are_deterred(surge_case):
    _, fit, payoffs = surge_case
    (w, c), is_attracted = fit.draws.utility, np.arange(512)[:, None] % 4 > 0
    draws = fit.draws._replace(utility=[np.where(is_attracted, abs(w), w), c])
    game = dataclasses.replace(fit, draws=draws).defend(payoffs, 6)._game
    # The evaluated draws keep their slopes, and a planning draw keeps its negative ones.
    planned, evaluated = (x.w.min(1) for x in (game.planning_draws, game.evaluation_draws))
    assert len(evaluated) >= 256
    assert not np.isin(planned, evaluated).any()
