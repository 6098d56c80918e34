"""The optimistic learner of Lauffer and others (2023)."""

from typing import Annotated, Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from nljax import checks
from nljax.checks import Numbers
from nljax.dynamic import follower
from nljax.dynamic.backups import Decisions, make_layer_solver
from nljax.dynamic.game import Game
from nljax.dynamic.learners.belief import Belief, Commitment, find_refutations
from nljax.dynamic.learners.planner import Planner
from nljax.dynamic.learners.ties import NO_GUESS, Proposals, merge_decisions

_MIN_PROBE_GAIN = 14
"""In units of `game.span`, summed over as many future episodes as have already been played."""

_MIN_PROBE_INTERVAL, _PROBE_MARGIN_DIVISOR = 16, 16


class Optimistic(Planner):
    """Play the optimistic ε-conservative policy.

    Each state picks the θ that suits the leader best, and a strategy that makes its reply best
    by ε. The paper's θ ranges over the whole version space; here it ranges over `candidates`
    draws from it, so this approximates the learner of Theorem 1. One candidate is Thompson
    sampling. `epsilon` is (p + 1) / episodes by default, in units of the largest difference
    that a reply makes to a feature, not counting replies with a prohibitive cost.

    Finite draws and a fixed margin can each miss the optimum forever. So whenever the episodes
    grow by half with no refutation, it also plans from the version space's corners and, unless
    `epsilon` is set, with a 16th of the margin. It plays that plan if the gain is large.
    Where a guess of θ gains from an exact tie, it tries that too.
    """

    candidates: int = eqx.field(static=True)
    particles: int = eqx.field(static=True)
    epsilon: Float[Array, "..."] | None

    def __init__(
        self, candidates: int = 16, *, epsilon: Annotated[Numbers, ""] | None = None
    ) -> None:
        self.candidates = checks.check_count("candidates", candidates, maximum=1024)
        self.particles = max(2 * self.candidates, 64)
        self.epsilon = None
        if epsilon is not None:
            self.epsilon = jnp.asarray(checks.check_scalar("epsilon", epsilon))

    def commit(self, game: Game, belief: Belief) -> Commitment:
        features, elapsed = follower.standardize_features(game.features), belief.episode_count
        # Halving ε costs mistakes in proportion to p, and saves a little in every episode.
        default_epsilon = (features.shape[-1] + 1) / belief.total_episodes
        epsilon = default_epsilon if self.epsilon is None else self.epsilon
        deadline = elapsed + elapsed // 2 + _MIN_PROBE_INTERVAL

        def build_commitment(thetas: Array, margin: Array) -> tuple[Float[Array, ""], Commitment]:
            utilities = features @ thetas
            plan = _plan_with_margin(game, utilities, margin, belief.ties.proposals)
            value, (strategy, reply, candidate), guess_index, q = plan
            selected = candidate[:, None] == jnp.arange(thetas.shape[1])
            in_use = (selected & (guess_index == NO_GUESS)[:, None]).any(0)
            refuting = (find_refutations(strategy, utilities) & in_use).any(-1)
            policy, replies = game.by_layer(strategy), game.by_layer(reply)
            is_probe = jnp.array(False)
            return value, Commitment(policy, replies, refuting, deadline, q, guess_index, is_probe)

        value, default = build_commitment(belief.space.thetas[:, : self.candidates], epsilon)

        def try_probe() -> Commitment:
            corners = belief.space.sample_corners(belief.stream)[:, : 2 * self.candidates]
            margin = epsilon / (_PROBE_MARGIN_DIVISOR if self.epsilon is None else 1)
            probe_value, probe = build_commitment(corners, margin)
            gain = (probe_value - value) * jnp.minimum(elapsed, belief.total_episodes - elapsed)
            probe = probe._replace(is_probe=jnp.array(True))
            return optax.tree.where(gain > _MIN_PROBE_GAIN * game.span, probe, default)

        last = belief.commitment
        return lax.cond((elapsed >= last.deadline) | last.is_probe, try_probe, lambda: default)


class _Plan(NamedTuple):
    value: Float[Array, ""]
    decisions: Decisions
    guess_index: Int[Array, " S"]
    q: Float[Array, "S n m"]


def _plan_with_margin(
    game: Game, utilities: Float[Array, "n m k"], epsilon: Float[Array, ""], proposals: Proposals
) -> _Plan:
    """Halve the margin from `epsilon` until every state has a feasible strategy."""

    def try_margin(carry: tuple[Array, _Plan]) -> tuple[Array, _Plan]:
        margin, _ = carry
        solve_strictly = make_layer_solver(game, follower.subtract_pairs(utilities), margin[None])

        def solve_layer(q: Array, allowed: Any, proposals: Proposals) -> tuple[Array, Any]:
            value, default = solve_strictly(q, allowed)
            tie_value, proposed = proposals.select_best(q)
            best = jnp.maximum(value, tie_value)
            merged = merge_decisions(tie_value > value, proposed, default)
            return best, (*merged, q, jnp.isfinite(best))

        value, (*fields, feasible) = game.backward(solve_layer, game.allowed, proposals)
        value = jnp.where(feasible.all(), value, -jnp.inf)  # Unreachable states count too.
        can_halve = margin > follower.TIE_TOLERANCE  # Otherwise try 0 once; −1 stops the loop.
        margin = jnp.where(can_halve, margin / 2, jnp.where(margin > 0, 0, -1))
        return margin, _Plan(value, *fields)

    def should_retry(carry: tuple[Array, _Plan]) -> Array:
        margin, plan = carry
        return ~jnp.isfinite(plan.value) & (margin >= 0)

    zeros = jnp.zeros(sum(game.layers), jnp.int32)
    q = jnp.zeros((len(zeros), *utilities.shape[:2]))
    infeasible = _Plan(jnp.array(-jnp.inf), Decisions(q[..., 0], zeros, zeros), zeros, q)
    return lax.while_loop(should_retry, try_margin, (jnp.minimum(epsilon, 8.0), infeasible))[1]
