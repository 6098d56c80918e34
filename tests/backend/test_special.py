import jax
import numpy as np
import pytest
from scipy.special import erfinv, ndtri

from nljax._backend.special import erf_inv, normal_quantile


@pytest.mark.optimized
def test_normal_quantile_matches_scipy():
    rng = np.random.default_rng(0)
    u = np.r_[rng.random(10**5), 2 ** -rng.uniform(1, 53, 10**5)]
    error = np.abs(jax.jit(normal_quantile)(u) - ndtri(u))
    assert error[u > 1e-11].max() < 1e-14
    assert error.max() < 1e-10


def test_erf_inv_matches_scipy():
    x = np.r_[np.linspace(-1, 1, 10_001), 1e-200, 1 - np.geomspace(1e-10, 0.1), 1.5, np.nan]
    np.testing.assert_allclose(jax.jit(erf_inv)(x), erfinv(x), rtol=1e-13)
