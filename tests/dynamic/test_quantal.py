import itertools

import jax
import numpy as np
import pytest
from scipy.special import softmax

import nljax as nl
from nljax.dynamic import Fixed, Game, NoiseAware, Quantal, evaluate, play, solve
from tests.dynamic.helpers import QUANTAL_KEYS, sample_restricted_game

GRID = np.array([(a, b, 300 - a - b) for a in range(301) for b in range(301 - a)]) / 300


def test_solve_is_at_least_as_good_as_grid_search():
    for key, rationality in itertools.product(QUANTAL_KEYS, [0, 2, 10, 100, 10**4]):
        game, theta = sample_restricted_game(key)
        solution = jax.device_get(solve(game, Quantal(theta, rationality)))
        reward, transition, available = jax.device_get(
            (game.reward, game.transition, game.available)
        )
        logits = rationality * np.asarray(game.features) @ theta
        grid_probs, value = softmax(GRID @ logits, 1), None
        for h in (1, 0):
            q = reward[h] + (0 if value is None else transition[h] @ value)
            x = solution.policy[h]
            value = np.einsum("sn,snm,sm->s", x, q, softmax(x @ logits, 1))
            grid_values = ((GRID @ q) * grid_probs).sum(-1)
            allowed = ~available[h] @ GRID.T == 0
            assert (value >= np.where(allowed, grid_values, 0).max(1) - 1e-8).all()
        np.testing.assert_allclose(solution.value, value[0])


def test_quantal_follower_breaks_the_rational_optimums_tie_at_random():
    game = Game([[[[2, 4], [1, 3]]]], [], features=[[[1], [0]], [[0], [1]]])
    policy, follower = [[[0.5, 0.5]]], Quantal([1], 100)
    assert evaluate(game, follower, policy).value == 2.5
    history = jax.device_get(play(QUANTAL_KEYS[0], game, follower, Fixed(policy), 4000))
    assert abs(history.reward.mean() - 2.5) < 4 * history.reward.std() / 4000**0.5
    assert 3.4 < history.optimum < 3.5


def test_differentiating_solve_is_rejected():
    game, theta = sample_restricted_game(QUANTAL_KEYS[0])
    with pytest.raises(ValueError, match="solve has no derivative"):
        jax.jvp(lambda rationality: solve(game, Quantal(theta, rationality)).value, [1.0], [1.0])


def test_negative_rationality_is_rejected():
    with pytest.raises(ValueError, match="rationality must be 0 or more"):
        Quantal([1], -1)


def test_tournament_rejects_rationality_with_explicit_games():
    games = [sample_restricted_game(QUANTAL_KEYS[0])]
    with pytest.raises(ValueError, match="pair each of yours with a Quantal"):
        nl.tournament({"": NoiseAware()}, games=games, rationality=3)
