import jax
import numpy as np
import pytest

import nljax as nl
from tests.references import scipy_reference

RUNS = 200
SAMPLES = np.array([10**3, 10**6, 10**7, 10**10])


@pytest.fixture(scope="module")
def counts(paper):
    model, coverage = paper
    shape = len(SAMPLES), RUNS, 3
    rng, probs = np.random.default_rng(0), model.probs(coverage)
    return rng.multinomial(SAMPLES[:, None, None], probs, shape).astype(float)


@pytest.mark.parametrize("estimator", [nl.closed_form, nl.mle])  # gls shares mle's profile.
@pytest.mark.optimized
def test_intervals_cover_under_weak_identification_and_converge_to_wald(paper, counts, estimator):
    truth = jax.device_get(paper[0].normalized())
    fit = estimator(counts, paper[1], truth.nests)
    assert np.asarray(fit.ok).mean() > 0.99
    (low, high), stderr = jax.device_get((fit.interval(), fit.stderr))
    for name, lower, upper in zip(("w", "c", "gamma"), low, high, strict=True):
        value = getattr(truth, name)
        assert ((lower <= value) & (value <= upper)).mean(1).min() >= 0.92, name
    np.testing.assert_allclose((high.w - low.w)[-1], 2 * 1.959964 * stderr.w[-1], rtol=1e-6)


@pytest.mark.optimized
def test_gamma_limits_match_the_scipy_profile_likelihood(paper, counts):
    model, coverage = paper
    fit = nl.mle(counts, coverage, model.nests)
    limits = np.array([limit.gamma for limit in fit.interval()])[:, 2, :4, 0]
    coverage_table, nests = np.array(coverage), model.nests.of_target

    def minimize_loss(table, mu_bounds):
        starts = [[np.mean(mu_bounds), mu] for mu in (0.3, 0.5, 0.8)]
        return scipy_reference.fit_mle(
            table, coverage_table, nests, starts, [mu_bounds, (0.01, 1)], ftol=1e-15
        )

    loss_increases = [
        minimize_loss(counts[2, run], (1 / gamma,) * 2) - minimize_loss(counts[2, run], (0.01, 1))
        for (_, run), gamma in np.ndenumerate(limits)
        if 1 < gamma < 100
    ]
    assert len(loss_increases) >= 4
    np.testing.assert_allclose(loss_increases, 3.841 / 2, atol=0.25)


@pytest.mark.parametrize("estimator", [nl.closed_form, nl.gls, nl.mle])
@pytest.mark.optimized
def test_mutating_input_arrays_does_not_change_a_fit(paper, counts, estimator):
    # `expected` is a second fit, so that nothing is evaluated on `fit` before the mutation.
    expected = estimator(counts, paper[1], paper[0].nests)
    counts, coverage = counts.copy(), np.array(paper[1])
    fit = estimator(counts, coverage, paper[0].nests)
    counts *= 100
    coverage *= 2
    np.testing.assert_array_equal(fit.stderr.w, expected.stderr.w)
    np.testing.assert_array_equal(fit.log_likelihood, expected.log_likelihood)


def test_mutating_input_arrays_does_not_change_a_model_game_or_learner():
    # JAX aliases a NumPy buffer only if it is large and aligned.
    def allocate_aligned(*shape):
        raw = np.full(np.prod(shape) + 8, 0.5)
        return raw[-raw.ctypes.data % 64 // 8 :][: np.prod(shape)].reshape(shape)

    w, reward, features, strategy = (
        allocate_aligned(4096),
        allocate_aligned(1, 2, 2),
        allocate_aligned(2, 2, 2),
        allocate_aligned(1, 2),
    )
    model = nl.NestedLogit(w, w, 1, np.zeros(4096, int))
    fit = nl.Fit(w, w, [1], model.nests)
    game, learner = nl.dynamic.Game([reward], [], features), nl.dynamic.Fixed([strategy])
    for array in (w, reward, features, strategy):
        array *= 2
    for stored in (model.w, fit.model.w, game.reward[0], game.features, *learner.strategies):
        assert (np.asarray(stored) == 0.5).all()
