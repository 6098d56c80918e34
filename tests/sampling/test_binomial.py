import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ndtri
from scipy.stats import binom

from nljax.sampling import binomial
from nljax.sampling.binomial import SMALL_VARIANCE, compute_quantile, expand_quantile

DRAW_COUNT = 2**13
jitted_quantile = jax.jit(compute_quantile)


def assert_matches_scipy(u, n, p):
    actual = np.array(jitted_quantile(u, np.full(DRAW_COUNT, float(n)), np.array(float(p))))
    expected = binom.ppf(u, n, p)
    # n·p is rounded, which moves a few draws in 10⁵ by one count when it nears 10¹².
    assert (actual != expected).sum() <= (2 if n * p > 1e9 else 0)
    assert np.abs(actual - expected).max() <= 1


@pytest.mark.parametrize("n", [0, 1, 2, 33, 1000, 10**6, 10**9, 10**12])
@pytest.mark.parametrize("p", [0, 1e-13, 1e-11, 1e-8, 1e-5, 0.009, 0.3, 0.5])
@pytest.mark.optimized
def test_quantile_matches_scipy(n, p):
    rng = np.random.default_rng(n)
    tails = 2 ** -rng.uniform(1, 52, 100), 1 - 2 ** -rng.uniform(1, 30, 100)
    assert_matches_scipy(np.concatenate([*tails, rng.random(DRAW_COUNT - 200)]), n, p)


@given(st.floats(0, 5), st.floats(-7, np.log10(0.5)))
@pytest.mark.optimized
def test_quantile_is_exact_next_to_a_step_of_the_cdf(log_mean, log_p):
    p = min(10**log_p, 0.5)
    n, rng = round(10**log_mean / p), np.random.default_rng(0)
    # SciPy's cdf is off by 10⁻⁸ at n = 3·10⁸, so its probabilities are summed instead.
    steps = np.cumsum(binom.pmf(np.arange(min(n, 2 * n * p + 20)), n, p))
    k = rng.choice(np.flatnonzero(abs(steps - 0.5) < 0.4999), DRAW_COUNT)
    above = rng.integers(2, size=DRAW_COUNT)
    u = steps[k] + np.where(above, 1e-10, -1e-10)
    np.testing.assert_array_equal(
        jitted_quantile(u, np.full(DRAW_COUNT, float(n)), np.array(p)), k + above
    )


@pytest.mark.parametrize("variance", [*np.linspace(SMALL_VARIANCE, 30, 23), 50, 100, 300, 1000])
def test_the_expansions_error_bound_holds_at_every_step(variance):
    p = np.r_[1e-6, 1e-3, np.linspace(0.01, 0.5, 50)][:, None]
    n = np.ceil(variance / (p * (1 - p)))
    k = np.floor(n * p) + np.arange(-300, 300)
    below, above = binom.cdf(k - 1, n, p), binom.sf(k - 1, n, p)
    z = np.where(below < 0.5, ndtri(below), -ndtri(above))
    integer, remainder, error = jax.device_get(jax.jit(expand_quantile)(z, n + 0 * k, p))
    assert (np.abs(integer - k + remainder) < error)[np.abs(z) < 8.3].all()


def test_undecided_draws_of_an_odd_sized_array_take_few_iterations(monkeypatch):
    def record_iteration(u, *others, sum_from_tail=binomial._sum_from_tail):
        jax.debug.callback(lambda: iterations.append(len(u)))
        return sum_from_tail(u, *others)

    iterations, u = [], np.random.default_rng(0).random(199_999)
    monkeypatch.setattr(binomial, "_sum_from_tail", record_iteration)
    draws = jax.jit(
        lambda u: binomial._resolve_undecided(
            jnp.where(u < 0.001, -1.0, 0), u, 100 + 0 * u, jnp.array(0.3)
        )
    )(u)
    np.testing.assert_array_equal(np.asarray(draws)[u < 0.001], binom.ppf(u[u < 0.001], 100, 0.3))
    assert 0 < len(iterations) < 15 < 150 < (u < 0.001).sum()
