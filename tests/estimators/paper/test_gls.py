import chex
import jax
import numpy as np
import pytest

import nljax as nl
from benchmarks.common import to_reference_arguments
from nljax.estimators.paper.gls import fit_least_squares
from nljax.estimators.paper.observations import Observations
from tests.references import gls_reference
from tests.references import numpy_reference as reference

RUNS = 4000
SAMPLES = np.array([10**8, 10**9, 3 * 10**8, 10**7])


@pytest.fixture(scope="module", params=[True, False], ids=["known", "learned"])
def batch_fit(request):
    model, coverage = nl.examples.random_instance([3, 2, 4], coverages=4, seed=11)
    counts = np.random.default_rng(0).multinomial(SAMPLES, model.probs(coverage), (RUNS, 4))
    gamma = np.array(model.gamma) if request.param else None
    fit = nl.gls(counts, coverage, model.nests, gamma=gamma)
    return model.normalized(), coverage, counts, gamma, fit


def test_mse_attains_the_cramer_rao_bound_with_unequal_samples(batch_fit):
    model, coverage, _, gamma, fit = batch_fit
    bound = nl.cramer_rao(model, coverage, SAMPLES, known_gamma=gamma is not None)
    dense = reference.compute_cramer_rao(
        *to_reference_arguments(model, coverage), gamma is not None, SAMPLES
    )
    chex.assert_trees_all_close(tuple(bound), dense, rtol=1e-9)
    estimate, truth = jax.device_get((fit.model, model))
    for name, variance in bound._asdict().items():
        mse = ((getattr(estimate, name) - getattr(truth, name)) ** 2).mean(0)
        np.testing.assert_allclose(mse, variance, rtol=4 * np.sqrt(2 / RUNS))


def test_estimates_match_two_reference_implementations(batch_fit):
    model, coverage, counts, gamma, fit = batch_fit
    table, nests = np.array(coverage), model.nests.of_target
    estimate, stderr = jax.device_get((fit.model, fit.stderr))
    for expected in (
        reference.fit_gls(counts[0], table, nests, gamma),
        gls_reference.fit_gls(counts[:1], table, nests, gamma),
    ):
        assert (abs(estimate.w[0] - expected[0]) < 0.02 * stderr.w[0]).all()
        assert (abs(estimate.c[0] - expected[1]) <= 0.02 * stderr.c[0]).all()


def test_recovers_the_model_with_single_target_nests_collinear_targets_and_an_empty_row(uneven):
    model, table = uneven[0], np.random.default_rng(1).random((6, 9))
    table[:, [4, 6]] = table[:, [1]]
    fit = nl.gls(np.asarray(model.probs(table)) * np.c_[[1, 1, 0, 1, 1, 1]], table, model.nests)
    chex.assert_trees_all_close(fit.model, model, atol=1e-8)


@pytest.mark.optimized
def test_small_samples_give_estimates_within_bounds(paper):
    model, coverage = paper
    counts = np.random.default_rng(0).multinomial(20, model.probs(coverage), (RUNS, 3))
    fit = nl.gls(counts, coverage, model.nests)
    assert (counts == 0).any((1, 2)).mean() > 0.3
    ok = np.asarray(fit.ok)
    assert ok.mean() > 0.97
    assert np.asarray(fit.model.is_rum)[ok].all()
    np.testing.assert_array_equal(fit.on_bound, np.isin(fit.model.gamma, [1, 100]))


@pytest.mark.parametrize("estimator", [nl.closed_form, nl.gls])
def test_wald_intervals_have_nominal_coverage(uneven, estimator):
    model, coverage = uneven
    counts = np.random.default_rng(0).multinomial(10**8, model.probs(coverage), (RUNS, 3))
    interval = jax.device_get(estimator(counts, coverage, model.nests).interval())
    # The last c and the γ of the two one-target nests are fixed, so their intervals have no width.
    for (name, free_count), low, high in zip(
        {"w": 9, "c": 8, "gamma": 2}.items(), *interval, strict=True
    ):
        truth = np.asarray(getattr(model, name))
        hit_rate = ((low <= truth) & (truth <= high)).mean(0)[high[0] > low[0]]
        assert len(hit_rate) == free_count
        assert (abs(hit_rate - 0.95) < 0.02).all()


def test_the_summary_shows_a_weakly_identified_gamma_and_the_status(paper):
    model, coverage = paper
    counts = np.stack([1000 * np.asarray(model.probs(coverage)), np.zeros((3, 4))])
    fit = nl.gls(counts, coverage, model.nests)
    title, _, *rows = (line.split() for line in fit.summary().splitlines())
    assert " ".join(title) == "run 0: ok (1 of 2 runs ok)"
    assert (rows[7], rows[9][:2], rows[9][-1]) == (["c[3]", "0", "fixed"], ["gamma[1]", "2"], "100")
    assert fit.summary(1).startswith("run 1: singular")
    with pytest.raises(ValueError, match="no standard errors"):
        nl.Fit(model.w, model.c, model.gamma, model.nests).summary()


@pytest.mark.optimized
def test_rarely_converges_to_an_inferior_local_optimum(paper):
    model, coverage = paper
    counts = np.random.default_rng(0).multinomial(10**6, model.probs(coverage), (RUNS, 3))
    fit, optimum = (estimator(counts, coverage, model.nests) for estimator in (nl.gls, nl.mle))
    assert np.asarray(fit.on_bound).any(1).mean() > 0.1
    actual, expected = jax.device_get((fit.log_likelihood, optimum.log_likelihood))
    assert (actual > expected - 0.05).mean() > 0.995


def test_a_zero_share_fails_the_run_but_a_zero_count_does_not(paper):
    model, coverage = paper
    counts = np.round(40 * np.asarray(model.probs(coverage)))
    counts[0, 0] = 0
    shares = counts / counts.sum(1, keepdims=True)
    fit = nl.gls(np.stack([counts, shares]), coverage, model.nests)
    assert fit.status.tolist() == [nl.Status.OK, nl.Status.ZERO_COUNT]


def test_the_dense_solver_matches_elimination(monkeypatch):
    model, coverage = nl.examples.random_instance([3, 1, 4], coverages=40)
    counts = np.random.default_rng(0).multinomial(30, model.probs(coverage), (60, 40))
    counts[:, 0], counts[-1, 2:] = 0, 0

    def fit_batch():
        def fit_run(table):
            observations = Observations(table, coverage, model.nests, None)
            return fit_least_squares(observations, jax.numpy.array([0.01, 1]))

        return jax.device_get(jax.jit(jax.vmap(fit_run))(1.0 * counts))

    dense = fit_batch()
    monkeypatch.setattr("nljax.estimators.paper.gls.prefers_elimination", lambda *_: True)
    eliminated = fit_batch()
    assert dense.on_bound.any()
    assert dense.status.tolist() == eliminated.status.tolist() == [0] * 59 + [nl.Status.SINGULAR]
    for actual, expected in zip(*map(jax.tree.leaves, (dense, eliminated)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-8)


def test_memory_is_linear_in_the_coverage_count():
    model, coverage = nl.examples.random_instance([4, 4, 4], coverages=5000)
    fit = jax.jit(lambda n: nl.gls(n, coverage, model.nests, gamma=model.gamma).model.w)
    counts = 1e6 * np.asarray(model.probs(coverage))
    executable = fit.lower(counts).compile()
    np.testing.assert_allclose(executable(counts), model.w, rtol=1e-9)
    assert executable.memory_analysis().temp_size_in_bytes < 8 * 96 * coverage.size
