import numpy as np
import pytest

from nljax.dynamic import QLearning, Random, Sarsa
from tests.dynamic.helpers import play_games, sample_games


@pytest.mark.parametrize(
    ("learner", "should_improve"),
    [(Sarsa(), True), (QLearning(), True), (Random(), False)],
    ids=["Sarsa", "QLearning", "Random"],
)
def test_rewards_are_unbiased_and_only_tabular_learners_improve(learner, should_improve):
    histories, regret = play_games(learner, sample_games(8))
    residuals = np.array([h.reward - (h.optimum - h.regret) for h in histories])
    assert abs(residuals.mean()) < 4 * residuals.std() / np.sqrt(residuals.size)
    assert (regret[:, -500:].mean() < 0.3 * regret[:, :20].mean()) == should_improve
