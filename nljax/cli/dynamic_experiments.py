"""The experiments of `nljax dynamic`."""

import functools
import math

import jax
import xarray as xr
from matplotlib.figure import Figure

import nljax as nl
from nljax.cli.output import print_table
from nljax.dynamic import Bayesian, NoiseAware, Optimistic, QLearning, Random, Sarsa

_FEATURES = (2, 4, 8)
_LAYERS = ((1, 2, 2, 2, 2), (1, 2, 4, 4, 4), (1, 2, 4, 8, 8), (1, 2, 4, 8, 16))
_RATIONALITIES = (1000, 100, 10, 1)

_LEARNERS = {
    "Optimistic": Optimistic(),
    "Bayesian": Bayesian(),
    "SARSA": Sarsa(),
    "Q-learning": QLearning(),
    "random": Random(),
}
_QUANTAL_LEARNERS = _LEARNERS | {"NoiseAware": NoiseAware()}

Tournament = functools.partial[xr.Dataset]


def _vary_features(play: Tournament) -> tuple[xr.Dataset, Figure]:
    parts = [play({f"p = {p}": Optimistic()}, features=p, layers=_LAYERS[-1]) for p in _FEATURES]
    result = xr.concat(parts, "learner").assign_attrs(features=_FEATURES)
    games = (nl.dynamic.random_game(jax.random.key(0), features=p)[0] for p in _FEATURES)
    bounds = [nl.dynamic.regret_bound(game, result.episode.values, d=1) for game in games]
    return result, nl.plot.regret(result, bound=result.regret.mean("game").copy(data=bounds))


def _vary_layers(play: Tournament) -> tuple[xr.Dataset, Figure]:
    parts = [play({str(layers): Optimistic()}, layers=layers) for layers in _LAYERS]
    result = xr.concat(parts, "learner").assign_attrs(layers="see learner")
    return result, nl.plot.regret(result)


def _vary_learner(play: Tournament) -> tuple[xr.Dataset, Figure]:
    result = play(_LEARNERS | {"optimal": "optimal"}, layers=_LAYERS[0])
    return result, nl.plot.reward(result)


def _vary_rationality(play: Tournament) -> tuple[xr.Dataset, Figure]:
    """Divide `games` among the rationality levels, since a quantal follower is slow to play."""
    games = math.ceil(play.keywords["games"] / len(_RATIONALITIES))
    result = play(_QUANTAL_LEARNERS, games=games, layers=_LAYERS[0], rationality=_RATIONALITIES)
    return result, nl.plot.rationality(result)


EXPERIMENTS = {
    "features": _vary_features,
    "layers": _vary_layers,
    "learners": _vary_learner,
    "rationality": _vary_rationality,
}


def print_scores(result: xr.Dataset, name: str) -> None:
    if "rationality" in result.dims:
        for level in result.rationality.values:
            print_scores(result.sel(rationality=level), f"{name} {level:g}")
        return
    final, games = result.isel(episode=-1), result.sizes["game"]
    rows = []
    for learner in result.learner.values:
        scores = final.sel(learner=learner)
        regret, mistakes = scores.regret.values, scores.mistakes.values.mean()
        regret_cell = f"{regret.mean():z,.1f} ± {regret.std() / games**0.5:,.1f}"
        reward_cell = f"{scores.reward.values.mean() / (final.episode.item() * result.horizon):.4f}"
        mistakes_cell = "-" if math.isnan(mistakes) else f"{mistakes:,.1f}"
        failed_count = games - scores.ok.values.sum()
        rows.append([str(learner), regret_cell, reward_cell, mistakes_cell, str(failed_count)])
    title = f"{name}: means of {games} games, over {final.episode.item():,} episodes"
    print_table(title, ["", "summed regret", "reward per step", "mistakes", "failed"], rows)
