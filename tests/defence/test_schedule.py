"""A schedule has exact daily marginals, and rounds every constrained sum up or down."""

import jax
import numpy as np
import pytest
from scipy import stats

import nljax as nl

DAYS, SCHEDULE_COUNT = 7, 20_000
GROUPS = np.array([0, 1, 2, 0, 1, 2, 0, 1])
COVERAGES = {
    "fractional sums": [0.193, 0.5, 0.07, 0.81, 0.333, 0.96, 0.25, 0.02],
    "integer sums": [0.125, 0.75, 0.5, 0.5, 0.625, 0.5, 0.375, 0.625],
    "zeros and ones": [0, 1, 0.3, 1, 0, 0.7, 1e-3, 0.999],
}


def assert_rounded(actual, expected):
    assert (np.abs(actual - expected) < 1).all()


@pytest.fixture(scope="module", params=[None, GROUPS], ids=["ungrouped", "grouped"])
def sampler(request):
    def sample_schedule(key, coverage):
        return nl.schedule(key, coverage, DAYS, groups=request.param, balanced=True)

    return jax.jit(jax.vmap(sample_schedule, (0, None))), request.param


@pytest.mark.parametrize("name", COVERAGES)
def test_balanced_days_have_exact_marginals_and_rounded_sums(sampler, name):
    (sample_schedules, groups), coverage = sampler, np.array(COVERAGES[name])
    schedules = np.array(
        sample_schedules(jax.random.split(jax.random.key(0), SCHEDULE_COUNT), coverage)
    )

    # An exact binomial interval for each day and target, with a Bonferroni correction.
    counts = schedules.sum(0)
    low, high = stats.binom.interval(1 - 1e-3 / counts.size, SCHEDULE_COUNT, coverage)
    assert ((low <= counts) & (counts <= high)).all()
    assert_rounded(schedules.sum(1), DAYS * coverage)
    assert_rounded(schedules.sum(2), coverage.sum())
    if groups is not None:
        membership = np.eye(3)[groups]
        assert_rounded(schedules @ membership, coverage @ membership)


def test_all_subsets_of_days_are_equally_likely(sampler):
    """A periodic schedule would also have exact marginals and totals, but would be predictable."""
    keys = jax.random.split(jax.random.key(1), SCHEDULE_COUNT)
    first_target = np.array(sampler[0](keys, np.full(len(GROUPS), 3 / DAYS)))[..., 0]
    counts = np.unique(first_target, axis=0, return_counts=True)[1]
    assert len(counts) == 35  # 7 choose 3
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize(("target_count", "days"), [(1, 1), (2000, 365)])
def test_balanced_sums_are_rounded_at_extreme_sizes(target_count, days):
    coverage = np.random.default_rng(0).random(target_count)
    groups = np.arange(target_count) % 13
    schedule = np.array(
        nl.schedule(jax.random.key(0), coverage, days, groups=groups, balanced=True)
    )
    assert schedule.shape == (days, target_count)
    assert_rounded(schedule.sum(0), days * coverage)
    assert_rounded(schedule.sum(1), coverage.sum())
    assert_rounded(schedule @ np.eye(13)[groups], coverage @ np.eye(13)[groups])


def test_days_are_independent_by_default():
    totals = np.array(nl.schedule(jax.random.key(0), np.full(200, 0.2), 30)).sum(0)
    assert totals.var() == pytest.approx(stats.binom.var(30, 0.2), rel=0.3)


def test_independent_days_have_exact_marginals_rounded_sums_and_no_autocorrelation():
    coverage, days = np.array([0, 1, 0.3, 0.45, 0.05, 0.7]), 40_000
    patrols = np.array(nl.schedule(jax.random.key(0), coverage, days))
    assert (abs(patrols.mean(0) - coverage) <= 4 * np.sqrt(coverage * (1 - coverage) / days)).all()
    assert set(patrols.sum(1)) == {2, 3}
    assert abs(np.corrcoef(patrols[1:, 2:].T, patrols[:-1, 2:].T)[:4, 4:]).max() < 4 / np.sqrt(days)


def test_equal_coverages_give_equal_pairwise_inclusion_rates():
    patrols = np.array(nl.schedule(jax.random.key(1), np.full(6, 1 / 3), 40_000), float)
    joint_rate = (patrols.T @ patrols / 40_000)[np.triu_indices(6, 1)]
    np.testing.assert_allclose(joint_rate, 1 / 15, atol=4 * np.sqrt(1 / 15 / 40_000))
