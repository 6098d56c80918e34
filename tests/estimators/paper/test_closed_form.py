import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nljax as nl
from tests.references import numpy_reference as reference


@pytest.mark.parametrize("nests", [(2, 0, 2, 1, 0, 2, 3), (1, 0, 1), (0, 1, 2), (0, 0, 0)])
@given(seed=st.integers(0, 10**6), known_gamma=st.booleans())
def test_exact_probabilities_recover_the_model(nests, seed, known_gamma):
    instance, coverage = nl.examples.random_instance([len(nests)], seed=seed)
    gamma = np.random.default_rng(seed).uniform(0.5, 4, max(nests) + 1)
    model = nl.NestedLogit(instance.w, instance.c, gamma, nests)
    gamma_argument = gamma if known_gamma or len(gamma) == 1 else None
    fit = nl.closed_form(model.probs(coverage), coverage, nests, gamma=gamma_argument)
    assert fit.ok
    chex.assert_trees_all_close(fit.model, model.normalized(), atol=1e-8, rtol=0)


@pytest.mark.parametrize("known_gamma", [True, False])
def test_estimates_match_the_numpy_reference(known_gamma):
    model, coverage = nl.examples.random_instance([3, 2, 4])
    counts = np.random.default_rng(0).multinomial(10**5, model.probs(coverage), (2, 700, 3))
    gamma = np.array(model.gamma) if known_gamma else None
    actual = nl.closed_form(counts, coverage, model.nests, gamma=gamma).model
    expected_leaves = reference.fit_closed_form(
        counts.reshape(-1, 3, 9), np.array(coverage), model.nests.of_target, gamma
    )
    for leaf, expected in zip(jax.tree.leaves(actual), expected_leaves, strict=True):
        np.testing.assert_allclose(leaf.reshape(expected.shape), expected, rtol=1e-6, atol=1e-9)


@pytest.mark.optimized
def test_failed_runs_report_their_status_without_affecting_other_runs(paper):
    model, coverage = paper
    counts = np.tile(1000 * np.asarray(model.probs(coverage)), (6, 1, 1))
    counts[1, 2, 3], counts[2, 0, 0], counts[3] = 0, -1, 250
    counts[4, 1, 1] = np.nan
    counts[5] = [[10, 40, 30, 20], [12, 38, 35, 15], [17, 33, 21, 29]]  # The nests' odds are tied.
    fit = jax.jit(jax.vmap(nl.closed_form, (0, None, None)))(counts, coverage, model.nests)
    expected = ["OK", "ZERO_COUNT", "BAD_INPUT", "SINGULAR", "BAD_INPUT", "NOT_FINITE"]
    assert [nl.Status(status).name for status in fit.status.tolist()] == expected
    w = np.asarray(fit.model.w)
    np.testing.assert_allclose(w[0], model.w)
    assert np.isnan(w[1:]).all()
    smoothed = nl.closed_form(counts[1], coverage, model.nests, smoothing=0.5)
    assert smoothed.ok
    shifted = nl.closed_form(counts[1] + 0.5, coverage, model.nests)
    chex.assert_trees_all_close(smoothed.model, shifted.model)


def test_the_round_trip_jacobian_is_the_identity(paper):
    model, coverage = paper

    def recover_w(w):
        probs = nl.NestedLogit(w, model.c, model.gamma, model.nests).probs(coverage)
        return nl.closed_form(probs, coverage, model.nests).model.w

    np.testing.assert_allclose(jax.jit(jax.jacrev(recover_w))(model.w), np.eye(4), atol=1e-8)


@pytest.mark.parametrize(
    ("nests", "known_gamma"),
    [((2, 0, 2, 1, 0, 3, 3, 4, 4, 5), False), ((0, 1, 0, 1), True), ((0, 1, 2), True)],
)
def test_standard_errors_match_the_dense_jacobian(nests, known_gamma):
    instance, coverage = nl.examples.random_instance([len(nests)], seed=4)
    model = nl.NestedLogit(instance.w, instance.c, 1.7, nests)
    counts = np.random.default_rng(0).multinomial(10**7, model.probs(coverage)).astype(float)

    def fit_counts(counts):
        return nl.closed_form(
            counts, coverage, nests, gamma=1.7 if known_gamma else None, smoothing=0.5
        )

    jacobians = jax.tree.leaves(jax.jit(jax.jacfwd(lambda n: fit_counts(n).model))(counts))
    for stderr, jacobian in jax.device_get(
        list(zip(fit_counts(counts).stderr, jacobians, strict=True))
    ):
        expected = (jacobian**2 * (counts + 0.5)).sum((1, 2))
        np.testing.assert_allclose(stderr**2, expected, atol=1e-20)


@pytest.mark.parametrize("estimator", [nl.closed_form, nl.gls])
def test_a_fit_vmapped_over_coverages_has_standard_errors(paper, estimator):
    model, coverages = paper[0], np.multiply.outer([1, 2], np.asarray(paper[1]))
    counts = 1e8 * np.asarray(model.probs(coverages))
    mapped = jax.vmap(estimator, (0, 0, None))(counts, coverages, model.nests)
    single = estimator(counts[1], coverages[1], model.nests)
    np.testing.assert_allclose(mapped.stderr.w[1], single.stderr.w, rtol=1e-6)


def test_invalid_tracers_and_an_empty_smoothed_row_fail_the_run(paper):
    model, coverage = paper
    fit_counts = jax.jit(
        lambda n, coverage, gamma: nl.closed_form(
            n, coverage, model.nests, gamma=gamma, smoothing=0.5
        )
    )
    counts = np.ones((3, 4))
    assert fit_counts(counts, coverage, model.gamma).ok
    assert fit_counts(counts, coverage, -model.gamma).status == nl.Status.BAD_INPUT
    assert fit_counts(counts, 100 * coverage, model.gamma).status == nl.Status.BAD_INPUT
    assert (
        fit_counts(counts * [[1], [0], [1]], coverage, model.gamma).status == nl.Status.ZERO_COUNT
    )
