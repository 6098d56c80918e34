"""A table and the same counts as arrays give the same maximum-likelihood fit."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import nljax as nl
from benchmarks.common import build_synthetic_log, build_table
from tests.references import numpy_reference as reference

NESTS = np.array([0, 0, 1, 1, 1])
COVERAGE, TWO_MAXIMA_COUNTS = (
    pd.read_csv(Path(__file__).with_name("two_maxima.csv"))[column].to_numpy().reshape(10, 5)
    for column in ("coverage", "attacks")
)


def fit_table_and_arrays(counts, **options):
    table_fit = nl.fit(build_table(counts, COVERAGE, NESTS), method="mle", **options)
    return table_fit, nl.mle(counts, COVERAGE, NESTS, **options)


def assert_same_fit(table_fit, array_fit):
    assert table_fit.ok
    assert array_fit.ok
    np.testing.assert_allclose(table_fit.log_likelihood, array_fit.log_likelihood, atol=1e-7)
    np.testing.assert_allclose(table_fit.gamma.inverse, 1 / array_fit.model.gamma, atol=1e-6)
    np.testing.assert_allclose(
        table_fit.utility.T, [array_fit.model.w, array_fit.model.c], atol=1e-5
    )
    assert (table_fit.gamma.bound != "").tolist() == array_fit.on_bound.tolist()


def compute_expected_counts(gamma):
    w, c = np.array([-2, -1, -3, -1.5, -2]), np.array([0.3, 0, 0.5, -0.2, 0])
    return 200 * reference.compute_probs(COVERAGE, w, c, np.array(gamma), NESTS)


def test_both_reach_the_higher_of_two_maxima():
    table_fit, array_fit = fit_table_and_arrays(TWO_MAXIMA_COUNTS)
    assert_same_fit(table_fit, array_fit)
    np.testing.assert_allclose(table_fit.log_likelihood, -28.902319, atol=1e-6)


def test_unbounded_gamma_may_be_negative_in_both():
    table_fit, array_fit = fit_table_and_arrays(
        compute_expected_counts([-3, 0.5]), gamma_bounds=None
    )
    assert_same_fit(table_fit, array_fit)
    np.testing.assert_allclose(table_fit.gamma.estimate, [-3, 0.5], rtol=1e-6)
    with pytest.raises(ValueError, match=r"gamma .* is negative"):
        table_fit.model  # noqa: B018


def test_gamma_on_its_bound_counts_as_free_in_both():
    table_fit, array_fit = fit_table_and_arrays(compute_expected_counts([0.99, 2]))
    assert_same_fit(table_fit, array_fit)
    assert array_fit.on_bound.tolist() == [True, False]
    # The counts are nearly as expected, so the Hessian is nearly the information.
    np.testing.assert_allclose(table_fit.gamma.stderr, array_fit.stderr.gamma, rtol=0.02)
    np.testing.assert_allclose(table_fit.coefficients.stderr[:5], array_fit.stderr.w, rtol=0.02)
    known_gamma_fit = nl.mle(
        compute_expected_counts([0.99, 2]), COVERAGE, NESTS, gamma=array_fit.model.gamma
    )
    assert array_fit.stderr.w[0] > 1.1 * known_gamma_fit.stderr.w[0]


def test_unattacked_target_has_no_maximum_in_either():
    counts = compute_expected_counts([1.5, 2]) * [1, 1, 0, 1, 1]
    table_fit, array_fit = fit_table_and_arrays(counts)
    assert array_fit.status == nl.Status.NO_MAXIMUM
    assert "'2' was never attacked, so the likelihood has no maximum" in table_fit.summary()
    subset_fit = nl.mle(counts[:, [0, 1, 3, 4]], COVERAGE[:, [0, 1, 3, 4]], [0, 0, 1, 1])
    np.testing.assert_allclose(table_fit.utility.coverage.drop("2"), subset_fit.model.w, atol=1e-5)


@pytest.mark.parametrize("shared", [False, True], ids=["per target", "shared"])
def test_chunked_fit_matches_scipy_and_numerical_derivatives(shared, monkeypatch):
    monkeypatch.setattr("nljax._backend.chunks.get_cache_size", lambda: 4000)
    model, coverage, counts, frame = build_synthetic_log([2, 3], periods=301, attacks=30)
    frame["person"] = frame.period // 7
    fit = nl.fit(
        frame, cluster="person", gamma_bounds=None, shared=["coverage"] if shared else None
    )
    reported = pd.concat([fit.coefficients, fit.gamma])

    def compute_log_probs(theta):
        w, c, gamma = theta[:-6], np.r_[theta[-6:-2], 0], theta[-2:]
        return np.log(reference.compute_probs(coverage, w, c, gamma, model.nests.of_target)).ravel()

    def compute_loss(theta):
        return -counts.ravel() @ compute_log_probs(theta)

    estimate = reported.estimate.to_numpy()
    optimum = optimize.minimize(compute_loss, np.r_[np.zeros(len(estimate) - 2), 1, 1])
    np.testing.assert_allclose(fit.log_likelihood, -optimum.fun, atol=1e-5)
    inverse_hessian = np.linalg.inv(approx_hess(estimate, compute_loss))
    scores = approx_fprime(estimate, compute_log_probs, centered=True) @ inverse_hessian
    by_person = pd.DataFrame(counts.reshape(-1, 1) * scores).groupby(frame.person).sum()
    for kind, variance in {
        "stderr": inverse_hessian.diagonal(),
        "robust_stderr": counts.ravel() @ scores**2,
        "clustered_stderr": (by_person**2).sum(),
    }.items():
        np.testing.assert_allclose(reported[kind], np.sqrt(variance), rtol=1e-4)
