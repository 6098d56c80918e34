import itertools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nljax as nl
from nljax.cli import study_report
from nljax.defence.bound import compute_upper_bound
from nljax.defence.certificate import Certifier
from nljax.defence.payoffs import Payoffs
from nljax.defence.search import Point
from tests.references import numpy_reference as reference
from tests.references.defence_reference import sample_game, solve_with_slsqp

ROOT = Path(__file__).parents[2]
REWARD, PENALTY = np.array([4, 2, 5, 3]), np.array([-6, -3, -7, -2])
GRID = np.array(list(itertools.product(np.linspace(0, 1, 15), repeat=4)))


def compute_utility(model, coverage, reward=REWARD, penalty=PENALTY):
    arrays = map(np.array, (model.w, model.c, model.gamma, model.nests.index))
    return (
        reference.compute_probs(coverage, *arrays) * (coverage * reward + (1 - coverage) * penalty)
    ).sum(-1)


@given(st.integers(0, 10**6))
@pytest.mark.optimized
def test_small_games_match_grid_search(seed):
    rng = np.random.default_rng(seed)
    w, gamma = rng.normal(-1, 3, 4) * (rng.random(4) > 0.1), rng.choice([0.5, 1, 3, 30], 2)
    model = nl.NestedLogit(w, rng.normal(size=4), gamma, [0, 0, 1, 1])
    reward = np.where(rng.random(4) < 0.1, PENALTY, REWARD)
    lower, upper = rng.choice([0, 0.1], 4), rng.choice([0.6, 1], 4)
    budget = lower.sum() + rng.choice([0, 0.3, 1, 3])
    plan = jax.device_get(nl.defend(model, reward, PENALTY, budget, lower=lower, upper=upper))
    coverage, grid = np.array(plan.coverage), lower + GRID * (upper - lower)
    best, span = compute_utility(model, grid[grid.sum(1) <= budget], reward).max(), reward.max() + 7
    assert ((lower <= coverage) & (coverage <= upper)).all()
    assert coverage.sum() <= budget + 1e-12
    np.testing.assert_allclose(plan.value, compute_utility(model, coverage, reward), atol=1e-9)
    assert best - 1e-9 <= plan.upper_bound <= plan.value + 1e-6 * span


def test_larger_games_are_at_least_as_good_as_slsqp():
    for seed in range(6):
        game = sample_game(seed, 16, mixed=seed > 1, nests=3)
        plan, expected = jax.device_get(nl.defend(*game)), solve_with_slsqp(*game, starts=10)
        assert expected - 1e-7 <= plan.value <= plan.upper_bound <= plan.value + 2e-5


OPTIMA = ROOT.parent / "shared" / "data" / "defence_optima.json"


@pytest.mark.skipif(not OPTIMA.exists(), reason="the certified optima are kept outside the project")
def test_plans_match_stored_optima():
    for game in json.loads(OPTIMA.read_text()):
        model = nl.NestedLogit(*(game[key] for key in ("w", "c", "gamma", "nests")))
        plan = jax.device_get(nl.defend(model, game["reward"], game["penalty"], game["budget"]))
        assert plan.value - 1e-9 <= game["best_value"] <= plan.value + 1e-9 <= plan.upper_bound


def test_multimodal_games_match_multistart_slsqp():
    rng = np.random.default_rng(0)
    for _ in range(8):
        model = nl.NestedLogit(rng.normal(0, 4, 4), rng.normal(size=4), [3, 10], [0, 0, 1, 1])
        game = model, rng.uniform(1, 10, 4), rng.uniform(-10, -1, 4), 1.5
        plan = nl.defend(*game)
        np.testing.assert_allclose(plan.value, solve_with_slsqp(*game, starts=30), atol=1e-6)


def test_zero_budget_holds_when_rewards_equal_penalties(paper):
    plan = nl.defend(paper[0], PENALTY, PENALTY, budget=0)
    assert not np.asarray(plan.coverage).any()
    np.testing.assert_allclose(plan.value, compute_utility(paper[0], np.zeros(4), PENALTY))


@given(st.integers(0, 10**6))
@pytest.mark.optimized
def test_every_plan_is_feasible(seed):
    rng = np.random.default_rng(seed)
    w = rng.normal(size=4) * rng.choice([0, 1e-9, 1, 300], 4)
    model = nl.NestedLogit(w, rng.normal(size=4), rng.choice([0.1, 1, 100], 2), [0, 0, 1, 1])
    penalty = rng.choice([0, 1, 1e9]) * PENALTY
    reward = penalty + rng.choice([0, 1e-12, 1]) * rng.choice([0, 1, 1e6], 4)
    lower, upper = np.sort(rng.choice([0, 0, 0.3, 1, 1], (2, 4)), axis=0)
    budget = lower.sum() + rng.choice([0, 1e-12, 0.5, 10])
    for certify in (False, True):
        limits = {"lower": lower, "upper": upper, "tolerance": 0.01}
        coverage = np.array(
            nl.defend(model, reward, penalty, budget, certify=certify, **limits).coverage
        )
        assert ((lower <= coverage) & (coverage <= upper)).all()
        assert coverage.sum() <= budget + 1e-12


