"""A learner that averages over all particles and adds a value-of-information bonus."""

import functools
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from nljax import checks
from nljax.dynamic import follower
from nljax.dynamic.backups import Decisions, find_maximum, is_allowed, map_states
from nljax.dynamic.game import Game
from nljax.dynamic.learners.belief import Belief, Commitment, find_refutations
from nljax.dynamic.learners.planner import Planner
from nljax.dynamic.learners.ties import Proposals, merge_decisions
from nljax.dynamic.vertices import enumerate_vertices

MAX_TOTAL_ACTIONS = 12

_SAMPLE_SIZE, _MIN_MARGIN = 4, 1e-7
"""The number of particles whose vertices are tried, and their margin, just beyond a tie."""

_MARGINS = 4 * 3.0 ** -np.arange(6)
"""For the mean particle, in standard deviations: from safe to one that bisects the particles."""


class Bayesian(Planner):
    """Play the strategy with the best expected value plus a bonus for the information in its reply.

    Let π(b|x) be the fraction of particles that reply b to x, and y = x·Q(s, ·, b). A state's value
    is V = max over x of Σπy. The learner plays the x with the largest Σπy + h·Σπ·max(y − V, 0),
    where h = min((T − t)/2, 2t + 11) counts the episodes in which a discovery would pay.
    Where a guess of θ gains from an exact tie, it assumes that gain until a reply refutes it.
    It enumerates vertices, so the two players may have at most 12 actions together.
    """

    particles: int = eqx.field(static=True)
    candidates: int = eqx.field(static=True, default=0)
    is_myopic: ClassVar[bool] = True

    def __init__(self, particles: int = 64) -> None:
        self.particles = checks.check_count("particles", particles, 2 * _SAMPLE_SIZE, 1024)

    def commit(self, game: Game, belief: Belief) -> Commitment:
        features, elapsed = follower.standardize_features(game.features), belief.episode_count
        (n, m, _), utilities = features.shape, features @ belief.space.refutable_thetas
        if n + m > MAX_TOTAL_ACTIONS:
            raise ValueError(
                f"Bayesian takes at most {MAX_TOTAL_ACTIONS} actions of both players together, "
                f"but this game has {n + m}; use Optimistic."
            )
        x = _list_strategies(utilities, follower.find_duplicate_replies(game.features))
        probs, tied = _compute_reply_probs(x, utilities)
        horizon = jnp.clip((belief.total_episodes - elapsed) / 2, 0, 2 * elapsed + 11)

        def solve_state(q: Float[Array, "n m"], allowed: Any, tie_value: Array) -> Any:
            y = _mix_actions(q, x)
            outcome = functools.reduce(jnp.maximum, jnp.where(tied, y[:, None], -jnp.inf))
            expected = jnp.where(is_allowed(x, allowed), (probs * outcome).sum(0), -jnp.inf)
            value = jnp.maximum(expected.max(), tie_value)
            gain = (probs * jnp.maximum(outcome - value, 0)).sum(0)
            score, index = find_maximum(expected + horizon * gain)
            likeliest = tied[probs[:, index].argmax(), :, index]
            return value, score, index, jnp.where(likeliest, y[:, index], -jnp.inf).argmax()

        def solve_layer(q: Array, allowed: Any, proposals: Proposals) -> tuple[Array, Any]:
            tie_value, proposed = proposals.select_best(q)
            value, score, index, reply = map_states(solve_state, probs.size)(q, allowed, tie_value)
            default = Decisions(x[:, index].T, reply, index)
            return value, (*merge_decisions(tie_value > score, proposed, default), q)

        _, (best, guess_index, q) = game.backward(solve_layer, game.allowed, belief.ties.proposals)
        policy, replies = game.by_layer(best.strategy), game.by_layer(best.reply)
        refuting = find_refutations(best.strategy, utilities).any(-1)
        deadline = elapsed + elapsed // 5 + 1
        return Commitment(policy, replies, refuting, deadline, q, guess_index, jnp.array(False))


def _list_strategies(
    utilities: Float[Array, "n m k"], duplicates: Bool[Array, "n m m"]
) -> Float[Array, "n X"]:
    """Pure strategies, a few particles' vertices, and the mean particle's at several margins."""
    n = len(utilities)
    mean = jnp.repeat(utilities.mean(-1, keepdims=True), len(_MARGINS), axis=-1)
    gaps = follower.subtract_pairs(utilities)
    # An outlier reply's variance would make every margin infeasible.
    is_inlier_pair = follower.compute_row_scale(jnp.abs(gaps).max((0, 3))) == 1
    std = jnp.sqrt(gaps.var(-1).mean(where=is_inlier_pair))
    margins = jnp.full(_SAMPLE_SIZE, _MIN_MARGIN)
    margins = jnp.append(margins, jnp.maximum(std * _MARGINS, _MIN_MARGIN))
    gaps = follower.subtract_pairs(jnp.concatenate([utilities[..., :_SAMPLE_SIZE], mean], axis=-1))
    x, feasible = enumerate_vertices(follower.build_constraints(gaps, margins, duplicates))
    x = jnp.hstack([jnp.eye(n), lax.collapse(x.swapaxes(1, 3), 1)])
    feasible = jnp.append(jnp.ones(n, bool), feasible.T)
    # Few basic solutions are feasible. Beyond `capacity`, the smallest margins are dropped.
    capacity = min(feasible.size, max(feasible.size // 4, 256))
    return x[:, jnp.nonzero(feasible, size=capacity, fill_value=0)[0]]


def _mix_actions(payoffs: Float[Array, "n m"], x: Float[Array, "n X"]) -> Float[Array, "m X"]:
    return (payoffs[..., None] * x[:, None]).sum(0)


def _compute_reply_probs(
    x: Float[Array, "n X"], utilities: Float[Array, "n m k"]
) -> tuple[Float[Array, "m X"], Bool[Array, "m m X"]]:
    """π(b|x), and the replies that tie under every θ, among which the leader chooses."""

    def add_vote(votes: Array, utility: Array) -> tuple[Array, None]:
        values = _mix_actions(utility, x)
        return votes + (values == functools.reduce(jnp.maximum, values)), None

    votes = jnp.zeros((utilities.shape[1], x.shape[1]))
    votes, _ = lax.scan(add_vote, votes, jnp.moveaxis(utilities, -1, 0))
    generic = _mix_actions(utilities[..., -1], x)
    tied = jnp.abs(generic[:, None] - generic) < follower.FEASIBILITY_TOLERANCE
    return votes / jnp.maximum(votes.sum(0), 1), tied
