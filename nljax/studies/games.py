"""A tournament's random or user-supplied games, in batches of one shape."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nljax import checks
from nljax._backend.analysis import analyze_value
from nljax.dynamic import Game, Quantal, follower, random_game
from nljax.dynamic.game import require_single_game
from nljax.montecarlo.levels import assign_kinds
from nljax.studies.cases import check_unique

MAX_GAMES = 10**6


class _RandomBatch(eqx.Module):
    shape: tuple[Any, ...] = eqx.field(static=True)
    rationality: Float[Any, ""] | None

    def get_game_index(self, run: Int[Array, ""]) -> Int[Array, ""]:
        return run

    def get_game(self, key: PRNGKeyArray, run: Int[Array, ""]) -> tuple[Game, Any]:
        game, theta = random_game(key, *self.shape)
        return game, theta if self.rationality is None else Quantal(theta, self.rationality)


class _StackedBatch(eqx.Module):
    indices: Int[Any, " games"]
    """The games' indices in the user's list, which determine their random keys."""
    pairs: Any

    def get_game_index(self, run: Int[Array, ""]) -> Int[Array, ""]:
        return self.indices[run]

    def get_game(self, key: PRNGKeyArray, run: Int[Array, ""]) -> tuple[Game, Any]:
        return jax.tree.map(lambda x: x[run], self.pairs)


class Games(NamedTuple):
    batches: list[Any]
    batch_size: int
    positions: Int[np.ndarray, "*rationality games"]
    """Each game's index in the concatenated batches."""
    max_size: int
    """The array entries of the largest game."""
    attributes: dict[str, Any]
    """The dimensions that all games share, for the result's attributes."""

    def describe_games(self) -> Any:
        """The checkpoint's setting."""
        return [self.attributes, analyze_value(jax.tree.leaves(self.batches)).digest]


def build_random_games(count: Any, rationality: Any, layers: Any, *sizes: int) -> Games:
    count = checks.check_count("games", count, maximum=MAX_GAMES)
    shape = tuple(np.ravel(layers).tolist()), *sizes
    game, _ = jax.eval_shape(lambda: random_game(jax.random.key(0), *shape))
    levels, attributes = np.array(None), _get_shared_attributes([game])
    if rationality is not None:
        levels = np.asarray(checks.check_finite("rationality", rationality))
        unique = check_unique("rationality", levels)
        checks.require_entries("rationality", unique, lambda x: x >= 0, "0 or more")
        attributes |= {} if levels.ndim else {"rationality": float(levels)}
    batches = [_RandomBatch(shape, None if x is None else np.asarray(x)) for x in levels.flat]
    positions = np.arange(levels.size * count).reshape(*levels.shape, count)
    return Games(batches, count, positions, _count_entries(game), attributes)


def batch_games(games_and_thetas: Sequence[Any], max_batch_size: int) -> Games:
    """Group games by shape. A short batch is padded by repeating its last game."""
    checks.check_count("The number of games", len(games_and_thetas), maximum=MAX_GAMES)
    pairs = list(map(_check_pair, games_and_thetas))
    kinds = assign_kinds(pairs)
    size = int(min(max_batch_size, np.bincount(kinds).min()))
    batches, positions = [], np.zeros(len(pairs), int)
    for kind in np.unique(kinds):
        members = np.flatnonzero(kinds == kind)
        for indices in np.split(members, range(size, len(members), size)):
            positions[indices] = len(batches) * size + np.arange(len(indices))
            indices = indices.take(range(size), mode="clip")
            stacked = jax.tree.map(lambda *x: np.stack(x), *(pairs[i] for i in indices))
            batches.append(_StackedBatch(indices, stacked))
    games = [game for game, _ in pairs]
    max_size = max(map(_count_entries, games))
    return Games(batches, size, positions, max_size, _get_shared_attributes(games))


def _check_pair(pair: Any) -> tuple[Game, Any]:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise ValueError("games must be a number, or a list of (game, theta) pairs.")
    game = require_single_game(pair[0])
    return jax.device_get((game, follower.check_follower(pair[1], game.features)))


def _count_entries(game: Game) -> int:
    return sum(x.size for x in jax.tree.leaves(game))


def _get_shared_attributes(games: list[Game]) -> dict[str, Any]:
    names = "layers", "leader_actions", "follower_actions", "features", "horizon"
    shapes = ((game.layers, *game.features.shape, len(game.layers)) for game in games)
    by_name = zip(names, zip(*shapes, strict=True), strict=True)
    return {name: values[0] for name, values in by_name if len(set(values)) == 1}
