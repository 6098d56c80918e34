"""Model-free learners on the game's reduction to an MDP, whose actions are a grid of strategies."""

import abc
import itertools
import math
from typing import Annotated, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt64

from nljax import checks
from nljax._backend.compilation import use_tracing_config
from nljax.checks import Numbers
from nljax.dynamic.game import Game, Policy, require_single_game
from nljax.dynamic.learners.base import Episode, Learner, check_episode
from nljax.sampling.uniform import create_stream, derive_next_stream, sample_uniform

MAX_TABLE_SIZE = 10**7


class QTable(NamedTuple):
    values: Float[Array, "S grid"]
    """−∞ for a strategy with a forbidden action."""
    visits: Float[Array, "S grid"]
    selected: Int[Array, " S"]
    policy: Policy
    stream: UInt64[Array, ""]


class Tabular(Learner):
    """ε-greedy over the strategies whose probabilities are multiples of 1/`resolution`.

    Values start at the maximum return of the remaining layers, so each strategy is tried.
    A state explores with probability `exploration` / √visits, and a value's learning rate is
    1 / updates^`decay`. The defaults are tuned to 10,000 episodes of random games, where that
    optimistic initialization makes exploration almost unnecessary.
    """

    resolution: int = eqx.field(static=True)
    exploration: Float[Array, "..."]
    decay: Float[Array, "..."]

    def __init__(
        self,
        resolution: int = 4,
        *,
        exploration: Annotated[Numbers, ""] = 0.01,
        decay: Annotated[Numbers, ""] = 0.8,
    ) -> None:
        self.resolution = checks.check_count("resolution", resolution)
        self.exploration = jnp.asarray(checks.check_scalar("exploration", exploration))
        self.decay = jnp.asarray(checks.check_scalar("decay", decay))

    @abc.abstractmethod
    def estimate_values(self, values: Float[Array, "H grid"], selected: Array) -> Array:
        """The bootstrap value of each state on an episode's path."""

    @use_tracing_config()
    def start(self, key: PRNGKeyArray, game: Game, episodes: int | Int[Array, ""]) -> QTable:
        n, state_count = len(require_single_game(game).features), sum(game.layers)
        size = math.comb(self.resolution + n - 1, n - 1)
        if state_count * size > MAX_TABLE_SIZE:
            raise ValueError(
                f"{state_count:,} states and {size:,} strategies make a table of over "
                f"{MAX_TABLE_SIZE:,} values; lower the resolution."
            )
        max_rewards = jnp.concatenate([stage.reward.max((1, 2, 3)) for stage in game.stages])
        max_returns = jnp.repeat(jnp.cumsum(max_rewards[::-1])[::-1], np.array(game.layers))
        values = jnp.broadcast_to(max_returns[:, None], (state_count, size))
        if game.allowed is not None:
            forbidden = ~game.allowed @ (_build_grid(n, self.resolution).T > 0)
            values = jnp.where(forbidden, -jnp.inf, values)
        return self._select_policy(game, values, jnp.zeros_like(values), create_stream(key))

    def policy(self, state: QTable) -> Policy:
        return state.policy

    @use_tracing_config()
    def observe(self, state: QTable, game: Game, episode: Episode) -> QTable:
        return self._update_values(state, game, check_episode(episode, game))

    @eqx.filter_jit
    def _update_values(self, state: QTable, game: Game, episode: Episode) -> QTable:
        path = episode.states + game.first_states
        cells = path, state.selected[path]
        rewards = jnp.concatenate([jax.lax.collapse(stage.reward, 0, 2) for stage in game.stages])
        reward = (jnp.concatenate(state.policy)[path] * rewards[path, :, episode.replies]).sum(1)
        target = reward + jnp.append(self.estimate_values(state.values[path], cells[1])[1:], 0)
        visits = state.visits.at[cells].add(1)
        change = (target - state.values[cells]) / visits[cells] ** self.decay
        return self._select_policy(game, state.values.at[cells].add(change), visits, state.stream)

    def _select_policy(self, game: Game, values: Array, visits: Array, stream: Array) -> QTable:
        state_count, size = values.shape
        u_explore, u_index = sample_uniform(stream, jnp.arange(2 * state_count).reshape(2, -1))
        explores = u_explore * jnp.sqrt(visits.sum(1)) < self.exploration
        random_index = (u_index * size).astype(int)
        if game.allowed is not None:
            ranks = (values > -jnp.inf).cumsum(1)
            random_index = (ranks <= u_index[:, None] * ranks[:, -1:]).sum(1)
        selected = jnp.where(explores, random_index, values.argmax(1))
        strategy = jnp.asarray(_build_grid(len(game.features), self.resolution))[selected]
        return QTable(values, visits, selected, game.by_layer(strategy), derive_next_stream(stream))


class Sarsa(Tabular):
    """Bootstraps from the strategy that it played next. See `Tabular` for the options."""

    __init__ = Tabular.__init__

    def estimate_values(self, values: Float[Array, "H grid"], selected: Array) -> Array:
        return values[jnp.arange(len(values)), selected]


class QLearning(Tabular):
    """Bootstraps from the best next strategy. See `Tabular` for the options."""

    __init__ = Tabular.__init__

    def estimate_values(self, values: Float[Array, "H grid"], selected: Array) -> Array:
        return values.max(1)


def _build_grid(n: int, resolution: int) -> Float[np.ndarray, "grid n"]:
    multisets = itertools.combinations_with_replacement(range(n), resolution)
    return np.array([np.bincount(row, minlength=n) for row in multisets]) / resolution
