"""A learner for a follower who is not exactly rational."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt64

from nljax import checks
from nljax._backend.compilation import use_tracing_config
from nljax._backend.special import normal_quantile
from nljax.dynamic import follower, quantal
from nljax.dynamic.game import Game, Policy, require_single_game
from nljax.dynamic.learners.base import Episode, SkippingLearner, mask_until_due, propagate_nan
from nljax.dynamic.learners.posterior import Posterior
from nljax.sampling import uniform

_REPLAN_DIVISOR = 8
"""Replan whenever the episode count has grown by 1/8."""

_SURPRISAL_THRESHOLD = 6.0
"""Also replan once the excess surprisal passes this many nats (400 to 1) plus 2 standard errors."""

_ASCENT_STEPS = 4
"""Each plan is warm-started from the last, so a few steps are enough."""

_START_MARGIN = 3.0
"""In logits. It leaves a rival reply a probability of 5%."""

_DRAW_SCALE, _CENTRE_SCALE = 0.2, 0.3
"""The standard deviations of the draws and of their centre, relative to the posterior's. At a draw
scale of 1, a plan avoids every uncertain reply, so the uncertainty persists, and the regret is four
times as large at rationality 100. With a fixed centre, a game of few states may never explore."""


class Estimate(NamedTuple):
    posterior: Posterior
    policy: Policy
    surprisal: Float[Array, "S m"]
    """−log of each reply's predicted probability, less its mean."""
    reply_counts: Float[Array, "S m"]
    """Under the current policy."""
    episode_count: Int[Array, ""]
    deadline: Int[Array, ""]
    stream: UInt64[Array, ""]


class NoiseAware(SkippingLearner):
    """Learn a `Quantal` follower, and play the best policy on average over the posterior.

    The replies are a logit in φ = rationality·θ, so they identify only φ. The learner takes
    `draws` of φ from a narrowed normal approximation to its posterior, and plans again whenever
    the episodes have grown by an eighth or the replies are improbable. Against a rational
    follower its φ keeps growing, so it goes on learning.
    """

    draws: int = eqx.field(static=True)

    def __init__(self, draws: int = 8) -> None:
        self.draws = checks.check_count("draws", draws, maximum=1024)

    @use_tracing_config()
    def start(self, key: PRNGKeyArray, game: Game, episodes: int | Int[Array, ""]) -> Estimate:
        checks.check_key(key)
        checks.check_integers("episodes", episodes, 1, 10**12)
        return _init_estimate(key, require_single_game(game))

    def policy(self, state: Estimate) -> Policy:
        return propagate_nan(state.policy, jnp.isfinite(state.posterior.mode).all(-1))

    def phi(self, state: Estimate, game: Game) -> Float[Array, " p"]:
        """Its estimate of rationality·θ, in the units of `game.features`."""
        return state.posterior.mode / follower.compute_units(game.features)

    @eqx.filter_jit
    def observe_many(
        self, state: Estimate, game: Game, episodes: Episode, most: Array | int
    ) -> tuple[Estimate, Array]:
        visits = episodes.states + game.first_states, episodes.replies
        offsets = jnp.arange(1, len(episodes.states) + 1)
        past, new = state.reply_counts * state.surprisal, state.surprisal[visits]
        surprisal = past.sum() + new.sum(1).cumsum()
        stderr = jnp.sqrt((past * state.surprisal).sum() + (new**2).sum(1).cumsum())
        due = surprisal > _SURPRISAL_THRESHOLD + 2 * stderr
        due |= state.episode_count + offsets >= state.deadline
        mask = mask_until_due(due, most)
        counts = state.reply_counts.at[visits].add(1.0 * mask[:, None])
        state = state._replace(reply_counts=counts, episode_count=state.episode_count + mask.sum())
        state = lax.cond((due & mask).any(), lambda: self._update_plan(state, game), lambda: state)
        return state, mask.sum()

    def _update_plan(self, state: Estimate, game: Game) -> Estimate:
        features, last = follower.standardize_features(game.features), jnp.concatenate(state.policy)
        posterior = state.posterior.add_replies(features, last, state.reply_counts)
        noise = self._sample_noise(state.stream, features.shape[-1])
        logits = features @ (posterior.mode[:, None] + posterior.root.T @ noise)

        q = quantal.back_up(game, quantal.predict_replies(logits, last[:, None])).q
        by_reply = quantal.induce_replies(game, q, logits[..., 0], jnp.asarray(_START_MARGIN))
        starts = [last[:, None], by_reply, _sample_strategy(game, state.stream)[:, None]]
        strategy = quantal.run_ascent(game, logits, jnp.concatenate(starts, 1), _ASCENT_STEPS)

        probs = quantal.predict_replies(logits, strategy[:, None]).reply_probs[:, 0]
        surprisal = -jnp.log(probs + 1e-12)
        return state._replace(
            posterior=posterior,
            policy=game.by_layer(strategy),
            surprisal=surprisal - (probs * surprisal).sum(1, keepdims=True),
            reply_counts=jnp.zeros_like(state.reply_counts),
            deadline=state.episode_count + state.episode_count // _REPLAN_DIVISOR + 1,
            stream=uniform.derive_next_stream(state.stream),
        )

    def _sample_noise(self, stream: UInt64[Array, ""], p: int) -> Float[Array, "p draws"]:
        """Antithetic pairs around a random centre."""
        pair, is_mirrored = np.divmod(np.arange(self.draws), 2)
        counters = jnp.asarray(pair * p + np.arange(p)[:, None])
        u = uniform.sample_uniform(stream, self.draws * p + jnp.arange(p)[:, None])
        centre = normal_quantile(u)
        offsets = normal_quantile(uniform.sample_uniform(stream, counters)) * (1 - 2 * is_mirrored)
        return _CENTRE_SCALE * centre + _DRAW_SCALE * offsets


def _sample_strategy(game: Game, stream: UInt64[Array, ""]) -> Float[Array, "S n"]:
    """The weights are skewed, since the best strategies use few actions."""
    weights = uniform.sample_reserved_uniform(stream, len(game.features)) ** 4
    return game.restricted(weights[None])[:, 0]


@jax.jit
def _init_estimate(key: PRNGKeyArray, game: Game) -> Estimate:
    stream = uniform.create_stream(key)
    zeros = jnp.zeros((sum(game.layers), game.features.shape[1]))
    policy, zero = game.by_layer(_sample_strategy(game, stream)), jnp.zeros((), int)
    prior = Posterior.from_prior(game)
    return Estimate(prior, policy, zeros, zeros, zero, zero + 1, uniform.derive_next_stream(stream))
