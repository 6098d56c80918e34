import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nljax.montecarlo.sorted_keys import SortedKeys, encode_values
from nljax.montecarlo.summary import QUANTILE_LEVELS

jit_encode_values = jax.jit(encode_values, static_argnums=2)


@given(st.integers(1, 70), st.sampled_from([0, -3, 1e9]), st.sampled_from([0, 1e-3, 1e20]))
def test_sorted_keys_give_the_quantiles_of_numpy_and_of_their_histograms(runs, centre, spread):
    rng = np.random.default_rng(runs)
    values = centre + spread * rng.standard_cauchy((6, 70))
    values[rng.random(values.shape) < np.linspace(0, 1, 6)[:, None]] = np.nan
    for dtype in (np.int16, np.int64):
        keys = np.asarray(jit_encode_values(values, np.ones(70, bool), np.dtype(dtype)))
        keys = SortedKeys.from_unsorted(keys[:, :runs].reshape(3, 2, runs))
        actual = keys.compute_quantiles(QUANTILE_LEVELS)
        stored = [
            x.compute_quantiles(QUANTILE_LEVELS, dtype == np.int64) for x in keys.build_histograms()
        ]
        np.testing.assert_array_equal(actual, stored)
        for row, quantiles in zip(values[:, :runs], actual.reshape(6, -1), strict=True):
            finite = row[~np.isnan(row)]
            expected = (
                np.quantile(finite, QUANTILE_LEVELS, method="inverted_cdf")
                if len(finite)
                else np.nan
            )
            np.testing.assert_allclose(quantiles, expected, rtol=1 / 32)
