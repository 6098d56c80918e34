"""Play a learner against a follower, and score every episode exactly."""

from __future__ import annotations

import math
from typing import Annotated, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt64

from nljax import checks
from nljax._backend.compilation import cached_jit, detect_changes
from nljax._backend.device import is_cpu
from nljax._backend.tiers import SINGLE_THREAD_OPTIONS
from nljax.checks import Numbers
from nljax.dynamic import follower
from nljax.dynamic.follower import Quantal
from nljax.dynamic.game import Game, flatten_policy, require_single_game, scan_layers
from nljax.dynamic.learners import ties
from nljax.dynamic.learners.base import Episode, Fixed, Learner, require_learner
from nljax.dynamic.solution import evaluate_policy, solve
from nljax.numerics.implicit import forbid_derivatives
from nljax.sampling.uniform import create_stream, derive_next_stream, sample_uniform

MAX_EPISODES = 10**7
_REPORT_COUNT = 60


class History(NamedTuple):
    """The exact scores of each episode, as `play` returns them."""

    regret: Float[Array, " episodes"]
    """The optimal value less the exact value of each episode's policy."""
    reward: Float[Array, " episodes"]
    """The leader's realized reward in each episode."""
    mistakes: Int[Array, " episodes"] | None
    """Steps whose predicted reply was not a best reply; None if the learner predicts none."""
    optimum: Float[Array, ""]
    contradictions: Int[Array, ""]
    """How often no θ was consistent with the observed replies."""
    state: Any
    """The learner's state at the end."""
    stalled: Bool[Array, "..."]
    """Whether the optimum needs an exact tie that the learner never achieved."""

    @property
    def ok(self) -> Bool[Array, "..."]:
        return (self.contradictions == 0) & ~self.stalled & jnp.isfinite(self.regret).all(-1)


def play(
    key: PRNGKeyArray,
    game: Game,
    theta: Annotated[Numbers, " p"] | Quantal,
    learner: Learner,
    episodes: int | float = 10_000,
) -> History:
    """Let a learner play `episodes` times. θ or a `Quantal` is used only to reply and to score.

    Use `jax.vmap` to play many games in one call.
    """
    checks.check_key(key)
    theta = follower.check_follower(theta, require_single_game(game).features)
    require_learner(learner)
    episodes = checks.check_count("episodes", episodes, maximum=MAX_EPISODES)
    if isinstance(learner, Fixed):
        learner = Fixed(game.by_layer(flatten_policy(game, learner.strategies)))
    detect_changes(_call_learner_methods, learner, key, game, episodes)
    return _play_games(key, game, jax.tree.map(jnp.asarray, theta), learner, episodes)


def compute_report_episodes(episodes: int) -> Int[np.ndarray, " reports"]:
    """The log-spaced episodes at which scores are reported."""
    return np.unique(np.geomspace(1, episodes, _REPORT_COUNT).round().astype(int))


def _call_learner_methods(learner: Learner, key: PRNGKeyArray, game: Game, episodes: int) -> Any:
    state = learner.start(key, game, episodes)
    zeros = jnp.zeros((learner.lookahead, len(game.layers)), int)
    batch = Episode(zeros, zeros, zeros, zeros.astype(float))
    outputs = learner.policy(state), learner.expected_replies(state), learner.contradictions(state)
    return outputs, learner.observe_many(state, game, batch, jnp.asarray(episodes))


# Always optimized: a change in rounding could flip a learner's choice, and so all later episodes.
@cached_jit(passes=math.inf, options=SINGLE_THREAD_OPTIONS)
def _play_games(
    key: PRNGKeyArray, game: Game, theta: Any, learner: Learner, episodes: int
) -> History:
    arrays, static = eqx.partition(learner, eqx.is_array)
    message = "play has no derivative, since it samples replies; differentiate solve or evaluate."
    game, theta, arrays = forbid_derivatives(message, (game, theta, arrays))

    def play_game(key: PRNGKeyArray, game: Game, theta: Any, arrays: Any) -> History:
        return _play_game(key, game, theta, eqx.combine(arrays, static), episodes)

    # Under vmap, every game would replan whenever one does. Only a GPU has the lanes for that.
    is_sequential = learner.lookahead > 1 and is_cpu()
    return (sequential_vmap(play_game) if is_sequential else play_game)(key, game, theta, arrays)


