"""Games of shared shapes, so that test files reuse each other's compiled programs."""

import jax
import numpy as np

from nljax.dynamic import Game, play, random_game

KEYS = jax.random.split(jax.random.key(7), 24)
QUANTAL_KEYS = jax.random.split(jax.random.key(5), 8)
LAYERS, EPISODES = (2, 2, 2), 10_000


def sample_games(count):
    """Return (game, theta) pairs. Each theta is NumPy, so arithmetic on it compiles nothing."""
    pairs = (random_game(key, LAYERS) for key in KEYS[:count])
    return [(game, np.asarray(theta)) for game, theta in pairs]


def play_games(learner, pairs):
    """Return the histories with NumPy leaves, and their stacked regrets."""
    histories = [
        jax.device_get(play(key, *pair, learner, EPISODES))
        for key, pair in zip(KEYS, pairs, strict=False)
    ]
    return histories, np.array([history.regret for history in histories])


def sample_restricted_game(key):
    game, theta = random_game(key, (3, 3), 3, 3, 3)
    masks = [np.tri(3)[::-1]] * 2
    return Game(game.reward, game.transition, game.features, masks), np.asarray(theta)
