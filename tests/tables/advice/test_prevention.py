"""Deterred attacks that do not happen."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import nljax as nl
from nljax.estimators.pooling import prevention
from tests.references import drift_reference
from tests.tables.samples import build_world_log


def test_prevention_is_the_quasi_poisson_regression():
    rng = np.random.default_rng(0)
    effects = prevention.PeriodEffects(rng.normal(0, 0.3, 400), rng.uniform(0.2, 1, 400))
    totals = 2.0 * rng.poisson(8 * effects.exposure * np.exp(0.5 * effects.deterrence))
    design = sm.add_constant(effects.deterrence)
    glm = sm.GLM(totals, design, sm.families.Poisson(), exposure=effects.exposure).fit(scale="X2")
    draws = prevention.sample_prevention(totals, effects, None, 1.0, 2000)
    assert_allclose([draws.mean(), draws.std()], [glm.params[1], glm.bse[1]], atol=0.003)


def test_prevention_is_learned_when_the_budget_varies(surge_case):
    assert surge_case[1].prevention.estimate > 0.8
    assert nl.fit(build_world_log("control_surge")[1]).prevention.estimate < 0.2
    assert nl.fit(build_world_log("control")[1], prevention=0.3).prevention == (0.3, 0.3, 0.3)


def test_plan_with_prevention_is_scipys_optimum(surge_case):
    world, fit, payoffs = surge_case
    advice, current = fit.defend(payoffs, 6), world.coverage.mean(0)
    attackers = advice._game.planning_draws
    draws = drift_reference.Draws(
        *map(np.array, [attackers.w, attackers.c, attackers.gamma, attackers.prevention])
    )

    def compute_harm(coverage):
        arguments = world.nests, coverage, current, world.reward, world.penalty
        return tuple(array.mean(0) for array in drift_reference.compute_harm(draws, *arguments))

    budget_constraint = {"type": "ineq", "fun": lambda coverage: 6 - coverage.sum()}
    optimum = minimize(
        compute_harm, current, jac=True, bounds=[(0, 1)] * 30, constraints=budget_constraint
    )
    assert compute_harm(advice.coverage.to_numpy())[0] == pytest.approx(optimum.fun, abs=1e-4)


def test_incidents_are_near_the_truth(surge_case):
    world, fit, payoffs = surge_case
    advice = fit.defend(payoffs, 6)
    before, after = (
        world.compute_rate(advice.targets[name].to_numpy()) for name in ("current", "planned")
    )
    change = (after - before) / before.sum() * world.counts.sum(1).mean()
    for name, expected in {"prevented": -change.sum(), "moved": change.clip(0).sum()}.items():
        mean, low, high = advice.incidents.loc[name]
        assert abs(mean - expected) < high - low < 0.2 * world.counts.sum(1).mean()
    assert "Attacks prevented in a period" in advice.summary()
    with pytest.raises(ValueError, match=r"penalty is above 0.*prevention set to 0"):
        fit.defend(payoffs.assign(reward=9, penalty=1), 6)
