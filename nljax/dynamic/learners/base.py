"""The learner interface, and the non-adaptive baselines `Fixed` and `Random`."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from nljax import checks
from nljax._backend.compilation import use_tracing_config
from nljax.checks import Numbers
from nljax.dynamic.game import Game, Policy, flatten_policy
from nljax.sampling.uniform import create_stream, derive_next_stream, sample_uniform


class Episode(NamedTuple):
    """The leader's observations in each layer. nljax's learners need only the first two."""

    states: Annotated[Any, " H"]
    """Indices within each layer."""
    replies: Annotated[Any, " H"]
    actions: Annotated[Any, " H"] = None
    rewards: Annotated[Any, " H"] = None


def check_episode(episode: Any, game: Game) -> Episode:
    if not isinstance(episode, Episode):
        raise ValueError("episode must be an Episode(states, replies).")
    states = checks.check_integers("states", episode.states, 0, max(game.layers) - 1)
    replies = checks.check_integers("replies", episode.replies, 0, game.features.shape[1] - 1)
    if not states.shape == replies.shape == (len(game.layers),):
        raise ValueError(f"An episode needs {len(game.layers)} states and replies, one per layer.")
    layer_sizes = np.array(game.layers)
    checks.require_entries("states", states, lambda s: s < layer_sizes, "within its layer")
    return Episode(states, replies)


class Learner(eqx.Module):
    """Subclass this with three pure methods, which JAX traces. A learner never sees θ."""

    lookahead: ClassVar[int] = 1
    """The batch size of the episodes that `play` passes to `observe_many`."""

    @abc.abstractmethod
    def start(self, key: PRNGKeyArray, game: Game, episodes: int | Int[Array, ""]) -> Any:
        """The state before any episode: a pytree of arrays."""

    @abc.abstractmethod
    def policy(self, state: Any) -> Policy:
        """The policy for the next episode."""

    @abc.abstractmethod
    def observe(self, state: Any, game: Game, episode: Episode) -> Any:
        """The state after an episode that was played with `policy(state)`."""

    def observe_many(
        self, state: Any, game: Game, episodes: Episode, most: Array | int
    ) -> tuple[Any, Array | int]:
        """Observe up to `most` episodes, until the policy changes; return the state and count."""
        return self.observe(state, game, Episode(*(field[0] for field in episodes))), 1

    def expected_replies(self, state: Any) -> tuple[Array, ...] | None:
        """The predicted reply in each layer's states, or None if it predicts none."""
        return None

    def contradictions(self, state: Any) -> Array | int:
        """How often no θ was consistent with the observed replies."""
        return 0


class SkippingLearner(Learner):
    """A learner whose policy seldom changes. Subclasses implement `observe_many`, not `observe`."""

    lookahead: ClassVar[int] = 256

    @use_tracing_config()
    def observe(self, state: Any, game: Game, episode: Episode) -> Any:
        batch = jax.tree.map(lambda x: x[None], check_episode(episode, game))
        return self.observe_many(state, game, batch, 1)[0]


def mask_until_due(due: Bool[Array, " B"], max_count: Array | int) -> Bool[Array, " B"]:
    """The episodes to observe: up to `max_count`, and none after the first that is `due`."""
    indices = jnp.arange(len(due))
    return (indices <= jnp.where(due, indices, len(due)).min()) & (indices < max_count)


def propagate_nan(policy: Policy, is_valid: Bool[Array, "..."]) -> Policy:
    """Replace `policy` with NaN unless `is_valid`, so that `play` reports a NaN regret."""
    return tuple(jnp.where(is_valid[..., None, None], layer, jnp.nan) for layer in policy)


def require_learner(learner: Any) -> None:
    if not isinstance(learner, Learner):
        raise ValueError(f"learner must be a Learner, such as Optimistic(), not {learner!r:.60}.")


class Fixed(Learner):
    """Always the same policy. `Fixed(solve(game, theta).policy)` is the optimal one."""

    strategies: Sequence[Annotated[Numbers, "S n"]] = eqx.field(converter=checks.copy_if_numpy)
    lookahead: ClassVar[int] = 1024

    def start(self, key: PRNGKeyArray, game: Game, episodes: int | Int[Array, ""]) -> Policy:
        return game.by_layer(flatten_policy(game, self.strategies))

    def policy(self, state: Any) -> Policy:
        return state

    def observe(self, state: Any, game: Game, episode: Episode) -> Policy:
        return state

    def observe_many(
        self, state: Any, game: Game, episodes: Episode, most: Array | int
    ) -> tuple[Policy, Array]:
        return state, jnp.minimum(len(episodes.states), most)


class Random(Learner):
    """A new strategy in every state and episode, uniform over those that are allowed."""

    def start(self, key: PRNGKeyArray, game: Game, episodes: int | Int[Array, ""]) -> Any:
        return self.observe((create_stream(key), None), game, Episode(None, None))

    def policy(self, state: Any) -> Policy:
        return state[1]

    def observe(self, state: Any, game: Game, episode: Episode) -> Any:
        shape = sum(game.layers), len(game.features)
        weights = jnp.log(sample_uniform(state[0], jnp.arange(np.prod(shape)).reshape(shape)))
        weights = weights if game.allowed is None else jnp.where(game.allowed, weights, 0)
        return derive_next_stream(state[0]), game.by_layer(weights / weights.sum(1, keepdims=True))
