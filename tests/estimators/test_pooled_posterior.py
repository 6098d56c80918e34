import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nljax as nl
from nljax.estimators.pooling import draws as pooled_draws
from nljax.estimators.pooling.hierarchy import Hierarchy, Periods
from nljax.estimators.pooling.hyperparameters import RoundState
from nljax.estimators.pooling.posterior import Posterior
from nljax.estimators.pooling.precision import prefers_elimination
from nljax.estimators.problem import Problem

KEY = jax.random.key(0)


def build_posterior(log_detection=None):
    """With features, drift, closed targets, singleton nests, and a known γ below 1."""
    rng, nests = np.random.default_rng(0), nl.Nests.of([0, 1, 2, 0, 1, 2, 0, 0, 0, 3, 4, 0])
    counts = rng.poisson(3, (4, 12)) * (rng.random((4, 12)) < 0.7) * np.c_[[1, 1, 0, 1.0]]
    available = (counts > 0) | (rng.random((4, 12)) < 0.5)
    features, drift_basis = rng.normal(size=(4, 2, 12)), rng.normal(size=(4, 2))
    periods = Periods(rng.random((4, 12)), features, available, drift_basis, log_detection)
    periods = jax.tree.map(jnp.asarray, periods)
    counts, known_gamma = jnp.array(counts), np.array([np.nan, 0.6, np.nan, 1, 1])
    hierarchy = Hierarchy.from_counts(
        counts, periods, nests, known_gamma, forecast_basis=[0.3, -1.0]
    )
    hyperparameters = RoundState.from_counts(counts, periods, hierarchy).proposed
    params = 0.3 * jnp.array(rng.normal(size=4 * 12 + 4 + 2 * 4))
    return Posterior.from_hyperparameters(counts, periods, hierarchy, hyperparameters), params


@pytest.mark.parametrize("by_elimination", [False, True])
def test_solver_and_draws_match_the_autodiff_precision(monkeypatch, by_elimination):
    @jax.jit
    def compute_actual_and_expected():
        posterior, params = build_posterior()
        prior, arguments = posterior.get_prior(), (posterior.counts, posterior.periods)
        _, gradient, information = Problem.compute_block_terms(posterior, params, *arguments)
        expected = gradient, information + jax.hessian(prior.compute_loss)(params)
        expansion = posterior.expand_loss(params)
        precision = expansion.factor_precision(False)
        sample_params = pooled_draws.build_param_sampler(posterior, params, precision)
        draws = jax.vmap(sample_params)(jax.random.split(KEY, 6000))
        actual = expansion.gradient - prior.compute_gradient(params)
        return expected, actual, precision.solve(gradient), precision.compute_variances(), draws

    monkeypatch.setattr(
        "nljax.estimators.pooling.posterior.prefers_elimination", lambda *_: by_elimination
    )
    (gradient, matrix), actual, step, variances, draws = compute_actual_and_expected()
    np.testing.assert_allclose(actual, gradient, atol=1e-10)
    np.testing.assert_allclose(matrix @ step, gradient, atol=1e-9)
    np.testing.assert_allclose(variances, np.linalg.inv(matrix).diagonal(), rtol=1e-9)
    whitened = np.array(draws) @ np.linalg.cholesky(matrix)
    assert abs(np.cov(whitened.T) - np.eye(len(matrix))).max() < 0.08


def test_elimination_is_preferred_for_many_targets_but_not_many_periods():
    assert prefers_elimination(24, nl.Nests.of(np.arange(10_000) % 100), 2)
    assert not prefers_elimination(10_000, nl.Nests.of(np.arange(12) % 3), 2)


def test_gradient_is_exact_when_some_attacks_are_not_recorded():
    @jax.jit
    def compute_actual_and_expected():
        posterior, params = build_posterior(-np.random.default_rng(1).random((4, 12)))
        return posterior.expand_loss(params).gradient, jax.grad(posterior.compute_loss)(params)

    np.testing.assert_allclose(*compute_actual_and_expected(), atol=1e-10)


@pytest.mark.parametrize("by_elimination", [False, True])
def test_explicit_and_implicit_samplers_give_the_same_distribution(monkeypatch, by_elimination):
    monkeypatch.setattr(
        "nljax.estimators.pooling.posterior.prefers_elimination", lambda *_: by_elimination
    )

    def sample_slopes():
        posterior, params = build_posterior()
        expansion = posterior.expand_loss(params)
        arguments = params, expansion, expansion.factor_precision(False), 20_000
        return pooled_draws.sample_coefficients(KEY, posterior, *arguments).w

    explicit = np.array(jax.jit(lambda: sample_slopes())())
    monkeypatch.setattr(pooled_draws, "_MAX_EXPLICIT_SIZE", 0)
    implicit = np.array(jax.jit(lambda: sample_slopes())())
    np.testing.assert_allclose(explicit.mean(0), implicit.mean(0), atol=0.02)
    np.testing.assert_allclose(explicit.std(0), implicit.std(0), rtol=0.04)
    np.testing.assert_allclose(np.corrcoef(explicit.T), np.corrcoef(implicit.T), atol=0.05)
