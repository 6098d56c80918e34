import jax
import numpy as np
import pytest
from scipy.optimize import minimize

import nljax as nl
from nljax.estimators.pooling.hierarchy import ETA_DEVIATION, MEAN_ETA_PRIOR
from tests.references import pooled_reference as reference

KEY, RUNS = jax.random.key(0), 64


@pytest.fixture(scope="module")
def scarce_data():
    rng = np.random.default_rng(0)
    truth, coverage, counts, _ = reference.sample_scarce_log(rng, 150)
    probs = reference.compute_probs(**truth, x=coverage)
    batch_counts = rng.multinomial(counts.sum(1), probs, (RUNS, len(coverage)))
    batch_counts[-1] = 0
    return truth, coverage, batch_counts, nl.pooled(batch_counts, coverage, truth["nests"])


def test_estimate_is_scipys_mode_of_the_documented_posterior(scarce_data):
    truth, coverage, batch_counts, fit = scarce_data
    nests, counts, prior = truth["nests"], batch_counts[0], fit[0].evidence.mode.hyperparameters
    prior, mean_coverage = jax.device_get(prior), np.average(coverage, 0, counts.sum(1))
    eta_covariance = ETA_DEVIATION**2 * np.eye(5) + MEAN_ETA_PRIOR.deviation**2

    def build_attacker(params):
        z, alpha, (slope, b), k, eta = np.split(params, [30, 60, 62, 67])
        gamma = np.exp(eta)
        level = b * (mean_coverage - mean_coverage.mean()) - slope * mean_coverage
        c = k[nests] + alpha / gamma[nests] + level
        return slope + z / gamma[nests], c - c[-1], gamma

    def compute_loss(params):
        mean = np.r_[np.zeros(60), -2, np.zeros(6)]
        deviation = np.r_[prior.spreads[:2].repeat(30), prior.mean_slope_spread, 5, np.ones(5)]
        eta = params[67:] - prior.eta_mean
        penalty = (((params[:67] - mean) / deviation) ** 2).sum()
        penalty += eta @ np.linalg.solve(eta_covariance, eta)
        probs = reference.compute_probs(*build_attacker(params), nests, coverage)
        return penalty / 2 - (counts * np.log(probs)).sum() / prior.dispersion

    bounds = [(None, None)] * 67 + [(0, None)] * 5
    w, c, gamma = build_attacker(minimize(compute_loss, np.zeros(72), bounds=bounds).x)
    np.testing.assert_allclose(fit.model.w[0], w, atol=0.03)
    np.testing.assert_allclose(fit.model.c[0], c, atol=0.02)
    np.testing.assert_allclose(fit.model.gamma[0], gamma, rtol=0.02)
    assert 0.7 < prior.spreads[1] / reference.Pooled(counts, coverage, nests).fit().sd[-1] < 2


def test_scarce_data_give_estimates_and_calibrated_intervals(scarce_data):
    truth, _, batch_counts, fit = scarce_data
    assert (batch_counts.sum(1) == 0).any(1).mean() > 0.5
    assert fit.ok.all()
    np.testing.assert_allclose(fit.model.w[-1], -2)  # With no attacks, the prior's.
    low, high = fit.interval(0.9)
    for name in ("w", "gamma"):
        is_covered = (getattr(low, name) <= truth[name]) & (truth[name] <= getattr(high, name))
        assert 0.85 < is_covered.mean() < 0.995
    draws = fit.draws(KEY, 500)
    assert draws.batch == (500, RUNS)
    assert abs(((low.w <= draws.w) & (draws.w <= high.w)).mean() - 0.9) < 0.01


@pytest.mark.parametrize(
    ("attacks", "steepness", "is_logit"), [(1500, 3, False), (1500, 1, True), (10**6, 1, True)]
)
def test_intervals_cover_with_steep_slopes_and_at_gamma_one(attacks, steepness, is_logit):
    rng, covered = np.random.default_rng(attacks + steepness), []
    for _ in range(40):
        truth, coverage, counts, _ = reference.sample_scarce_log(rng, attacks)
        truth |= {"w": steepness * truth["w"], "gamma": truth["gamma"] ** (not is_logit)}
        counts = rng.multinomial(counts.sum(1), reference.compute_probs(**truth, x=coverage))
        low, high = nl.pooled(counts, coverage, truth["nests"]).interval(0.9)
        covered.append((np.array(low.w) <= truth["w"]) & (truth["w"] <= np.array(high.w)))
    assert 0.83 < np.mean(covered) < 0.95  # The standard error is about 0.015.


def test_posterior_converges_to_the_likelihood():
    model, coverage = nl.examples.random_instance([1, 2, 4], seed=1)
    model = nl.NestedLogit(model.w, model.c, 2.0, model.nests)
    counts = nl.sample(KEY, model, coverage, 10**9)
    pooled, mle = (estimator(counts, coverage, model.nests) for estimator in (nl.pooled, nl.mle))
    for actual, expected in zip(pooled.stderr, mle.stderr, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0.1, atol=1e-15)
    draws = pooled.draws(jax.random.key(1), 2048)
    deviance = 2 * (mle.log_likelihood - nl.log_likelihood(draws, counts, coverage)).mean()
    assert 14 < deviance < 16  # Chi-squared with 15 degrees of freedom.


def test_intervals_cover_every_slope_of_a_small_logit():
    instance = nl.examples.random_instance([1, 2, 4], seed=1)
    options = {"runs": 300, "estimators": ["pooled"], "gamma_grid": [1], "measures": ["covered"]}
    assert nl.study(*instance, [3000, 3 * 10**6], **options).covered_w.min() > 0.88


def test_mse_matches_mle_on_large_samples(paper):
    model, coverage = paper
    samples = np.array([10**6, 10**9, 10**12])[:, None, None]
    counts = np.random.default_rng(0).multinomial(samples, model.probs(coverage), (3, RUNS, 3))
    for batch in counts.astype(float):  # The shape and dtype of test_mle.py, to share its program.
        fits = [estimator(batch, coverage, model.nests) for estimator in (nl.pooled, nl.mle)]
        assert fits[0].ok.all()
        pooled_mse, mle_mse = (np.mean(np.subtract(fit.model.w, model.w) ** 2) for fit in fits)
        assert pooled_mse < 1.1 * mle_mse


def test_study_succeeds_with_one_coverage_and_a_known_gamma(paper):
    model, coverage = paper
    result = nl.study(model, coverage[:1], 5, runs=10, estimators=["pooled"], known_gamma=True)
    assert result.failed.item() == 0
    assert np.isfinite(result.mse.sel(parameter="w")).all()


def test_gradients_and_draws_from_unpooled_fits_are_rejected(paper):
    model, coverage = paper
    with pytest.raises(ValueError, match="pooled cannot be differentiated"):
        jax.grad(lambda n: nl.pooled(n, coverage, model.nests).model.w.sum())(np.ones((3, 4)))
    with pytest.raises(ValueError, match=r"Only a fit by nljax\.pooled has draws"):
        nl.closed_form(model.probs(coverage), coverage, model.nests).draws(KEY)
