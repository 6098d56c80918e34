import chex
import jax
import numpy as np
import optax
import pytest

import nljax as nl
from tests.references import scipy_reference

RUNS = 64


def sample_counts(model, coverage, samples):
    probs = np.array(model.probs(coverage))
    return np.random.default_rng(0).multinomial(samples, probs, (RUNS, len(probs))).astype(float)


def compute_deviances(counts, coverage, fit):
    model, coverage = jax.device_get((fit.model, coverage))
    runs, nests = zip(counts, model.w, model.c, model.gamma, strict=True), model.nests.of_target
    return np.array(
        [scipy_reference.compute_deviance(n, coverage, *params, nests) for n, *params in runs]
    )


def assert_same_estimates(fit, expected, atol):
    assert np.all(np.asarray(fit.ok))
    models = jax.device_get((fit.model, expected.model))
    chex.assert_trees_all_close(*((m.w, m.c, 1 / m.gamma) for m in models), atol=atol, rtol=atol)


@pytest.mark.parametrize("samples", [10**3, 10**5, 10**7, 10**9, 10**12])
@pytest.mark.optimized
def test_unbounded_mle_equals_closed_form_on_the_papers_instance(paper, samples):
    data = sample_counts(*paper, samples), paper[1], paper[0].nests
    assert_same_estimates(nl.mle(*data, gamma_bounds=None), nl.closed_form(*data), 1e-6)


def test_unbounded_mle_equals_closed_form_from_a_neutral_start(paper):
    neutral = nl.NestedLogit(np.zeros(4), np.zeros(4), 1, paper[0].nests)
    for samples, starts in ((10**3, 2), (10**7, 1), (10**9, 1)):
        data = sample_counts(*paper, samples), paper[1], paper[0].nests
        fit = nl.mle(*data, gamma_bounds=None, start=neutral, starts=starts)
        assert_same_estimates(fit, nl.closed_form(*data), 1e-6)


@pytest.mark.parametrize("samples", [100, 10**4])
@pytest.mark.optimized
def test_bounded_mle_matches_scipys_likelihood_and_flags_active_bounds(paper, samples):
    model, coverage = paper
    counts = sample_counts(*paper, samples)
    fit = nl.mle(counts, coverage, model.nests)
    arguments = np.array(coverage), model.nests.of_target, [[0.5, 0.5], [1, 1]]
    expected = [scipy_reference.fit_mle(run_counts, *arguments) for run_counts in counts[:20]]
    assert fit.ok.all()
    assert np.mean(compute_deviances(counts, coverage, fit)[:20] < np.add(expected, 1e-6)) >= 0.95
    assert ((fit.model.gamma >= 1) & (fit.model.gamma <= 100)).all()
    assert fit.on_bound.any()
    np.testing.assert_array_equal(fit.on_bound, np.isin(fit.model.gamma, [1, 100]))


@pytest.mark.parametrize("known_gamma", [True, False])
def test_exact_probabilities_recover_the_model_with_uneven_nests(uneven, known_gamma):
    model, coverage = uneven[0], np.random.default_rng(0).random((5, 9))
    gamma = model.gamma if known_gamma else None
    fit = jax.jit(nl.mle)(model.probs(coverage), coverage, model.nests, gamma=gamma)
    assert fit.ok
    chex.assert_trees_all_close(fit.model, model, atol=1e-8)


@pytest.mark.optimized
def test_status_is_ok_only_at_a_finite_converged_maximum(paper):
    model, coverage = paper
    counts = sample_counts(*paper, 1000)
    counts[0, 0, 0] = 0  # Its coverage lies between the other two, so a maximum remains.
    counts[1, :, 2] = 0
    counts[2, 1, 3] = counts[2, 0, 3] = 0  # Attacked at its highest coverage alone.
    counts[3] = 250
    fit = nl.mle(counts, coverage, model.nests)
    expected = ["OK", "NO_MAXIMUM", "NO_MAXIMUM", "SINGULAR", "OK"]
    assert [nl.Status(status).name for status in fit.status[:5].tolist()] == expected
    assert np.isnan(fit.model.w[1:4]).all()
    truncated = nl.mle(sample_counts(*paper, 1000), coverage, model.nests, max_steps=3)
    assert (truncated.status == nl.Status.NOT_CONVERGED).all()