@pytest.mark.optimized
def test_the_bound_is_never_below_the_optimum_even_for_a_nan_price(paper):
    model = nl.NestedLogit(-abs(paper[0].w), paper[0].c, paper[0].gamma, paper[0].nests)
    payoffs, incumbent = Payoffs.from_arguments(REWARD, PENALTY, 1.0, 0, 1, 4), np.zeros(4)
    optimum = solve_with_slsqp(model, REWARD, PENALTY, 1.0, starts=5)
    prices = np.linspace(0, 10, 41)

    def compute_bounds(threshold):
        threshold = np.array(threshold)
        return jax.device_get(
            [compute_upper_bound(model, payoffs, incumbent, threshold, p) for p in prices]
        )

    assert any(bound.lagrangian <= 0 for bound in compute_bounds(optimum + 0.05))
    for threshold in (compute_utility(model, incumbent), optimum - 1e-4):
        assert all(
            bound.lagrangian > 0 and bound.value >= optimum for bound in compute_bounds(threshold)
        )
    assert (
        compute_upper_bound(model, payoffs, incumbent, *np.array([optimum - 1, np.nan])).value
        >= optimum
    )

    point = Point(incumbent, np.array(compute_utility(model, incumbent)), np.zeros(()))
    certifier = Certifier(model, payoffs, point, 1e-6)
    assert optimum - 1e-9 <= certifier.prove_upper_bound() <= optimum + 2e-5
    np.testing.assert_allclose(certifier.best.value, optimum, atol=1e-7)


def test_batched_averaged_and_vmapped_plans_are_consistent(paper):
    model = jax.device_get(paper[0])
    slopes = [model.w, -abs(model.w)]
    pair = nl.NestedLogit(slopes, model.c, model.gamma, model.nests)
    plans = [nl.defend(pair, REWARD, PENALTY, average=average) for average in (False, True)]
    separate, mean = jax.device_get(plans)
    feasible = GRID[GRID.sum(1) <= 1]
    values = [
        compute_utility(nl.NestedLogit(w, model.c, model.gamma, model.nests), feasible)
        for w in slopes
    ]
    assert (separate.value >= np.max(values, 1) - 1e-9).all()
    assert np.mean(values, 0).max() - 1e-9 <= mean.value < separate.value.mean()
    np.testing.assert_allclose(mean.upper_bound, separate.upper_bound.mean())

    def compute_value(gamma):
        attacker = nl.NestedLogit(model.w, model.c, gamma, model.nests)
        return nl.defend(attacker, REWARD, PENALTY, certify=False).value

    mapped = jax.jit(jax.vmap(compute_value))(np.array([model.gamma, -model.gamma]))
    np.testing.assert_allclose(mapped, [separate.value[0], np.nan])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": -1}, "0 or more"),
        ({"lower": 0.5}, "at least 2"),
        ({"lower": 0.2, "upper": 0.1}, "at most upper"),
        ({"reward": -9}, "at least the penalty"),
        ({"reward": [1, 2]}, "one per target"),
    ],
)
def test_invalid_payoffs_and_limits_are_rejected(paper, options, message):
    with pytest.raises(ValueError, match=message):
        nl.defend(paper[0], **{"reward": REWARD, "penalty": PENALTY} | options)


def test_a_one_element_list_broadcasts_to_every_target(paper):
    expected = float(nl.defend(paper[0], 4, -6, upper=0.5).value)
    assert float(nl.defend(paper[0], [4], [-6], upper=[0.5]).value) == expected


def test_regret_is_the_loss_from_planning_against_the_estimate(paper, capsys):
    truth = nl.NestedLogit(-abs(paper[0].w), paper[0].c, paper[0].gamma, paper[0].nests)

    def fit_constant(counts, coverage, nests):
        gamma = jax.numpy.where(counts[:, 0, :1] % 5 == 0, -1, paper[0].gamma)
        return nl.Fit(paper[0].w, paper[0].c, gamma, nests)

    options = {"estimators": {"constant": fit_constant}, "reward": REWARD, "penalty": PENALTY}
    dataset = nl.study(truth, paper[1], 1000, runs=500, **options)
    result = dataset.squeeze()
    # [0, 1, 0, 0] is the optimal coverage against the constant estimate.
    plan_value = compute_utility(truth, np.array([0, 1, 0, 0]))
    loss = float(nl.defend(truth, REWARD, PENALTY).value) - plan_value
    np.testing.assert_allclose(result.regret, loss, rtol=1e-6)
    assert 0.1 < result.regret_missing == result.non_rum < 0.3
    # Runs without a plan still count in every other statistic.
    assert result.failed == 0
    np.testing.assert_allclose(result.mse[2], result.non_rum * (2.5**2 + 3**2) / 2)
    assert 0 <= result.optimum_bound - result.optimum < 1e-4

    dataset = dataset.expand_dims(known_gamma=[False]).assign(rho=dataset.rho)
    study_report.print_errors(dataset, "regret")
    assert f"({100 * result.regret_missing.item():.3g}% missing)" in capsys.readouterr().out
    assert b"regret_missing" in study_report.render_file(dataset, ".csv")
