import jax
import numpy as np
import pytest

from nljax.dynamic import random_game, solve

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def game_batch():
    return jax.vmap(lambda key: random_game(key, (1, 3, 3, 3)))(jax.random.split(KEY, 999))


def test_shapes_and_moments_match_the_documented_distributions(game_batch):
    games, thetas = game_batch
    reward, transition, features = jax.device_get((games.reward, games.transition, games.features))
    assert games.layers == (1, 3, 3, 3)
    assert [x.shape[1:] for x in transition] == [(1, 4, 4, 3), (3, 4, 4, 3), (3, 4, 4, 3)]
    np.testing.assert_allclose(np.linalg.norm(thetas, axis=1), 1)
    np.testing.assert_allclose(transition[1].var(), 1 / 18, rtol=0.02)
    np.testing.assert_allclose([reward[3].mean(), features.mean()], 0.5, atol=0.005)


def test_solve_rejects_a_batch_of_games(game_batch):
    with pytest.raises(ValueError, match="vmap"):
        solve(*game_batch)


def test_oversized_game_is_rejected():
    with pytest.raises(ValueError, match="transition probabilities; use at most"):
        random_game(KEY, (4000, 4000))
