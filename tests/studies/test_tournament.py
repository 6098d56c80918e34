import enum
import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import nljax as nl
from nljax.dynamic import Learner, evaluate, play, random_game, solve

ACTION = [0]
SHAPE = {"layers": (1,), "leader_actions": 2, "follower_actions": 2, "features": 2}
draw_game = jax.jit(random_game, static_argnums=(1, 2, 3, 4))


@jax.jit
def compute_regret(game, theta, policy):
    return solve(game, theta).value - evaluate(game, theta, policy).value


class ConstantLearner(Learner):
    """Always plays the action in the global `ACTION`."""

    def start(self, key, game, episodes):
        return game.by_layer(jnp.zeros((sum(game.layers), 2)).at[:, ACTION[0]].set(1))

    def policy(self, state):
        return state

    def observe(self, state, game, episode):
        return state


def test_custom_games_of_mixed_shapes_with_checkpoint_and_executor(tmp_path):
    keys = jax.random.split(jax.random.key(0), 5)
    games = [draw_game(key, (1,) * (1 + n % 2), 2, 2, 2) for n, key in enumerate(keys)]
    tournament = functools.partial(
        nl.tournament, {"mine": ConstantLearner()}, games=games, episodes=10
    )

    def compute_regrets():
        policies = [ConstantLearner().start(None, game, 10) for game, _ in games]
        pairs = zip(games, policies, strict=True)
        return [compute_regret(*pair, policy).item() for pair, policy in pairs]

    ACTION[0] = 0
    with ThreadPoolExecutor(1) as executor:
        result = tournament(checkpoint=tmp_path / "checkpoint", executor=executor)
    np.testing.assert_allclose(
        result.regret[0, :, -1], 10 * np.array(compute_regrets()), atol=1e-12
    )
    xr.testing.assert_identical(tournament(checkpoint=tmp_path / "checkpoint"), result)
    assert result.ok.all()
    assert nl.plot.regret(result.sel(learner="mine", game=1)).axes[0].get_title() == "one game"
    assert nl.plot.reward(result).axes[0].get_ylabel() == "reward per episode"
    with pytest.raises(ValueError, match="differs in games"):
        tournament(games=games[::-1], checkpoint=tmp_path / "checkpoint")

    ACTION[0] = 1
    first = tournament(games=games[:1]).regret[0, 0, -1].item()
    assert first == pytest.approx(10 * compute_regrets()[0], abs=1e-12)
    assert first != result.regret[0, 0, -1]
    with pytest.raises(ValueError, match="computes something else"):
        tournament(checkpoint=tmp_path / "checkpoint")
    with pytest.raises(ValueError, match=r"list of \(game, theta\) pairs"):
        tournament(games=[games[0][0]])
    with pytest.raises(ValueError, match="have their own shapes"):
        tournament(features=2)


def test_play_retraces_a_learner_after_a_global_changes():
    key = jax.random.key(0)
    game, theta = draw_game(key, (1,), 2, 2, 2)
    for ACTION[0] in (0, 1):
        assert play(key, game, theta, ConstantLearner(), 10).state[0].argmax() == ACTION[0]


def test_random_games_resume_and_match_play(tmp_path):
    learner = nl.dynamic.Random()
    tournament = functools.partial(nl.tournament, {"": learner}, episodes=50, seed=3, **SHAPE)
    tournament(games=9, checkpoint=tmp_path / "checkpoint")
    result = tournament(games=20, checkpoint=tmp_path / "checkpoint")

    def play_game(number):
        game_key, play_key = jax.random.split(jax.random.fold_in(jax.random.key(3), number))
        return play(play_key, *random_game(game_key, **SHAPE), learner, 50)

    histories = jax.jit(jax.vmap(play_game))(np.arange(20))
    (actual,), (expected,) = (nl.plot.regret(x).axes[0].lines for x in (result, {"": histories}))
    np.testing.assert_allclose(actual.get_xydata(), expected.get_xydata())
    np.testing.assert_allclose(result.reward[0, :, -1], histories.reward.sum(1))
    assert nl.plot.reward(histories).axes[0].get_title() == "mean of 20 games"


@pytest.mark.parametrize(("mixin", "expected"), [(str, ["a", "b"]), (None, ["FIRST", "SECOND"])])
def test_enum_members_name_learners(mixin, expected):
    names = enum.Enum("Name", {"FIRST": "a", "SECOND": "b"}, type=mixin)
    learners = dict.fromkeys(names, nl.dynamic.Random())
    result = nl.tournament(learners, games=2, episodes=50, **SHAPE)
    assert result.learner.values.tolist() == expected


def test_tuple_is_rejected_as_a_learner_name():
    with pytest.raises(ValueError, match="learners must be named by strings or numbers"):
        nl.tournament({("random", 1): nl.dynamic.Random()})
