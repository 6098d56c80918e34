import jax
import numpy as np
import pytest

from benchmarks.dynamic import SEED, build_integer_game
from nljax.dynamic import Bayesian, Fixed, Game, Optimistic, play, solve
from tests.dynamic.helpers import EPISODES, KEYS

KEY, THETA = jax.random.key(0), np.array([1.0, 2.0])


@pytest.mark.parametrize("learner", [Optimistic(), Bayesian()], ids=["Optimistic", "Bayesian"])
def test_random_integer_games_do_not_stall(learner):
    """They include ties at pure and mixed strategies, and ties that leave states unvisited."""
    rng = np.random.default_rng(SEED)
    for index in range(120):
        history = jax.device_get(play(KEY, *build_integer_game(rng), learner, 3000))
        assert history.ok, index
        assert history.regret[-300:].mean() < 0.02, index
        if isinstance(learner, Bayesian):
            assert history.state.plan_count < 200, index


@pytest.mark.parametrize(
    "learner",
    [pytest.param(Optimistic(), marks=pytest.mark.optimized), Bayesian()],
    ids=["Optimistic", "Bayesian"],
)
def test_regret_converges_with_tied_and_weakly_dominated_replies(learner):
    tied_under_theta = [[[0, 0, 0], [0, 2, 0], [0, 0, 0]], [[2, 0, 2], [1, 2, 1], [2, 2, 0]]]
    weakly_dominated = [[[0] * 3] * 3, [[0] * 3, [1, 0, 0], [0] * 3]]
    for reward, features in [
        ([[2, 2, 4], [0, 4, 0]], tied_under_theta),
        ([[3, 0, 0], [0, 1, 0]], weakly_dominated),
    ]:
        game = Game([[reward]], [], features)
        history = jax.device_get(play(KEYS[0], game, [1, -1, -1], learner, EPISODES))
        assert history.regret[-1000:].mean() < 0.02
        assert history.mistakes[-1000:].sum() < 10


def test_missing_a_tie_at_a_mixed_strategy_sets_stalled():
    # The middle reply is the mean of the others, so it is best only where they tie: at x = (⅔, ⅓).
    features = [[[2, 0], [1, 0], [0, 0]], [[0, 0], [0, 1], [0, 2]]]
    game = Game([[[[0, 5, 0], [0, 5, 1]]]], [], features)
    optimum = jax.device_get(solve(game, THETA))
    np.testing.assert_allclose([optimum.value, *optimum.policy[0][0]], [5, 2 / 3, 1 / 3])
    for strategy, stalled in [(optimum.policy[0], False), (np.array([[0.6, 0.4]]), True)]:
        history = play(KEY, game, THETA, Fixed([strategy]), 10)
        assert (history.stalled, history.ok) == (stalled, not stalled)


def test_missing_a_tie_between_duplicate_replies_sets_stalled():
    features = [[[1, 0], [0, 0], [0, 0]], [[0, 1], [0, 1], [0, 0]]]
    game = Game([[[[0, 0, 0], [0, 5, 0]]]], [], features)
    for strategy, stalled in [([0, 1], False), ([0.1, 0.9], True)]:
        assert play(KEY, game, THETA, Fixed([np.array([strategy], float)]), 10).stalled == stalled
