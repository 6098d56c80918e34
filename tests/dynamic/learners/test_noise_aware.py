import jax
import numpy as np

from nljax.dynamic import NoiseAware, Quantal, follower, play
from tests.dynamic.helpers import QUANTAL_KEYS, sample_restricted_game


def test_posterior_covers_theta_times_rationality():
    learner, regrets = NoiseAware(), []
    estimate_phi, compute_units = jax.jit(learner.phi), jax.jit(follower.compute_units)
    for key in QUANTAL_KEYS:
        game, theta = sample_restricted_game(key)
        history = play(key, game, Quantal(theta, 10), learner, 5000)
        phi, units = jax.device_get(
            (estimate_phi(history.state, game), compute_units(game.features))
        )
        root = np.asarray(history.state.posterior.root)
        assert np.linalg.norm(np.linalg.solve(root.T, (phi - 10 * theta) * units)) < 4.5
        assert history.ok
        regrets.append(np.asarray(history.regret).sum())
    assert 0 < np.mean(regrets) < 10


def test_regret_decreases_against_a_rational_follower():
    histories = [
        play(key, *sample_restricted_game(key), NoiseAware(), 5000) for key in QUANTAL_KEYS
    ]
    regret = np.mean([history.regret for history in histories], 0)
    assert regret[-1000:].mean() < 0.5 * regret[50:200].mean() < 0.05