def _play_game(
    key: PRNGKeyArray, game: Game, theta: Any, learner: Learner, episodes: int
) -> History:
    learner_key, simulation_key = jax.random.split(key)
    stream, optimum = create_stream(simulation_key), solve(game, theta).value
    is_quantal = isinstance(theta, Quantal)
    gaps = follower.compute_gaps(game.features, theta.theta if is_quantal else theta)
    transition_cdfs = [stage.transition.cumsum(-1)[..., :-1] for stage in game.stages]

    def play_batch(state: Any, start: Array) -> tuple[Any, Array | int, tuple[Any, ...]]:
        """Return the next state, the number of episodes observed, and the batch's scores."""
        strategy = flatten_policy(game, learner.policy(state))
        value, reply_probs = evaluate_policy(game, theta, strategy)
        indices = start + jnp.arange(learner.lookahead)
        batch = _sample_episodes(stream, indices, game, transition_cdfs, strategy, reply_probs)
        mistakes = None
        if (expected := learner.expected_replies(state)) is not None:
            is_best = follower.find_best_replies(gaps, strategy)
            is_mistake = ~is_best[jnp.arange(len(strategy)), jnp.concatenate(expected)]
            mistakes = is_mistake[batch.states + game.first_states].sum(1, dtype=jnp.int32)
        scores = jnp.full(indices.shape, optimum - value), batch.rewards.sum(1), mistakes
        return *learner.observe_many(state, game, batch, episodes - start), scores

    state = learner.start(learner_key, game, episodes)
    run_loop = _scan_episodes if learner.lookahead == 1 else _loop_over_batches
    state, (regret, reward, mistakes) = run_loop(play_batch, state, episodes)
    contradictions = jnp.asarray(learner.contradictions(state))
    stalled = jnp.array(False)
    if not is_quantal:
        strategy = flatten_policy(game, learner.policy(state))
        loss = ties.compute_missed_tie_loss(game, gaps, strategy, optimum)
        # The last policy may be a probe, so the regret of the last 10% must show the loss too.
        stalled = (loss > 0) & (regret[-max(episodes // 10, 1) :].mean() > loss / 2)
    return History(regret, reward, mistakes, optimum, contradictions, state, stalled)


def _scan_episodes(play_batch: Any, state: Any, episodes: int) -> tuple[Any, Any]:
    def play_episode(state: Any, index: Array) -> tuple[Any, Any]:
        state, _, scores = play_batch(state, index)
        return state, jax.tree.map(jnp.squeeze, scores)

    return lax.scan(play_episode, state, jnp.arange(episodes))


def _loop_over_batches(play_batch: Any, state: Any, episodes: int) -> tuple[Any, Any]:
    """The next batch overwrites the scores of episodes that the learner did not observe."""

    def record_batch(carry: tuple[Any, Array, Any]) -> tuple[Any, Array, Any]:
        state, start, record = carry
        state, observed_count, scores = play_batch(state, start)
        record = jax.tree.map(lambda r, s: lax.dynamic_update_slice(r, s, [start]), record, scores)
        return state, start + observed_count, record

    play_batch = jax.jit(play_batch)  # So that `eval_shape` and the loop share one trace.
    scores = jax.eval_shape(play_batch, state, jnp.zeros((), int))[2]
    record = jax.tree.map(lambda s: jnp.zeros(episodes + s.size, s.dtype), scores)
    carry = state, jnp.zeros((), int), record
    state, _, record = lax.while_loop(lambda carry: carry[1] < episodes, record_batch, carry)
    return state, jax.tree.map(lambda r: r[:episodes], record)


def _sample_episodes(
    stream: UInt64[Array, ""],
    indices: Int[Array, " B"],
    game: Game,
    transition_cdfs: list[Array],
    strategy: Float[Array, "S n"],
    reply_probs: Float[Array, "S m"],
) -> Episode:
    """An episode's random numbers depend only on `stream` and its index."""
    action_cdf, reply_cdf = (x.cumsum(1)[:, :-1] for x in (strategy, reply_probs))
    first_states = jnp.asarray(game.first_states)

    def sample_layer(carry: tuple[Array, Array], layer: tuple[Array, Array]) -> tuple[Any, Episode]:
        (h, states), (reward, transition_cdf) = carry, layer
        steps = indices * len(first_states) + h
        u = sample_uniform(stream, 2 * steps + jnp.arange(2)[:, None])
        flat_states = first_states[h] + states
        actions = (action_cdf[flat_states] < u[0, :, None]).sum(1)
        cdf = reply_cdf[flat_states]
        replies = (cdf < sample_uniform(derive_next_stream(stream), steps)[:, None]).sum(1)
        next_states = (transition_cdf[states, actions, replies] < u[1, :, None]).sum(1)
        carry = h + 1, next_states
        return carry, Episode(states, replies, actions, reward[states, actions, replies])

    carry, parts = (jnp.array(0), jnp.zeros_like(indices)), []
    for stage, cdf in zip(game.stages, transition_cdfs, strict=True):
        carry, part = scan_layers(sample_layer, carry, (stage.reward, cdf))
        parts.append(part)
    return jax.tree.map(lambda *fields: jnp.concatenate(fields).T, *parts)
