import numpy as np
import pytest

from nljax.dynamic import Game, evaluate, follower, solve


@pytest.mark.parametrize(
    ("theta", "message"), [([0], "theta is 0"), ([1, 2], "per feature"), ([np.nan], "finite")]
)
def test_invalid_theta_is_rejected(theta, message):
    with pytest.raises(ValueError, match=message):
        solve(Game([np.ones((1, 2, 2))], [], np.eye(2)[..., None]), theta)


@pytest.mark.optimized
def test_rounding_gives_an_indifferent_follower_no_preference():
    features = np.array([[[1, 3], [2, 6], [3, 9]], [[3, 9], [1, 3], [2, 6]]]) / 10
    assert solve(Game([[[[0, 0, 5], [0, 0, 0]]]], [], features), [3, -1]).value == 5


@pytest.mark.parametrize("rival_utility", [0, -1e12], ids=["one_cell", "both_replies"])
def test_a_prohibitive_cost_under_one_action_is_rejected(rival_utility):
    game = Game([[[[0, 1], [0, 5]]]], [], [[[rival_utility], [-1e12]], [[0.505], [0.5]]])
    message = r"replies 0 and 1 reach 1e\+12 under action 0 but differ by 0.005 under action 1"
    with pytest.raises(ValueError, match=message):
        solve(game, [1])
    with pytest.raises(ValueError, match=message):
        evaluate(game, [1], [[[0, 1]]])


@pytest.mark.parametrize(
    "utilities", [[[1, 0], [1, 1 + 1e-12]], [[1, 0, 2], [0, 6e-17, 1], [3, 1, 2]], [[1, 1], [1, 1]]]
)
def test_near_ties_and_negligible_utilities_are_not_rejected(utilities):
    assert not follower.find_unresolved_gaps(np.array(utilities)[..., None], np.ones(1)).any()
