"""The base of version-space learners, which replan at an informative reply or a deadline."""

import abc
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from nljax import checks
from nljax._backend.compilation import use_tracing_config
from nljax.dynamic import follower
from nljax.dynamic.game import Game, Policy, require_single_game
from nljax.dynamic.learners.base import Episode, SkippingLearner, mask_until_due, propagate_nan
from nljax.dynamic.learners.belief import Belief, Commitment
from nljax.dynamic.learners.probing import probe_unvisited_state
from nljax.dynamic.learners.version_space import VersionSpace
from nljax.sampling.uniform import create_stream, derive_next_stream

_CUT_BATCH_SIZE = 8
"""Replies converted to cuts per iteration. A policy usually observes fewer new ones."""

_MIN_UTILITY = 1e-6
"""Particles whose utilities are all below this satisfy the cuts only by their tolerance."""

_LOST_TIE_LIMIT = 32
"""This many lost ties trigger replanning immediately. Later ones wait for the deadline."""

_WARMUP_PER_STATE = 48
"""After this many episodes per state, a policy lasts long enough to visit all reachable states."""

_PLANS_PER_FEATURE, _THROTTLE = 100, 4
"""A rational follower needs about a quarter of this plan budget. A noisy one would need a plan in
most episodes, so beyond the budget a plan lasts at least `excess // _THROTTLE` episodes."""


class Planner(SkippingLearner):
    particles: eqx.AbstractVar[int]
    candidates: eqx.AbstractVar[int]
    """The number of particles that are not resampled until they are refuted."""
    is_myopic: ClassVar[bool] = False
    """Whether it explores only the states that it would reach anyway."""

    @abc.abstractmethod
    def commit(self, game: Game, belief: Belief) -> Commitment:
        """The next policy. `belief.commitment` is the one that has just ended."""

    @use_tracing_config()
    def start(self, key: PRNGKeyArray, game: Game, episodes: int | Int[Array, ""]) -> Belief:
        require_single_game(game)
        return _init_belief(self, key, game, checks.check_integers("episodes", episodes, 1, 10**12))

    def policy(self, state: Belief) -> Policy:
        is_valid = jnp.isfinite(state.space.particles).all((-2, -1))
        return propagate_nan(state.commitment.policy, is_valid)

    def expected_replies(self, state: Belief) -> tuple[Array, ...]:
        return state.commitment.replies

    def contradictions(self, state: Belief) -> Array:
        return state.contradictions

    def thetas(self, state: Belief, game: Game) -> Float[Array, "particles p"]:
        """Unit vectors sampled from the version space, in the units of `game.features`."""
        thetas = state.space.thetas.T / follower.compute_units(game.features)
        return thetas / jnp.linalg.norm(thetas, axis=1, keepdims=True)

    @eqx.filter_jit
    def observe_many(
        self, state: Belief, game: Game, episodes: Episode, most: Array | int
    ) -> tuple[Belief, Array]:
        visits = episodes.states + game.first_states, episodes.replies
        elapsed = state.episode_count + jnp.arange(1, len(episodes.states) + 1)
        triggers = state.refuting_replies
        triggers |= state.tied_replies & (state.lost_tie_count < _LOST_TIE_LIMIT)
        excess = state.plan_count - _PLANS_PER_FEATURE * game.features.shape[-1]
        due = triggers[visits].any(1) & (elapsed > state.last_plan_episode + excess // _THROTTLE)
        due |= elapsed >= state.commitment.deadline
        mask = mask_until_due(due, most)
        observed = state.observed.at[visits].max(mask[:, None])
        state = state._replace(observed=observed, episode_count=state.episode_count + mask.sum())
        state = lax.cond((due & mask).any(), lambda: self._update_plan(state, game), lambda: state)
        return state, mask.sum()

    def _update_plan(self, old: Belief, game: Game) -> Belief:
        visited, lost_tie = old.observed.any(1), (old.observed & old.tied_replies).any()
        belief = self._update_belief(old, game, visited, lost_tie)
        planned = self.commit(game, belief)
        probe_episode = jnp.maximum(old.commitment.deadline, _WARMUP_PER_STATE * len(visited))
        commitment = lax.cond(
            lost_tie | ((old.episode_count >= probe_episode) & self.is_myopic),
            lambda: probe_unvisited_state(game, belief, planned, visited),
            lambda: planned,
        )
        strategy = jnp.concatenate(commitment.policy)
        ties = belief.ties.record_policy(game, strategy, commitment.guess_index)
        return belief._replace(commitment=commitment, ties=ties)

    def _update_belief(
        self, old: Belief, game: Game, visited: Bool[Array, " S"], lost_tie: Bool[Array, ""]
    ) -> Belief:
        features, last = follower.standardize_features(game.features), old.commitment
        space = _add_reply_cuts(old.space, features, jnp.concatenate(last.policy), old.observed)
        space = space.resample_particles(old.stream, jnp.arange(self.particles) < self.candidates)

        # Reset the space if only a follower who is indifferent between all replies fits the cuts.
        contradicted = (jnp.abs(features @ space.particles).max() < _MIN_UTILITY) & features.any()
        max_cuts, p = space.cuts.shape
        prior = VersionSpace.from_unit_ball(old.stream, p, self.particles, max_cuts)
        space = optax.tree.where(contradicted, prior, space)

        # If ties are still lost after probing, drop the guesses that only unvisited states use.
        failed = (old.observed[..., None] & old.ties.refuting).any((0, 1))
        used = last.guess_index[:, None] == jnp.arange(len(failed))
        untested = used.any(0) & ~(used & visited[:, None]).any(0)
        failed |= untested & lost_tie & (old.lost_tie_count >= _LOST_TIE_LIMIT // 2)
        ties = old.ties.update_guesses(game, space, last.q, failed, old.episode_count, old.stream)
        return old._replace(
            space=space,
            ties=ties,
            observed=jnp.zeros_like(old.observed),
            contradictions=old.contradictions + contradicted,
            lost_tie_count=old.lost_tie_count + lost_tie,
            plan_count=old.plan_count + 1,
            last_plan_episode=old.episode_count,
            stream=derive_next_stream(old.stream),
        )


@jax.jit
def _init_belief(learner: Planner, key: PRNGKeyArray, game: Game, episodes: Array) -> Belief:
    belief = Belief.from_prior(game, create_stream(key), learner.particles, episodes)
    return belief._replace(commitment=learner.commit(game, belief))


def _add_reply_cuts(
    space: VersionSpace,
    features: Float[Array, "n m p"],
    strategy: Float[Array, "S n"],
    observed: Bool[Array, "S m"],
) -> VersionSpace:
    """Reply b to strategy x implies xᵀ(M_b − M_b′)·θ ≥ 0 for every b′."""

    def add_batch(carry: tuple[VersionSpace, Array]) -> tuple[VersionSpace, Array]:
        space, pending = carry
        states, replies = jnp.nonzero(pending, size=_CUT_BATCH_SIZE, fill_value=0)
        mixed = jnp.tensordot(strategy[states], features, 1)
        rows = mixed[jnp.arange(len(states)), replies][:, None] - mixed
        rows = jnp.where(pending[states, replies][:, None, None], rows, 0)
        rows /= follower.compute_row_scale(jnp.abs(rows).max(-1, keepdims=True))
        return space.add_cuts(lax.collapse(rows, 0, 2)), pending.at[states, replies].set(False)

    return lax.while_loop(lambda carry: carry[1].any(), add_batch, (space, observed))[0]
