"""A `TableFit`'s covariance, predictions and storage."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import nljax as nl
from tests.tables.samples import ATTACKS, ROOT, SURVEY


def test_covariance_gives_the_delta_method_stderr_of_a_ratio(survey_fit):
    assert_allclose(survey_fit.log_likelihood, -155.902593, atol=1e-6)
    cost, time = survey_fit.coefficients.estimate
    gradient = pd.Series({"cost": -time / cost**2, "time": 1 / cost, "gamma:transit": 0})
    assert_allclose(
        [time / cost, (gradient @ survey_fit.covariance @ gradient) ** 0.5],
        [0.51115, 0.10156],
        1e-4,
    )
    assert_allclose(np.diag(survey_fit.covariance)[-1] ** 0.5, survey_fit.gamma.stderr["transit"])


def test_loaded_fit_gives_predictions_and_elasticities(tmp_path):
    fit, log = nl.fit(ATTACKS), pd.read_csv(ATTACKS)
    assert (abs(fit.gamma.estimate - [2.5, 1.8, 1]) < 3 * fit.gamma.stderr).sum() == 2
    fit.save(tmp_path / "fit.json")
    loaded = nl.load(tmp_path / "fit.json")
    assert loaded.to_json() == fit.to_json()
    with pytest.raises(ValueError, match="exists already"):
        fit.save(tmp_path / "fit.json")
    coverage = log.pivot(index="period", columns="target", values="coverage")[
        fit.targets
    ].to_numpy()
    predicted = loaded.predict(ATTACKS).pivot(
        index="period", columns="target", values="probability"
    )
    assert_allclose(
        predicted.loc[list(map(str, range(1, 25))), fit.targets], loaded.model.probs(coverage)
    )
    before, after = (
        loaded.model.probs(coverage * [0.99, 1, 1, 1, 1, 1] * [k, 1, 1, 1, 1, 1]).sum(0)
        for k in (1, 1.0001)
    )
    reduced = log.assign(coverage=log.coverage * np.where(log.target == fit.targets[0], 0.99, 1))
    assert_allclose(loaded.elasticities(reduced).iloc[0], 1e4 * (after / before - 1), rtol=1e-3)
    assert_allclose(fit.calibration.eval("observed * chances").sum(), log.attacks.sum())


def test_predictions_keep_the_frame_index(survey_fit):
    expected = survey_fit.predict(SURVEY)
    for index in (["period", "target"], ["person"]):
        frame = SURVEY.assign(expected=expected.probability).set_index(index).sort_values("cost")
        frame["p"] = survey_fit.predict(frame).probability
        assert_allclose(frame.p, frame.expected)
    assert_allclose(expected.utility, SURVEY[["cost", "time"]] @ survey_fit.coefficients.estimate)
    bus, car, rail, walk = expected.utility.to_numpy().reshape(-1, 4).T
    mu = survey_fit.gamma.inverse["transit"]
    transit = mu * logsumexp([bus / mu, rail / mu], 0)
    assert_allclose(expected.logsum[::4], logsumexp([transit, car, walk], 0))


def test_new_target_is_predicted_in_a_singleton_or_named_nest(survey_fit):
    trip = pd.DataFrame({"period": 1, "target": ["bus", "tram", "walk"], "cost": 1, "time": 1})
    assert_allclose(survey_fit.predict(trip).probability, 1 / 3)
    transit = 2 ** survey_fit.gamma.inverse["transit"]
    joined = survey_fit.predict(trip.assign(nest=["transit", "Transit", "NA"]))
    assert_allclose(joined.probability, np.array([transit / 2, transit / 2, 1]) / (transit + 1))
    with pytest.raises(ValueError, match="no nest 'transt'"):
        survey_fit.predict(trip.assign(nest="transt"))
    with pytest.raises(ValueError, match="no target 'tram'"):
        nl.load(ROOT / "tests" / "kept" / "fit_1.json").predict(trip[1:2].assign(coverage=0))
