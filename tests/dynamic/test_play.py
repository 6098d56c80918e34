import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nljax.dynamic import Bayesian, Fixed, NoiseAware, Optimistic, Random, play, random_game, solve
from tests.dynamic.helpers import KEYS, LAYERS


@jax.jit
def play_traced_policy(game, theta, policy):
    return play(KEYS[0], game, theta, Fixed(policy), 1500)


def test_optimal_policy_has_zero_regret():
    game, theta = random_game(KEYS[0], LAYERS)
    history = play_traced_policy(game, theta, solve(game, theta).policy)
    assert history.ok
    assert np.abs(history.regret).max() < 1e-9


@pytest.mark.parametrize(
    ("learner", "get_estimate"),
    [
        (Optimistic(), lambda state: state.space.particles),
        (Bayesian(), lambda state: state.space.particles),
        (NoiseAware(), lambda state: state.posterior.mode),
    ],
    ids=["Optimistic", "Bayesian", "NoiseAware"],
)
def test_nan_estimate_clears_ok(learner, get_estimate):
    game, theta = random_game(KEYS[0], LAYERS)
    state = learner.start(KEYS[0], game, 300)
    assert all(np.isfinite(layer).all() for layer in learner.policy(state))
    state = eqx.tree_at(get_estimate, state, replace_fn=lambda x: x.at[0].set(jnp.nan))
    assert not play_traced_policy(game, theta, learner.policy(state)).ok


def test_unnormalized_policy_clears_ok():
    class Unnormalized(Random):
        def policy(self, state):
            return [jnp.ones((1, 4))]

    assert not play(KEYS[0], *random_game(KEYS[0], (1,)), Unnormalized(), 5).ok


def test_traced_zero_theta_clears_ok():
    game, theta = random_game(KEYS[0], (1,))
    compute_ok = jax.vmap(lambda theta: play(KEYS[0], game, theta, Random(), 5).ok)
    assert compute_ok(np.outer([1, 0], theta)).tolist() == [True, False]
