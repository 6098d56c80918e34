"""The state of a version-space learner."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt64

from nljax.dynamic import follower
from nljax.dynamic.game import Game, Policy
from nljax.dynamic.learners.ties import TieSearch
from nljax.dynamic.learners.version_space import VersionSpace
from nljax.sampling.uniform import derive_next_stream

_MIN_REFUTING_GAP = 20 * follower.TIE_TOLERANCE
"""A reply that trails by less lies within a cut's tolerance, so it refutes no particle."""


class Commitment(NamedTuple):
    """A policy with its planned replies and Q, and the conditions for replanning."""

    policy: Policy
    replies: tuple[Int[Array, "_"], ...]
    refuting: Bool[Array, "S m"]
    """The replies that would refute a particle that the policy relies on."""
    deadline: Int[Array, ""]
    q: Float[Array, "S n m"]
    guess_index: Int[Array, " S"]
    """The guess whose tie each state plays, or `NO_GUESS`."""
    is_probe: Bool[Array, ""]
    """Whether the next plan considers a probe too, even before the deadline."""


class Belief(NamedTuple):
    space: VersionSpace
    """In the units of `follower.standardize_features`."""
    ties: TieSearch
    commitment: Commitment
    observed: Bool[Array, "S m"]
    """Replies to this commitment, which become cuts when it ends."""
    episode_count: Int[Array, ""]
    total_episodes: Int[Array, ""]
    contradictions: Int[Array, ""]
    lost_tie_count: Int[Array, ""]
    """The number of policies under which the follower broke a tie otherwise than expected."""
    plan_count: Int[Array, ""]
    last_plan_episode: Int[Array, ""]
    stream: UInt64[Array, ""]

    @classmethod
    def from_prior(
        cls, game: Game, stream: UInt64[Array, ""], particle_count: int, episodes: Int[Array, ""]
    ) -> "Belief":
        """With every θ still possible, and an empty commitment."""
        (n, m, p), state_count, zero = game.features.shape, sum(game.layers), jnp.zeros((), int)
        no_replies = jnp.zeros((state_count, m), bool)
        q, guess_index = jnp.zeros((state_count, n, m)), jnp.zeros(state_count, int)
        return cls(
            commitment=Commitment((), (), no_replies, episodes, q, guess_index, jnp.array(False)),
            space=VersionSpace.from_unit_ball(stream, p, particle_count, max_cuts=max(32, 8 * p)),
            ties=TieSearch.from_game(game),
            observed=no_replies,
            episode_count=zero,
            total_episodes=episodes,
            contradictions=zero,
            lost_tie_count=zero,
            plan_count=zero,
            last_plan_episode=zero,
            stream=derive_next_stream(stream),
        )

    @property
    def refuting_replies(self) -> Bool[Array, "S m"]:
        """The replies that would refute a particle or a guess that the policy relies on."""
        return self.commitment.refuting | self.ties.refuting.any(-1)

    @property
    def tied_replies(self) -> Bool[Array, "S m"]:
        """The replies that are not the expected one, but tie with it and so refute nothing."""
        expected = jnp.concatenate(self.commitment.replies)
        return (expected[:, None] != jnp.arange(self.observed.shape[1])) & ~self.refuting_replies


def find_refutations(
    strategy: Float[Array, "S n"], utilities: Float[Array, "n m k"]
) -> Bool[Array, "S m k"]:
    """Whether each reply in each state is inconsistent with each particle."""
    values = jnp.einsum("sn,nmk->msk", strategy, utilities)
    return (values < values.max(0) - _MIN_REFUTING_GAP).swapaxes(0, 1)
