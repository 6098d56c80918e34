"""Huge features in empty cells, against fits in which those cells are unavailable."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import nljax as nl


class Linear(nl.Attacker):
    weights: jax.Array

    def log_probs(self, features):
        return jax.nn.log_softmax(features @ self.weights)


RNG = np.random.default_rng(0)
FEATURES = RNG.random((30, 3, 2))
COUNTS = RNG.multinomial(3, special.softmax(FEATURES @ [-2, 1], 1))
EMPTY_CELLS = np.argwhere(COUNTS == 0)


def insert_outliers(outliers):
    features = FEATURES.copy()
    features[*EMPTY_CELLS[: len(outliers)].T, 0] = outliers
    return features


def build_table(features):
    table = pd.DataFrame(features.reshape(-1, 2), columns=["cost", "time"])
    return table.assign(period=np.arange(90) // 3, target=list("abc") * 30, attacks=COUNTS.ravel())


@pytest.mark.parametrize("outliers", [[1e5], [1e9], [1e300], [1e9, 1e15, 1e30], [1e9] * 20])
def test_arrays_and_tables_reach_the_maximum_past_outliers(outliers):
    features = insert_outliers(outliers)

    def compute_loss(weights):
        utility = np.where(features[..., 0] > 1, -np.inf, FEATURES @ weights)
        return -special.xlogy(COUNTS, special.softmax(utility, 1)).sum()

    expected = optimize.minimize(compute_loss, np.zeros(2)).x
    fit = nl.mle(COUNTS, features, Linear(np.zeros(2)))
    table_fit = nl.fit(build_table(features), shared=["cost", "time"], constants=False)
    np.testing.assert_allclose(fit.model.weights, expected, rtol=1e-4)
    np.testing.assert_allclose(table_fit.coefficients.estimate, expected, rtol=1e-4)
    np.testing.assert_allclose(table_fit.coefficients.stderr, fit.stderr.weights, rtol=1e-4)


def test_a_perfect_predictor_beside_an_outlier_still_has_no_maximum():
    features = insert_outliers([1e9])
    features[..., 1] = 0
    features[*EMPTY_CELLS[-5:].T, 1] = 1
    assert nl.mle(COUNTS, features, Linear(np.zeros(2))).status == nl.Status.NO_MAXIMUM
    with pytest.raises(ValueError, match="'time' can predict some choices perfectly"):
        nl.fit(build_table(features), shared=["cost", "time"], constants=False)


def test_an_outlier_in_a_per_target_feature_acts_like_a_missing_row():
    table, options = build_table(insert_outliers([1e12])), {"per_target": ["cost"], "shared": []}
    actual, expected = (nl.fit(rows, **options) for rows in (table, table[table.cost <= 1]))
    assert np.isfinite(actual.coefficients.estimate).all()  # assert_allclose accepts equal NaNs.
    np.testing.assert_allclose(actual.coefficients, expected.coefficients, rtol=1e-4)
