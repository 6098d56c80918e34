import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import LinearConstraint, minimize

import nljax as nl
from tests.references import pooled_reference as reference

GROUPS, NESTS = np.array([0, 1, 2, 0, 1, 2]), np.array([0, 0, 0, 1, 1, 1])
MEMBERSHIP = np.eye(3)[GROUPS].T


def sample_grouped_game(seed):
    rng = np.random.default_rng(seed)
    truth = {"w": -rng.uniform(1, 5, 6), "c": rng.normal(size=6), "gamma": rng.uniform(1, 3, 2)}
    group_lower, group_upper = np.sort(rng.choice([0, 0, 0.3, 0.3, 0.9, 2], (2, 3)), axis=0)
    options = {"reward": rng.uniform(0, 3, 6), "penalty": -rng.uniform(1, 10, 6)}
    options |= {"budget": group_lower.sum() + rng.choice([0, 0.5, 1.5]), "upper": 0.8}
    group_lower = np.minimum(group_lower, 1.6)
    return truth | {"nests": NESTS}, options | {
        "group_lower": group_lower,
        "group_upper": group_upper,
    }


@settings(max_examples=15)
@given(st.integers(0, 10**6))
def test_plans_satisfy_group_limits_and_match_slsqp(seed):
    truth, options = sample_grouped_game(seed)
    group_lower, group_upper, budget = (
        options[k] for k in ("group_lower", "group_upper", "budget")
    )
    plan = jax.device_get(nl.defend(nl.NestedLogit(**truth), **options, groups=GROUPS))
    coverage = np.array(plan.coverage)
    assert ((coverage >= 0) & (coverage <= 0.8)).all()
    assert (
        (group_lower - 1e-9 <= MEMBERSHIP @ coverage)
        & (MEMBERSHIP @ coverage <= group_upper + 1e-9)
    ).all()
    assert coverage.sum() <= budget + 1e-9
    rows = np.vstack([MEMBERSHIP, np.ones(6)])
    limits = LinearConstraint(rows, np.r_[group_lower, 0] - 1e-9, np.r_[group_upper, budget] + 1e-9)
    solution = minimize(
        lambda coverage: -reference.compute_value(truth, options, coverage),
        np.full(6, 0.1),
        bounds=[(0, 0.8)] * 6,
        constraints=limits,
    )
    assert -solution.fun - 1e-6 <= plan.value <= plan.upper_bound


def test_the_gradient_in_a_group_limit_matches_finite_differences():
    truth, options = sample_grouped_game(0)

    @jax.jit
    @jax.value_and_grad
    def compute_value(group_upper):
        limits = {"budget": 2, "group_lower": 0, "group_upper": group_upper * np.array([1, 9, 9])}
        model = nl.NestedLogit(**truth)
        return nl.defend(model, **options | limits, groups=GROUPS, certify=False).value

    (low, _), (_, gradient), (high, _) = jax.device_get(
        [compute_value(limit) for limit in (0.099, 0.1, 0.101)]
    )
    assert gradient > 0.01
    np.testing.assert_allclose(gradient, (high - low) / 0.002, 1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_lower": 1}, "need groups"),
        ({"groups": ["a", "b"]}, "each of the 4 targets"),
        ({"groups": list("aabb"), "group_lower": 0.6}, "at least 1.2, which the groups'"),
        ({"groups": list("aabb"), "group_upper": [1, 2]}, "as a mapping"),
        ({"groups": list("aabb"), "group_upper": {"c": 1}}, "no group 'c'"),
        ({"groups": list("aabb"), "group_upper": {"b": 0.3}, "lower": 0.2}, "for group 'b'"),
    ],
)
def test_invalid_groups_are_rejected(paper, options, message):
    with pytest.raises(ValueError, match=message):
        nl.defend(paper[0], 1, -1, **options)


def test_a_schedule_rounds_each_group_sum_every_day():
    coverage, days = np.array([0.5, 0.9, 0.15, 0.5, 0.7, 0.3]), 20_000
    patrols = np.array(nl.schedule(jax.random.key(0), coverage, days, groups=GROUPS))
    assert (abs(patrols.mean(0) - coverage) <= 4 * np.sqrt(coverage * (1 - coverage) / days)).all()
    assert [set(sums) for sums in MEMBERSHIP @ patrols.T] == [{1}, {1, 2}, {0, 1}]
    assert set(patrols.sum(1)) == {3, 4}
