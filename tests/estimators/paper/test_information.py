import dataclasses

import jax
import numpy as np
import pytest
from scipy import optimize

import nljax as nl
from nljax.estimators.bounds import Box
from nljax.estimators.maximum import find_maximum
from nljax.estimators.paper.per_target import PerTargetProblem, prefers_elimination
from nljax.estimators.problem import Prior, Problem
from nljax.estimators.scoring import SCORING
from nljax.estimators.search import SearchSettings
from tests.references import numpy_reference as reference
from tests.references import scipy_reference

build_problem = jax.jit(PerTargetProblem.from_counts)


def build_problem_and_params(nests, coverage_count):
    rng = np.random.default_rng(0)
    counts = rng.integers(0, 50, (coverage_count, 9)).astype(float)
    problem = build_problem(counts, rng.random((coverage_count, 9)), nests)
    return problem, np.r_[rng.normal(size=22), 0, 1, 1.7, 1]


@pytest.mark.parametrize("coverage_count", [3, 6, 60])
def test_the_step_solves_the_autodiff_information_system(uneven, coverage_count):
    problem, params = build_problem_and_params(uneven[0].nests, coverage_count)
    assert prefers_elimination(coverage_count, problem.nests) == (coverage_count < 60)
    held, held_step = np.array([False, True, True, True]), np.array([9, 0, 0.2, 0])

    @jax.jit
    def compute_step_and_reference(params, held, held_step):
        linearization = problem.linearize(params)
        by_autodiff = Problem.compute_block_terms(problem, params, problem.counts, problem.periods)
        return (
            linearization.gradient,
            linearization.solve(-linearization.gradient, held, held_step),
            by_autodiff,
        )

    results = jax.device_get(compute_step_and_reference(params, held, held_step))
    gradient, step, (_, expected_gradient, information) = results
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-9)
    np.testing.assert_allclose((information @ step.direction)[:23], -gradient[:23], atol=1e-7)
    np.testing.assert_allclose(step.direction[23:], held_step[1:])
    covariance = np.linalg.pinv(information[:23, :23], rtol=1e-11)
    np.testing.assert_allclose(step.mu_variance, [covariance[22, 22], 0, 0, 0], rtol=1e-6)
    assert not step.singular


def test_the_hessian_and_score_outer_products_match_autodiff(uneven):
    problem, params = build_problem_and_params(uneven[0].nests, 6)
    actual, expected = (
        jax.jit(problem_class.compute_observed_terms)(
            problem, params, problem.counts, problem.periods
        )
        for problem_class in (PerTargetProblem, Problem)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_the_posterior_mode_matches_scipy(paper):
    nests, coverage = paper[0].nests, np.random.default_rng(0).random((5, 4))
    counts = np.random.default_rng(1).multinomial(3, [0.5, 0.3, 0.2, 0], 5).astype(float)
    mean, precision = np.r_[np.zeros(10), 0.6, 0.6], np.r_[np.ones(10), 25, 25]
    prior = Prior(*jax.device_put((mean, precision, np.zeros(12))))
    problem = dataclasses.replace(build_problem(counts, coverage, nests), prior=prior)
    settings = SearchSettings(SCORING, 200, 1, learn_mu=True)
    result = jax.jit(
        lambda: find_maximum(problem, Box.from_gamma(nests, None, (0.01, 1)), settings)
    )()
    coverage, membership = (
        np.array(problem.periods.coverage),
        reference.build_membership(nests.of_target),
    )
    data = counts, coverage, nests.of_target, membership, counts @ membership, 3, 0

    def compute_loss(theta):
        penalty = precision @ (theta - mean) ** 2 / 2
        return scipy_reference.compute_loss_and_gradient(theta, *data)[0] + penalty

    assert result.status == nl.Status.OK
    np.testing.assert_allclose(result.params, optimize.minimize(compute_loss, mean).x, atol=1e-3)
