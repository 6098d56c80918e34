import numpy as np

from nljax.dynamic import Game, regret_bound


def test_regret_bound_matches_theorem_1():
    game = Game(np.ones((4, 1, 4, 9)), np.ones((3, 1, 4, 9, 1)), np.ones((4, 9, 2)))
    expected = 10 * (0.5 * 6 * (1 + 4) * 4 + 4) + 4 * np.sqrt(50 * 2)
    np.testing.assert_allclose(regret_bound(game, 100, d=0.5, delta=np.exp(-2)), expected)
