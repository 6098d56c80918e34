import jax
import numpy as np
import pytest
from scipy.optimize import linprog

import nljax as nl
from nljax import dynamic
from nljax.dynamic import Game, evaluate, play, random_game, solve

KEYS = jax.random.split(jax.random.key(3), 8)


def sample_masked_game(key, layers, n):
    """Forbidden actions get NaN rewards and zero transitions, which `Game` must ignore."""
    game, theta = random_game(key, layers, n, n, 3)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    masks = [
        (rng.random((s, n)) < 0.5) | np.eye(n, dtype=bool)[rng.integers(n, size=s)] for s in layers
    ]
    reward, transition = jax.device_get((game.reward, game.transition))
    reward = [np.where(m[..., None], r, np.nan) for r, m in zip(reward, masks, strict=True)]
    transition = [m[..., None, None] * t for t, m in zip(transition, masks, strict=False)]
    return Game(reward, transition, game.features, available=masks), theta


def solve_with_linprog(game, theta):
    reward, transition, available = jax.device_get((game.reward, game.transition, game.available))
    utility, value = np.asarray(game.features) @ np.asarray(theta), None
    n, m = utility.shape
    for h in reversed(range(len(game.layers))):
        q = reward[h] + (0 if value is None else transition[h] @ value)
        value = np.full(len(q), -np.inf)
        for s, b in np.ndindex(len(q), m):
            rival_gaps = (utility - utility[:, [b]]).T
            bounds = [(0, int(flag)) for flag in available[h][s]]
            result = linprog(-q[s, :, b], rival_gaps, np.zeros(m), np.ones((1, n)), 1, bounds)
            value[s] = max(value[s], -result.fun) if result.success else value[s]
    return value[0]


@pytest.mark.parametrize("n", [3, 7], ids=["vertex_enumeration", "simplex"])
def test_solve_matches_linear_programs(n):
    for key in KEYS[:4]:
        game, theta = sample_masked_game(key, (2, 2), n)
        solution = solve(game, theta)
        np.testing.assert_allclose(solution.value, solve_with_linprog(game, theta), atol=1e-8)
        np.testing.assert_allclose(evaluate(game, theta, solution.policy).value, solution.value)


@pytest.mark.parametrize(
    ("learner", "max_late_regret"),
    [(dynamic.Bayesian(), 0.01), (dynamic.Sarsa(exploration=1), 0.3), (dynamic.Random(), None)],
    ids=["Bayesian", "Sarsa", "Random"],
)
def test_no_learner_plays_a_forbidden_action(learner, max_late_regret):
    """A forbidden action would clear `ok`. The patrol notebook runs the other learners."""
    for key in KEYS:
        game, theta = sample_masked_game(key, (2,), 3)
        history = play(key, game, theta, learner, 2000)
        assert history.ok
        assert not np.asarray(learner.policy(history.state)[0])[~np.asarray(game.allowed)].any()
        late_regret = np.asarray(history.regret)[-500:].mean()
        assert late_regret > -1e-9
        if max_late_regret is not None:
            assert late_regret < max_late_regret


def test_forbidden_policies_and_states_without_an_action_are_rejected():
    game, theta = nl.examples.patrol(steps=2)
    uniform = [np.full((size, 6), 1 / 6) for size in game.layers]
    with pytest.raises(ValueError, match=r"not available, but policy\[0\]\[0, 3\]"):
        evaluate(game, theta, uniform)
    assert np.isnan(jax.jit(evaluate)(game, theta, uniform).value)
    arrays = game.reward, game.transition, game.features
    with pytest.raises(ValueError, match="State 4 of layer 1 has no available action"):
        Game(*arrays, [game.available[0], game.available[1].at[4].set(False)])
    with pytest.raises(ValueError, match="available needs one array per layer"):
        Game(*arrays, game.available[:1])


def test_patrol_allows_only_adjacent_sites():
    park = nl.examples.Park(
        [(0, 0), (1, 0), (2, 0)], [1, 1, 9], [(0, 1), (1, 2)], (2, 0), station=0
    )
    game, theta = nl.examples.patrol(park, steps=2, capture=1)
    assert game.available[1].tolist() == [[True, True, False], [True] * 3, [False, True, True]]
    # Site 2 has the highest value but is not adjacent to the station, so the first move is to 1.
    assert solve(game, theta).policy[0].tolist() == [[0, 1, 0]]
    np.testing.assert_allclose(solve(game, theta).value, solve_with_linprog(game, theta))
