"""`Optimistic` and `Bayesian`, which share `Planner`."""

import jax
import numpy as np
import pytest

from nljax.dynamic import Bayesian, Episode, Game, Learner, Optimistic, follower, play, random_game
from tests.dynamic.helpers import KEYS, LAYERS, play_games, sample_games

for_each_planner = pytest.mark.parametrize(
    "learner", [Optimistic(), Bayesian()], ids=["Optimistic", "Bayesian"]
)


@for_each_planner
def test_regret_converges_and_version_space_contains_true_theta(learner):
    pairs = sample_games(24)
    histories, regret = play_games(learner, pairs)
    assert regret.min() > -1e-8
    assert regret[:, :3000].sum(1).mean() < (25 if isinstance(learner, Optimistic) else 8)
    assert regret[:, -500:].mean(1).max() < 0.02
    compute_units = jax.jit(follower.compute_units)
    for (game, theta), history in zip(pairs, histories, strict=True):
        scaled = theta * np.asarray(compute_units(game.features))
        space = jax.device_put(history.state.space)
        assert history.ok
        assert space.contains(jax.device_put(scaled[:, None] / np.linalg.norm(scaled))).all()
        assert history.mistakes[:300].sum() >= history.mistakes[-300:].sum()


@for_each_planner
def test_regret_is_equivariant_under_scaling(learner):
    def compute_regret(reward_scale, feature_scale, theta_scale):
        pairs = []
        for game, theta in sample_games(3):
            rewards = [np.asarray(reward) * reward_scale for reward in game.reward]
            scaled = Game(rewards, game.transition, np.asarray(game.features) * feature_scale)
            pairs.append((scaled, theta / feature_scale * theta_scale))
        return play_games(learner, pairs)[1]

    scaled = compute_regret(2**30, 2.0 ** np.array([20, -20, 3, 0]), 2**-9)
    np.testing.assert_allclose(scaled / 2**30, compute_regret(1, 1, 1), atol=1e-9)


@for_each_planner
def test_regret_converges_with_duplicate_and_dominated_replies(learner):
    def make_degenerate(game, theta):
        features = np.array(game.features)
        features[:, 1], features[:, 3] = features[:, 0], features[:, 2] - theta
        return Game(game.reward, game.transition, features), theta

    histories, regret = play_games(learner, [make_degenerate(*pair) for pair in sample_games(12)])
    assert all(history.ok for history in histories)
    assert regret[:, -500:].mean(1).max() < 0.02


@for_each_planner
def test_regret_converges_when_one_reply_costs_1e12(learner):
    def add_cost(game, theta):
        features = np.array(game.features)
        features[:, 0, 0] = -1e12 * np.sign(theta[0])
        return Game(game.reward, game.transition, features), theta

    histories, regret = play_games(learner, [add_cost(*pair) for pair in sample_games(12)])
    assert all(history.ok for history in histories)
    assert sum(h.mistakes.sum() for h in histories) > 0  # The other replies do not all tie.
    assert regret.min() > -1e-8
    assert regret[:, -500:].mean(1).max() < 0.02


def test_optimistic_converges_under_vmap_with_one_feature_and_many_actions():
    def compute_regret(key):
        return play(key, *random_game(key, (1,), 8, 8, 1), Optimistic(), 500).regret

    assert np.asarray(jax.jit(jax.vmap(compute_regret))(KEYS[:4]))[:, 2:].max() < 0.02


def test_infeasible_epsilon_is_halved_until_feasible():
    histories, _ = play_games(Optimistic(epsilon=50), sample_games(2))
    for history in histories:
        assert history.ok
        assert history.mistakes[-500:].sum() == 0


def test_observe_learns_rational_replies_and_counts_contradictions_in_random_ones(compilations):
    game, theta = random_game(KEYS[0], LAYERS)
    utilities = np.asarray(game.features) @ np.asarray(theta)
    learner, rng = Optimistic(), np.random.default_rng(0)
    rational_state = random_state = learner.start(KEYS[0], game, 300)
    for _ in range(300):
        states = rng.integers(2, size=3)
        strategies = np.array(learner.policy(rational_state))[np.arange(3), states]
        replies = (strategies @ utilities).argmax(1)
        rational_state = learner.observe(rational_state, game, Episode(states, replies))
        random_state = learner.observe(random_state, game, Episode(states, rng.integers(4, size=3)))
    assert compilations.count("jit(observe_many)") <= 1
    assert learner.contradictions(rational_state) == 0
    assert (jax.jit(learner.thetas)(rational_state, game) @ theta).mean() > 0.9
    assert learner.contradictions(random_state) > 10
    assert np.isfinite(np.concatenate(learner.policy(random_state))).all()
    with pytest.raises(ValueError, match="replies must be"):
        learner.observe(rational_state, game, Episode([0, 0, 0], [0, 4, 0]))


def test_batched_observation_matches_a_custom_learner_that_observes_single_episodes():
    class UnbatchedOptimistic(Learner):
        def start(self, key, game, episodes):
            return Optimistic().start(key, game, episodes)

        def policy(self, state):
            return Optimistic().policy(state)

        def observe(self, state, game, episode):
            return Optimistic().observe(state, game, episode)

    (unbatched,), _ = play_games(UnbatchedOptimistic(), sample_games(1))
    (batched,), _ = play_games(Optimistic(), sample_games(1))
    np.testing.assert_allclose(unbatched[:2], batched[:2], atol=1e-6)
    assert unbatched.mistakes is None


def test_bayesian_rejects_too_many_actions():
    game = Game([np.ones((1, 7, 6))], [], np.arange(42).reshape(7, 6, 1))
    with pytest.raises(ValueError, match="use Optimistic"):
        play(KEYS[0], game, [1], Bayesian())
