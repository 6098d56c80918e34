import functools
import itertools

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nljax.montecarlo.histograms import DenseHistograms, Histograms, Span
from nljax.montecarlo.moments import Moments
from nljax.montecarlo.partial_summaries import PartialSummary, append_partial, merge_partials
from nljax.montecarlo.summary import QUANTILE_LEVELS, Record, Summary


@jax.jit
def accumulate_chunks(chunks):
    dense, moments = DenseHistograms.make_empty(Span.make_empty(1)), Moments.make_empty(1)
    mask = jax.numpy.ones(8, bool)
    for values in chunks[:, None]:
        dense = dense.widen_span(values, mask).add_values(values, mask)
        moments = moments.merge_with(Moments.from_values(values, axis=1))
    return dense, moments


def summarize_block(values):
    dense, moments = jax.device_get(accumulate_chunks(values.reshape(2, 8)))
    parts = {"moments": moments, "fine": Histograms.from_dense(dense), "kept": values}
    return Summary.make_empty(Record())._replace(**parts)


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=6),
    st.sampled_from([0, 1, -3, 1e9]),
    st.sampled_from([1e-3, 1, 1e20]),
)
def test_merge_is_bitwise_independent_of_grouping_and_matches_numpy(groups, centre, spread):
    rng = np.random.default_rng(sum(groups))
    values = centre + spread * rng.standard_cauchy((sum(groups), 16))
    values[rng.random(values.shape) < 0.1] = np.nan
    blocks = [
        PartialSummary(0, 16 * i, 16 * i + 16, summarize_block(row)) for i, row in enumerate(values)
    ]
    ends = itertools.pairwise(np.cumsum([0, *groups]))
    tasks = [functools.reduce(append_partial, blocks[a:b], []) for a, b in ends]
    grouped = functools.reduce(append_partial, itertools.chain(*tasks), [])
    assert len(grouped) <= len(blocks).bit_length()
    summary = Summary.from_bytes(merge_partials(grouped).summary.to_bytes())
    sequential = merge_partials(functools.reduce(append_partial, blocks, []))
    assert summary.to_bytes() == sequential.summary.to_bytes()

    np.testing.assert_array_equal(summary.kept, values.ravel())
    np.testing.assert_allclose(summary.moments.mean, np.nanmean(values), rtol=1e-9)
    np.testing.assert_allclose(summary.moments.sd, np.nanstd(values, ddof=1), rtol=1e-4)
    expected = np.nanquantile(values, QUANTILE_LEVELS, method="inverted_cdf")
    error = abs(summary.fine.compute_quantiles(QUANTILE_LEVELS, interpolate=True)[0] - expected)
    assert (error <= abs(expected) / 32).all()
    if spread < 1e-6 * centre:
        assert (error < (np.nanmax(values) - np.nanmin(values)) / 2000).all()
