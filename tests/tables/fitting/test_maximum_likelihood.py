"""Maximum-likelihood fits of tables. Expected values are Biogeme's, SciPy's or identities."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import chi2
from statsmodels.datasets import modechoice
from typer.testing import CliRunner

import nljax as nl
from nljax.cli import app
from tests.tables.samples import (
    ATTACKS,
    AWKWARD,
    EXTERNAL_DATA,
    LOGIT_OPTIONS,
    ONE_PERIOD_OPTIONS,
    SURVEY,
    SURVEY_OPTIONS,
    SURVEY_PATH,
    TREE_OPTIONS,
    build_one_period,
)

TRAVEL_OPTIONS = {
    "period": "individual",
    "target": "mode",
    "attacks": "choice",
    "nests": {"ground": [2, 3, 4]},
}
REFERENCE_FITS = EXTERNAL_DATA / "known_fits.json"


def assert_base_estimates(fit, scale=1):
    assert fit.ok
    assert_allclose(fit.coefficients.estimate["x"] * scale, 1, rtol=1e-6)
    assert_allclose(fit.gamma.estimate["ab"], 2, rtol=1e-6)


def test_fit_is_invariant_to_feature_units_and_disaggregation():
    base = nl.fit(
        build_one_period(), **ONE_PERIOD_OPTIONS | {"nests": {"ab": ["a", "b"], "singleton": ["c"]}}
    )
    assert (base.parameters, base.gamma.estimate["singleton"]) == (2, 1)
    choices = np.eye(3)[np.repeat([0, 1, 2], [9, 16, 5])]
    choice_table = pd.concat(
        [build_one_period(row, period=f"day {7 * k}") for k, row in enumerate(choices)],
        ignore_index=True,
    )
    choice_table = choice_table.sample(frac=1, random_state=0)
    x = build_one_period().x
    for table, scale in [
        (choice_table, 1),
        (build_one_period(x=x + 1000), 1),
        (build_one_period(x=x * 1e6), 1e6),
    ]:
        fit = nl.fit(table, **ONE_PERIOD_OPTIONS)
        assert_base_estimates(fit, scale)
        assert_allclose(fit.log_likelihood, -29.852291, atol=1e-6)
        assert_allclose(fit.coefficients * scale, base.coefficients, rtol=1e-5)
    predicted = base.predict(choice_table)
    pd.testing.assert_frame_equal(
        predicted[["period", "target"]], choice_table[["period", "target"]], check_dtype=False
    )
    assert_allclose(predicted.probability, choice_table.target.map({"a": 9, "b": 16, "c": 5}) / 30)


def test_unavailable_nests_and_unattacked_targets():
    second_period = pd.DataFrame(
        {"period": 2, "target": ["c", "d"], "x": np.log([1, 3]), "attacks": [2.5, 7.5]}
    )
    assert_base_estimates(
        nl.fit(pd.concat([build_one_period(), second_period]), **ONE_PERIOD_OPTIONS)
    )
    unattacked = pd.concat([build_one_period(), second_period[1:].assign(period=1, attacks=0)])
    fit = nl.fit(unattacked, **ONE_PERIOD_OPTIONS | {"constants": ["d"]})
    assert_base_estimates(fit)
    assert fit.coefficients.estimate["const:d"] == -np.inf
    assert "'d' was never attacked" in fit.summary()
    assert fit.predict(unattacked).probability.iloc[-1] == 0


@pytest.mark.parametrize(
    ("attacks", "bound"), [((18, 32, 1), "lower"), ((9, 16, 25), "upper"), ((9, 16, 125), "lower")]
)
def test_gamma_on_its_bound_is_reported(attacks, bound):
    fit = nl.fit(build_one_period(attacks), **ONE_PERIOD_OPTIONS)
    assert fit.ok
    assert fit.gamma.bound["ab"] == bound
    assert f"its {bound} bound" in fit.summary()
    assert ("no finite γ is best" in fit.summary()) == (bound == "upper")


def test_weakly_identified_parameters_are_noted():
    fit = nl.fit(build_one_period((9, 0, 5), x=[1, -200, 0]), **ONE_PERIOD_OPTIONS)
    assert "barely determine the gamma of 'ab'" in fit.summary()


def test_unbounded_gamma_below_one_is_flagged():
    fit = nl.fit(build_one_period((18, 32, 1)), **ONE_PERIOD_OPTIONS, gamma_bounds=None)
    assert_allclose([fit.gamma.inverse["ab"], fit.log_likelihood], [1.21534, -37.5929], rtol=1e-5)
    assert "RUM" in fit.summary()


def test_travel_mode_matches_biogeme():
    table = modechoice.load_pandas().data.eval("income = hinc")
    fit = nl.fit(table, **TRAVEL_OPTIONS, shared=["gc", "ttme"], per_target={"income": [1]})
    assert_allclose(fit.log_likelihood, -194.94394, atol=1e-4)
    assert_allclose(fit.coefficients.loc["gc"], [-0.0150637, 0.00332611, 0.00337320], rtol=1e-4)
    assert_allclose(
        fit.gamma.loc["ground"].iloc[:3].tolist(), [1.93393, 0.472405, 0.655887], rtol=1e-4
    )
    assert_allclose(
        fit.logit_test["p_value"], chi2.sf(2 * (199.12837 - 194.94394), 1) / 2, rtol=1e-3
    )


@pytest.mark.skipif(not REFERENCE_FITS.exists(), reason="Swissmetro is not distributed with nljax")
def test_swissmetro_matches_the_reference_fit():
    reference_fit = json.loads(REFERENCE_FITS.read_text())["swissmetro"]
    fit = nl.fit(
        REFERENCE_FITS.parent / reference_fit["csv"], **reference_fit["call"], cluster="person"
    )
    assert_allclose(fit.log_likelihood, reference_fit["log_likelihood"], atol=1e-5)
    kinds = {
        "stderr": "stderr",
        "robust_stderr": "robust_stderr",
        "clustered_stderr": "stderr_clustered_by_person",
    }
    for column, expected in {
        "estimate": reference_fit,
        **{k: reference_fit[v] for k, v in kinds.items()},
    }.items():
        assert_allclose(
            fit.coefficients[column], list(expected["coefficients"].values()), rtol=1e-4
        )
        assert_allclose(fit.gamma[column]["existing"], expected["gamma"]["existing"], rtol=1e-4)


def test_gammas_may_be_fixed_or_shared():
    free, shared, fixed = (
        nl.fit(ATTACKS, gamma=gamma, method="mle")
        for gamma in (None, {"air": "g", "rail": "g"}, {"air": 2})
    )
    assert shared.gamma.estimate["air"] == shared.gamma.estimate["rail"]
    assert fixed.gamma.estimate["air"] == 2
    assert free.parameters - 1 == shared.parameters == fixed.parameters
    assert free.log_likelihood > max(shared.log_likelihood, fixed.log_likelihood)


def test_ill_conditioned_fit_reaches_scipys_optimum():
    table = modechoice.load_pandas().data.eval("gc2 = gc**2 \n log_gc = log(gc) \n hinc2 = hinc**2")
    per_target = dict.fromkeys(["gc", "gc2"], True) | {
        name: [1, 2, 3] for name in ("ttme", "hinc", "hinc2", "log_gc")
    }
    fit = nl.fit(table, **TRAVEL_OPTIONS, per_target=per_target)
    assert (fit.ok, fit.parameters) == (True, 24)
    assert_allclose(fit.log_likelihood, -137.0456, atol=1e-3)


def test_fit_is_invariant_to_the_scale_of_weights():
    fit, scaled = (
        nl.fit(SURVEY.assign(weight=SURVEY.weight * scale), **SURVEY_OPTIONS, weights="weight")
        for scale in (1, 1e6)
    )
    cost = fit.coefficients.loc["cost"]
    assert_allclose([cost.estimate, cost.robust_stderr], [-1.12035, 0.22312], 1e-4)
    assert_allclose(scaled.coefficients, fit.coefficients, 1e-8)
    assert_allclose(scaled.logit_test["p_value"], fit.logit_test["p_value"])
    # With one γ, the corrected likelihood ratio is about the robust Wald statistic.
    mu = fit.gamma.loc["transit"]
    wald = ((1 - mu.inverse) / mu.inverse_robust_stderr) ** 2
    assert 0.4 < fit.logit_test["statistic"] / wald < 1.5


def test_offset_enters_the_fit_and_predictions():
    options = SURVEY_OPTIONS | {"shared": ["cost"], "offset": "log_size"}
    fit = nl.fit(table := pd.read_csv(AWKWARD / "survey_sizes.csv"), **options)
    assert_allclose([*fit.coefficients.estimate, fit.log_likelihood], [-0.84085, -139.719235], 1e-5)
    assert_allclose(table.attacks @ np.log(fit.predict(table).probability), fit.log_likelihood)


def test_categorical_feature_has_a_coefficient_per_level(tmp_path):
    table = pd.read_csv(AWKWARD / "survey_grades.csv")
    options = SURVEY_OPTIONS | {"shared": ["cost", "grade"]}
    labels = table.grade.map({1: "none", 2: "some", 3: "much"})
    ordered = pd.Categorical(labels, ["none", "some", "much"])
    for grade in (table.grade.astype("category"), table.grade.astype(str), ordered):
        fit = nl.fit(graded := table.assign(grade=grade), **options)
        assert_allclose(fit.coefficients.estimate[1:], [1.79336, 0.10284], 1e-4)
    graded.to_csv(path := tmp_path / "grades.csv")
    for fit in (nl.fit(path, **options), nl.fit(table, **options, categorical=["grade"])):
        assert_allclose(fit.log_likelihood, -147.872674)
    assert_allclose(table.attacks @ np.log(fit.predict(table).probability), -147.872674)
    with pytest.raises(ValueError, match="no level of 'grade' called '4'"):
        fit.predict(table.assign(grade=table.grade + 1))


@pytest.mark.parametrize("cost", [1e3, 1e9, 1e300])
def test_outlier_on_an_unchosen_row_is_not_reported_as_separation(cost):
    table = pd.read_csv(AWKWARD / "huge_cost.csv").astype({"cost": float}).replace(1e9, cost)
    fit = nl.fit(table, shared=["cost"], constants=False)
    assert_allclose([*fit.coefficients.estimate, fit.log_likelihood], [-np.log(3), -4.498681], 1e-6)


def test_nests_within_nests_are_fitted_and_saved(tmp_path, survey_fit):
    fit = nl.fit(SURVEY, **TREE_OPTIONS)
    assert_allclose(fit.log_likelihood, -155.487852)
    assert_allclose(fit.gamma.inverse[["motor", "transit"]], [0.8331, 0.4637], atol=1e-4)
    fit.save(tmp_path / "fit.json")
    loaded = nl.load(tmp_path / "fit.json")
    assert loaded.to_json() == fit.to_json()
    pd.testing.assert_frame_equal(loaded.covariance, fit.covariance)
    assert_allclose(SURVEY.attacks @ np.log(loaded.predict(SURVEY).probability), -155.487852)
    assert_allclose(
        nl.fit(SURVEY, **TREE_OPTIONS, gamma={"motor": 1}).coefficients,
        survey_fit.coefficients,
        1e-4,
    )


def test_gamma_is_bounded_below_by_its_parent():
    options = LOGIT_OPTIONS | {"nests": {"transit": ["bus", "car"], "motor": ["rail", "transit"]}}
    bounded, equal = (nl.fit(SURVEY, **options, gamma=gamma) for gamma in ({"transit": 1.01}, 1.01))
    assert bounded.gamma.bound["motor"] == "upper"
    assert_allclose(bounded.log_likelihood, equal.log_likelihood)
    bounded, free = (nl.fit(SURVEY, **options, gamma_bounds=bounds) for bounds in ((1, 100), None))
    assert bounded.gamma.bound["transit"] == "parent"
    assert bounded.gamma.estimate["transit"] == bounded.gamma.estimate["motor"] > 1
    assert free.log_likelihood > bounded.log_likelihood
    assert "below that of 'motor'" in free.summary()


def test_command_accepts_the_same_options(tmp_path):
    options = "--shared cost,time --constants none --nest transit=bus,rail --nest motor=car"
    options += " --nest motor=transit --period person --period task --json"
    output = CliRunner().invoke(app, ["fit", str(SURVEY_PATH), *options.split()]).stdout
    assert '"log_likelihood": -155.48785' in output