def test_lbfgs_optimizer_matches_fisher_scoring(paper):
    data = sample_counts(*paper, 10**8), paper[1], paper[0].nests
    bounds = (1, 1.95)
    fit = nl.mle(*data, gamma_bounds=bounds, optimizer=optax.lbfgs(), starts=1)
    assert fit.on_bound.any()
    assert_same_estimates(fit, nl.mle(*data, gamma_bounds=bounds), 1e-4)


def test_mle_lbfgs_matches_mle_and_reports_nonconvergence(paper):
    data, options = (
        (sample_counts(*paper, 10**8), paper[1], paper[0].nests),
        {"gamma_bounds": (1, 1.95)},
    )
    fit, expected = nl.mle_lbfgs(*data, **options), nl.mle(*data, **options)
    assert_same_estimates(fit, expected, 1e-4)
    assert fit.on_bound.any()
    np.testing.assert_array_equal(fit.on_bound, expected.on_bound)
    assert (nl.mle_lbfgs(*data, max_steps=3).status == nl.Status.NOT_CONVERGED).all()
    assert_same_estimates(nl.mle_lbfgs(*data, gamma_bounds=None), nl.closed_form(*data), 1e-4)


def test_tiny_learning_rate_is_not_reported_as_convergence(paper):
    data = sample_counts(*paper, 10**4), paper[1], paper[0].nests
    fit = nl.mle(*data, gamma=paper[0].gamma, optimizer=optax.sgd(1e-14), max_steps=20)
    assert (fit.status == nl.Status.NOT_CONVERGED).all()


def test_mle_composes_with_vmap_over_coverages(paper):
    model, coverage = paper
    coverages = np.array([coverage, coverage])
    coverages[1, :, 1] = 0.5

    def fit_exact(coverage):
        return nl.mle(1e6 * model.probs(coverage), coverage, model.nests, gamma=model.gamma)

    fit = jax.jit(jax.vmap(fit_exact))(coverages)
    assert fit.status.tolist() == [nl.Status.OK, nl.Status.SINGULAR]
    np.testing.assert_allclose(fit.model.w[0], model.w)


@pytest.mark.parametrize("bounds", [(2, 1), (0, 5), 3])
def test_invalid_gamma_bounds_are_rejected(paper, bounds):
    with pytest.raises(ValueError, match="gamma_bounds must be"):
        nl.mle(np.ones((3, 4)), paper[1], paper[0].nests, gamma_bounds=bounds)


def test_mle_converges_along_a_curved_valley_with_an_empty_cell(paper):
    model, coverage = paper
    counts = sample_counts(nl.NestedLogit(model.w, model.c, 16, model.nests), coverage, 10**7)
    counts[0] = [
        [27, 5498324, 4499441, 2208],
        [0, 4997341, 5002325, 334],
        [8516, 5240370, 4693465, 57649],
    ]
    counts[1:, 1, 0] = 0
    fit = nl.mle(counts, coverage, model.nests)
    assert fit.ok.all()
    np.testing.assert_allclose(fit.model.gamma[0], [1, 15.41], atol=0.01)


@pytest.mark.optimized
def test_saturated_fit_converges_despite_rounding(paper):
    counts = [
        [136055, 419625, 320161, 124159],
        [103319, 401686, 380647, 114348],
        [191870, 348904, 291376, 167850],
    ]
    data = np.tile(np.array(counts, float), (RUNS, 1, 1)), paper[1], paper[0].nests
    assert_same_estimates(nl.mle(*data, gamma_bounds=None), nl.closed_form(*data), 1e-3)


def test_mle_converges_on_a_huge_sample_with_misspecified_nests():
    model, coverage = nl.examples.random_instance([3, 3], seed=1)
    counts = sample_counts(model, coverage, 10**12)
    fit = nl.mle(counts, coverage, [0, 1, 0, 1, 0, 1])
    assert fit.ok.all()
    assert (compute_deviances(counts, coverage, fit) > 10**6).all()
