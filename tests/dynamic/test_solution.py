import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nljax.dynamic import Game, evaluate, solve
from tests.references import dynamic_reference as reference


@pytest.mark.parametrize(
    ("layers", "n", "m", "p"),
    [((1, 2, 2, 2, 3), 4, 4, 4), ((2,), 3, 1, 1), ((1, 2), 1, 3, 2), ((2, 3), 9, 8, 3)],
)
@settings(max_examples=8)
@given(seed=st.integers(0, 10**6), rounded=st.booleans())
def test_solve_matches_one_linear_program_per_state_and_reply(layers, n, m, p, seed, rounded):
    arrays = reference.sample_game(np.random.default_rng(seed), layers, n, m, p)
    if rounded:  # Integers produce ties, duplicate replies and degenerate vertices.
        rewards, features = [(3 * r).round() for r in arrays.r], arrays.features.round()
        arrays = arrays._replace(r=rewards, features=features, theta=np.sign(arrays.theta))
    game = Game(arrays.r, arrays.P, arrays.features)
    solution = solve(game, arrays.theta)
    np.testing.assert_allclose(solution.value, reference.solve_game(arrays)[0], atol=1e-8)
    policy = [np.array(x) for x in solution.policy]
    np.testing.assert_allclose(
        reference.evaluate_policy(arrays, policy)[0], solution.value, atol=1e-8
    )
    np.testing.assert_allclose(
        evaluate(game, arrays.theta, policy).value, solution.value, atol=1e-8
    )


@pytest.mark.parametrize("size", [4, 5], ids=["vertex_enumeration", "simplex"])
@pytest.mark.parametrize("costly_replies", [[0], [3], [0, 2]], ids=str)
def test_solve_and_evaluate_are_exact_when_dominated_replies_cost_1e12(size, costly_replies):
    rng = np.random.default_rng(0)
    rewards, utilities = rng.integers(-2, 3, (2, 60, size, size)) / 3
    strategies = rng.dirichlet(np.ones(size), 60)

    def compute_values(cost):
        features = np.where(np.isin(np.arange(size), costly_replies), -cost, utilities)
        return solve_and_evaluate(rewards, features[..., None], strategies)

    np.testing.assert_allclose(compute_values(1e12), compute_values(100), atol=1e-9)


@pytest.mark.parametrize("size", [4, 5], ids=["vertex_enumeration", "simplex"])
@pytest.mark.parametrize("offset", [0, 1e3])
def test_a_cost_in_one_cell_gives_the_linear_programs_value_or_nan(size, offset):
    rng = np.random.default_rng(0)
    rewards, utilities = rng.integers(-2, 3, (2, 60, size, size)) / 3
    costs = np.resize([1e2, 1e4, 1e6, 1e10, 1e12, 1e30], 60)
    utilities[:, 0, 1] = -costs
    strategies = np.full((60, size), 1 / size)
    values, evaluated = solve_and_evaluate(rewards, utilities[..., None] + offset, strategies)
    np.testing.assert_array_equal(np.isnan([values, evaluated]), [costs > 1e7] * 2)
    template = reference.sample_game(rng, (1,), size, size, 1)._replace(theta=np.ones(1))
    for index in np.flatnonzero(costs < 1e7):
        game = template._replace(r=[rewards[index][None]], features=utilities[index][..., None])
        np.testing.assert_allclose(values[index], reference.solve_game(game)[0], atol=1e-6)


@jax.jit
@jax.vmap
def solve_and_evaluate(reward, features, strategy):
    game = Game([reward[None]], [], features)
    return solve(game, [1]).value, evaluate(game, [1], [strategy[None]]).value
