"""The dynamic learners against NumPy and HiGHS. Run with `python -m benchmarks.dynamic`."""

import jax
import numpy as np

import nljax as nl
from benchmarks.common import open_process_pool, print_header, print_row, time_call
from nljax._backend.device import count_cores
from nljax.dynamic import Bayesian, Game, NoiseAware, Optimistic, play, random_game
from tests.references import dynamic_reference

EPISODES, SEED = 10_000, 4242


def to_reference_game(game, theta):
    reward, transition = ([np.array(x) for x in part] for part in (game.reward, game.transition))
    return dynamic_reference.Game(reward, transition, np.array(game.features), np.array(theta))


def compute_reference_regret(game):
    regret, _ = dynamic_reference.run_learner(
        np.random.default_rng(0), game, EPISODES, 5 / EPISODES, 16
    )
    return regret.sum()


def report_regrets():
    print_header(
        "p", "learner", "summed regret", "standard error", "worst game", "ms a game", "first, s"
    )
    for p in (2, 4, 8):
        for learner in (Optimistic(), Bayesian()):
            arguments = {"learners": {"": learner}, "features": p, "seed": SEED}
            first_seconds, _ = time_call(nl.tournament, games=2, repeats=1, **arguments)
            seconds, result = time_call(nl.tournament, games=256, repeats=1, **arguments)
            assert result.ok.all()
            regret = result.regret.values[0, :, -1]
            name = type(learner).__name__
            stderr = f"{regret.std() / 16:.2f}"
            print_row(p, name, regret.mean(), stderr, regret.max(), seconds / 0.256, first_seconds)


def compare_with_reference():
    """The reference plays one game on each core; nljax plays those same games many times."""
    keys = jax.random.split(jax.random.key(SEED), 256)
    games = [random_game(key) for key in keys[: count_cores()]]
    with open_process_pool() as pool:
        warmup_game = to_reference_game(*random_game(keys[0], (1,)))
        list(pool.map(compute_reference_regret, [warmup_game] * len(games)))
        jobs = [to_reference_game(*game) for game in games]
        reference_seconds, expected = time_call(
            lambda: list(pool.map(compute_reference_regret, jobs)), repeats=1
        )
    actual = np.array(
        [[play(k, *game, Optimistic()).regret.sum() for k in keys[:32]] for game in games]
    )
    assert (np.abs(actual.mean(1) - expected) < 4 * actual.std(1)).all(), (actual.mean(1), expected)
    nl.tournament({"": Optimistic()}, games=2, seed=SEED)
    tournament_seconds, _ = time_call(
        nl.tournament, {"": Optimistic()}, games=256, seed=SEED, repeats=1
    )
    play_batch = jax.jit(jax.vmap(lambda key: play(key, *random_game(key), Optimistic()).regret))
    vmap_seconds, _ = time_call(play_batch.lower(keys[:64]).compile(), keys[:64], repeats=1)
    print_header("program", "games a second", "× reference", "regret in the reference's games")
    reference_rate = len(games) / reference_seconds
    tournament_rate, vmap_rate = 256 / tournament_seconds, 64 / vmap_seconds
    print_row("reference", f"{reference_rate:.3f}", 1.0, np.mean(expected))
    print_row("tournament", tournament_rate, tournament_rate / reference_rate, actual.mean())
    print_row("vmap of play", vmap_rate, vmap_rate / reference_rate, "")


def build_integer_game(rng, max_theta=2):
    """Two layers with n = m = 3, p = 2, features of 0, 1 or 2, and deterministic transitions."""
    reward = [rng.integers(0, 5, (states, 3, 3)) for states in (1, 2)]
    transition, theta = [np.eye(2)[rng.integers(0, 2, (1, 3, 3))]], np.zeros(2)
    while not theta.any():
        theta = 1.0 * rng.integers(-max_theta, max_theta + 1, 2)
    return Game(reward, transition, rng.integers(0, 3, (3, 3, 2))), theta


def report_ties():
    print_header("θ up to", "learner", "games of 1,000 that stall", "of those, ok", "summed regret")
    for max_theta in (2, 5):
        rng = np.random.default_rng(SEED)
        games = [build_integer_game(rng, max_theta) for _ in range(1000)]
        result = nl.tournament({"Optimistic": Optimistic(), "Bayesian": Bayesian()}, games=games)
        final_regret = result.regret.diff("episode")[..., -1] / result.episode.diff("episode")[-1]
        for name in result.learner.values:
            is_stalled, scores = final_regret.sel(learner=name) > 0.02, result.sel(learner=name)
            counts = int(is_stalled.sum()), int((is_stalled & scores.ok).sum())
            print_row(max_theta, name, *counts, float(scores.regret[:, -1].mean()))


def report_quantal_followers():
    print_header("NoiseAware against", "summed regret", "standard error", "worst game", "ms a game")
    for rationality in (10, 100, None):
        arguments = {"learners": {"": NoiseAware()}, "rationality": rationality, "seed": SEED}
        nl.tournament(games=2, **arguments)
        seconds, result = time_call(nl.tournament, games=256, repeats=1, **arguments)
        assert result.ok.all()
        regret = result.regret.values[0, :, -1]
        stderr = f"{regret.std() / 16:.2f}"
        print_row(rationality or "rational", regret.mean(), stderr, regret.max(), seconds / 0.256)


def report_scaling():
    print_header("learner", "n = m", "p", "states", "first call, s", "s a game", "summed regret")
    small_layers, large_layers = (1, 2, 4, 8, 16), (1, 111, 111, 111, 111, 111, 111, 111, 111, 111)
    for learner, n, p, layers in [
        (Optimistic(), 6, 6, small_layers),
        (Optimistic(), 10, 10, small_layers),
        (Optimistic(), 4, 4, large_layers),
        (Bayesian(), 6, 6, small_layers),
        (NoiseAware(), 10, 10, small_layers),
    ]:
        key = jax.random.key(SEED)
        game = random_game(key, layers, n, n, p)
        first_seconds, history = time_call(play, key, *game, learner, repeats=1)
        warm_seconds = first_seconds
        if first_seconds < 60:
            warm_seconds, _ = time_call(play, key, *game, learner, repeats=1)
        assert history.ok
        name, regret = type(learner).__name__, float(history.regret.sum())
        print_row(name, n, p, sum(layers), first_seconds, f"{warm_seconds:.2f}", regret)


if __name__ == "__main__":
    report_regrets()
    compare_with_reference()
    report_ties()
    report_quantal_followers()
    report_scaling()
