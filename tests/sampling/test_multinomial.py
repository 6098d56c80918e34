import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, stats

import nljax as nl
from nljax.sampling.multinomial import compute_branch_probs, draw_counts
from nljax.sampling.uniform import sample_uniform

KEY, RUN_COUNT = jax.random.key(0), 20_000


jitted_draw_counts = jax.jit(jax.vmap(draw_counts, (None, None, None, 0), out_axes=-1))


@pytest.mark.parametrize(("rare", "n"), [(0.2, 50), (1e-12, 10**12), (1e-7, 10**9)])
def test_rare_target_count_matches_scipy_quantile(rare, n):
    stream, runs = jnp.uint64(7), jnp.arange(4096)
    branches = compute_branch_probs(jnp.array([[1 - rare], [rare]]))
    counts = jitted_draw_counts(stream, branches, jnp.array([n]), runs)
    expected = stats.binom.ppf(sample_uniform(stream, 2 * runs + 1), n, rare)
    np.testing.assert_array_equal(counts[:, 0], [n - expected, expected])


@pytest.mark.optimized
def test_counts_follow_the_multinomial_distribution(paper):
    model, coverage = paper
    counts = np.array(nl.sample(KEY, model, coverage, 3, runs=RUN_COUNT))
    tables = [t for t in itertools.product(range(4), repeat=4) if sum(t) == 3]
    for k, probs in enumerate(np.array(model.probs(coverage))):
        observed = [(counts[:, k] == table).all(1).sum() for table in tables]
        assert (
            stats.chisquare(observed, RUN_COUNT * stats.multinomial.pmf(tables, 3, probs)).pvalue
            > 1e-3
        )


def test_means_and_covariances_with_one_sample_size_per_coverage(paper):
    model, coverage = paper
    samples, probs = np.array([1, 500, 10**12]), np.array(model.probs(coverage))
    counts = np.array(nl.sample(KEY, model, coverage, samples, runs=RUN_COUNT))
    assert counts.dtype == np.int64
    assert (counts.sum(-1) == samples).all()
    scaled = ((counts - samples[:, None] * probs) / np.sqrt(samples[:, None])).reshape(
        RUN_COUNT, -1
    )
    covariance = linalg.block_diag(*(np.diag(p) - np.outer(p, p) for p in probs))
    assert np.abs(scaled.mean(0)).max() < 4 * 0.5 / np.sqrt(RUN_COUNT)
    assert np.abs(np.cov(scaled.T) - covariance).max() < 4 * 0.36 / np.sqrt(RUN_COUNT)


def test_a_run_depends_only_on_its_index_also_under_jit_and_vmap(paper):
    counts = np.asarray(nl.sample(KEY, *paper, 40, runs=RUN_COUNT))
    np.testing.assert_array_equal(nl.sample(KEY, *paper, 40, runs=1500), counts[:1500])
    keys = jnp.stack([KEY, jax.random.key(1)])
    mapped = jax.jit(jax.vmap(nl.sample, (0, None, None, 0)))(keys, *paper, jnp.array([40, -5]))
    np.testing.assert_array_equal(mapped[0], counts[0])
    assert (mapped[1] == -1).all()


def test_marginals_are_binomial_and_independent_of_the_block_size():
    model, coverage = nl.examples.random_instance([50, 2, 25], coverages=1)
    coverage = np.asarray(coverage)[0]
    counts = np.asarray(nl.sample(KEY, model, coverage, 500, runs=RUN_COUNT))
    probs = np.asarray(model.probs(coverage))
    np.testing.assert_array_equal(nl.sample(KEY, model, coverage, 500), counts[0])
    assert (counts.sum(1) == 500).all()
    assert stats.chisquare(counts.sum(0), 500 * RUN_COUNT * probs).pvalue > 1e-3
    np.testing.assert_allclose(
        counts.var(0), 500 * probs * (1 - probs), rtol=5 * np.sqrt(3 / RUN_COUNT)
    )


def test_a_batch_of_attackers_with_a_certain_target_and_a_failed_fit():
    w = jnp.array([[0, 1e4, 0], [jnp.nan] * 3])
    model = nl.Fit(w, 0 * w, [2, 1], [0, 0, 1]).model
    assert nl.sample(KEY, model, [1, 1, 1], 10**12).tolist() == [[0, 10**12, 0], [-1, -1, -1]]


@pytest.mark.parametrize(
    ("samples", "runs", "message"),
    [
        (0, 1, "from 1 to"),
        (2.5, 1, "whole number"),
        (10**13, 1, "1,000,000,000,000"),
        ([5, 5], 1, "one per coverage"),
        (5, 0, "runs must be"),
        (5, 10**12, "GB of memory, and the limit is the .* GB free .* use study"),
    ],
)
def test_invalid_arguments_are_rejected(paper, samples, runs, message):
    with pytest.raises(ValueError, match=message):
        nl.sample(KEY, *paper, samples, runs=runs)


def test_empty_coverage_is_rejected(paper):
    with pytest.raises(ValueError, match="coverage is empty"):
        nl.sample(KEY, paper[0], np.zeros((0, 4)), 10)
