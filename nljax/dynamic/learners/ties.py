"""Optima that need an exact tie, which the follower breaks in the leader's favour.

A reply that is best only on a tie has no margin, and a uniform draw from the version space misses
the θ that ties. So a learner also keeps a few guesses of θ that may be exact. Where a guess gains
much from a tie, its strategy is proposed to the learner. A guess is kept until a reply differs from
its prediction.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt64

from nljax.dynamic import backups, follower
from nljax.dynamic.backups import Decisions
from nljax.dynamic.game import Game
from nljax.dynamic.learners.version_space import VersionSpace
from nljax.sampling.uniform import derive_next_stream, sample_uniform

NO_GUESS = -1

_INTEGER_GUESSES, _ROUNDED_PARTICLES, _MAX_INTEGER = 4, 16, 32
"""4 guesses come from rounding 16 particles to integer vectors with entries up to 32. Two more are
one particle and its projection onto a tie."""

_SMALL_MARGIN = 3e-5
"""A margin of negligible cost, unless no nearby strategy has any. Its square must be well above
`FEASIBILITY_TOLERANCE`, or a tiny weight on another action would seem to achieve it."""

_MIN_TIE_GAIN = 1e-3
"""A tie is needed if it gains this fraction of `game.span`."""

_MAX_MARGIN_LOSS = 0.02
"""A strategy that achieves a tie may lose this fraction of `game.span` to its other margins."""

_FIRST_SEARCH = 8
"""The episode of the first guesses. Earlier, the version space is too wide for one to be exact."""

_FAILURE_BUFFER_SIZE, _MAX_RETRIES = 32, 128
"""The last 32 failed guesses are not repeated, and the first 128 are replaced immediately.
Bisecting one ratio of θ to the follower's tolerance takes 30."""


class Proposals(NamedTuple):
    """In each state, each guess's strategy without a margin, and its expected reply."""

    strategy: Float[Array, "S guesses n"]
    reply: Int[Array, "S guesses"]
    needs_tie: Bool[Array, "S guesses"]

    def select_best(self, q: Float[Array, "S n m"]) -> tuple[Float[Array, " S"], Decisions]:
        """For one layer. The value is −∞ in a state where no guess needs a tie."""
        reply_q = jnp.take_along_axis(q.swapaxes(1, 2), self.reply[..., None], 1)
        values = jnp.where(self.needs_tie, (self.strategy * reply_q).sum(-1), -jnp.inf)
        best = jnp.arange(len(q)), values.argmax(1).astype(jnp.int32)
        return values.max(1), Decisions(self.strategy[best], self.reply[best], best[1])


def merge_decisions(
    accepted: Bool[Array, " S"], proposed: Decisions, default: Decisions
) -> tuple[Decisions, Array]:
    """A layer's decisions, and the index of the guess that each state relies on."""
    strategy = jnp.where(accepted[:, None], proposed.strategy, default.strategy)
    reply = jnp.where(accepted, proposed.reply, default.reply)
    guess_index = jnp.where(accepted, proposed.candidate, NO_GUESS)
    return Decisions(strategy, reply, default.candidate), guess_index


class TieSearch(NamedTuple):
    guesses: Float[Array, "guesses p"]
    """Unit vectors, in the version space's units."""
    proposals: Proposals
    refuting: Bool[Array, "S m guesses"]
    """The replies to the current policy that would refute each guess that it relies on."""
    failed_guesses: Float[Array, "buffer p"]
    failure_count: Int[Array, ""]
    next_search: Int[Array, ""]

    @classmethod
    def from_game(cls, game: Game) -> "TieSearch":
        (n, m, p), shape = game.features.shape, (sum(game.layers), _INTEGER_GUESSES + 2)
        strategy, reply = jnp.zeros((*shape, n)), jnp.zeros(shape, jnp.int32)
        proposals = Proposals(strategy, reply, jnp.zeros(shape, bool))
        refuting = jnp.zeros((shape[0], m, shape[1]), bool)
        failed = jnp.zeros((_FAILURE_BUFFER_SIZE, p))
        guesses, zero = jnp.zeros((shape[1], p)), jnp.zeros((), int)
        return cls(guesses, proposals, refuting, failed, zero, zero + _FIRST_SEARCH)

    def update_guesses(
        self,
        game: Game,
        space: VersionSpace,
        q: Float[Array, "S n m"],
        refuted: Bool[Array, " guesses"],
        episode_count: Int[Array, ""],
        stream: UInt64[Array, ""],
    ) -> "TieSearch":
        """Drop `refuted` guesses; draw new ones after a failure or when `episode_count` doubles."""
        consistent = space.contains(self.guesses.T) & ~refuted
        slots = (self.failure_count + refuted.cumsum()) % _FAILURE_BUFFER_SIZE
        slots = jnp.where(refuted, slots, _FAILURE_BUFFER_SIZE)
        ties = self._replace(
            proposals=self.proposals._replace(needs_tie=self.proposals.needs_tie & consistent),
            failed_guesses=self.failed_guesses.at[slots].set(self.guesses, mode="drop"),
            failure_count=self.failure_count + refuted.sum(),
        )

        def replace_guesses() -> TieSearch:
            confirmed = consistent & self.refuting.any((0, 1))
            known = jnp.concatenate([ties.failed_guesses, self.guesses * confirmed[:, None]])
            guesses, valid = _sample_guesses(game, space, known, stream)
            guesses = jnp.where(confirmed[:, None], self.guesses, guesses)
            proposals = jax.vmap(lambda guess: _propose_ties(game, q, guess), out_axes=1)(guesses)
            proposals = proposals._replace(needs_tie=proposals.needs_tie & (valid | confirmed))
            next_search = 2 * episode_count
            return ties._replace(guesses=guesses, proposals=proposals, next_search=next_search)

        due = episode_count >= self.next_search
        due |= refuted.any() & (ties.failure_count < _MAX_RETRIES)
        return lax.cond(due, replace_guesses, lambda: ties)

    def record_policy(
        self, game: Game, strategy: Float[Array, "S n"], guess_index: Int[Array, " S"]
    ) -> "TieSearch":
        """Set `refuting` for a policy that relies on the guesses in `guess_index`."""
        in_use = (guess_index[:, None] == jnp.arange(len(self.guesses))).any(0)

        def find_refuting(guess: Float[Array, " p"]) -> Bool[Array, "S m"]:
            _, values = backups.compute_reply_values(game, _compute_gaps(game, guess), strategy)
            return values < values.max(1, keepdims=True) - follower.TIE_TOLERANCE * game.span

        refuting = lax.cond(
            in_use.any(),
            lambda: jax.vmap(find_refuting, out_axes=2)(self.guesses) & in_use,
            lambda: jnp.zeros_like(self.refuting),
        )
        return self._replace(refuting=refuting)


def compute_missed_tie_loss(
    game: Game, gaps: Float[Array, "n m m"], strategy: Float[Array, "S n"], optimum: Array
) -> Float[Array, ""]:
    """`optimum` less the best value without the ties that `strategy` misses; 0 if negligible."""
    duplicates = follower.find_duplicate_replies(game.features)
    unavoidable = jnp.broadcast_to(duplicates.all(0), duplicates.shape)

    def back_up_layer(q: Array, allowed: Any, x: Array, is_best: Array) -> tuple[Array, tuple[()]]:
        (exact, strict), _ = _solve_both_margins(game, gaps, q, allowed, unavoidable)
        actual, _ = backups.evaluate_layer(q, x, is_best)
        achieved = exact - actual < jnp.fmin((exact - strict) / 2, _MAX_MARGIN_LOSS * game.span)
        return jnp.where(achieved, exact, jnp.fmax(strict, actual)), ()

    is_best = follower.find_best_replies(gaps, strategy)
    loss = optimum - game.backward(back_up_layer, game.allowed, strategy, is_best)[0]
    return jnp.where(loss > _MIN_TIE_GAIN * game.span + 1e-12 * abs(optimum), loss, 0)


def _solve_both_margins(
    game: Game, gaps: Array, q: Float[Array, "S n m"], allowed: Any, duplicates: Any = None
) -> tuple[Float[Array, "2 S"], Decisions]:
    """Each state's optimal value and decision at the margins 0 and `_SMALL_MARGIN`."""

    def solve_layer(margin: Float[Array, " 1"]) -> tuple[Array, Decisions]:
        return backups.make_layer_solver(game, gaps[..., None], margin, duplicates)(q, allowed)

    return jax.vmap(solve_layer)(jnp.array([[0], [_SMALL_MARGIN]]))


def _compute_gaps(game: Game, guess: Float[Array, " p"]) -> Float[Array, "n m m"]:
    return follower.compute_gaps(game.features, guess / follower.compute_units(game.features))


def _propose_ties(game: Game, q: Float[Array, "S n m"], guess: Float[Array, " p"]) -> Any:
    """The `Proposals` of one guess, without the axis of guesses."""
    (exact, strict), best = _solve_both_margins(game, _compute_gaps(game, guess), q, game.allowed)
    return Proposals(best.strategy[0], best.reply[0], exact > strict + _MIN_TIE_GAIN * game.span)


def _sample_guesses(
    game: Game, space: VersionSpace, known: Float[Array, "known p"], stream: UInt64[Array, ""]
) -> tuple[Float[Array, "guesses p"], Bool[Array, " guesses"]]:
    """Return guesses, and whether each is in `space` and not in `known`."""

    def is_valid(thetas: Float[Array, "p k"], known: Float[Array, "known p"]) -> Array:
        return space.contains(thetas) & (jnp.abs(known[..., None] - thetas).max(1) > 1e-13).all(0)

    particles = space.thetas[:, -_ROUNDED_PARTICLES:]
    thetas, max_entry = _round_directions(particles, follower.compute_units(game.features))
    # Small integers are likelier. Gumbel noise lets later searches select the others.
    u = sample_uniform(derive_next_stream(derive_next_stream(stream)), jnp.arange(len(max_entry)))
    noise = -jnp.log(-jnp.log(u))
    scores = jnp.where(is_valid(thetas, known), noise - 2 * jnp.log(max_entry), -jnp.inf)

    def pop_best(scores: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        best = thetas[:, scores.argmax()]
        return jnp.where(is_valid(thetas, best[None]), scores, -jnp.inf), (best, scores.max())

    _, (rounded, top_scores) = lax.scan(pop_best, scores, length=_INTEGER_GUESSES)
    particle = space.thetas[:, -1]
    unrounded = jnp.stack([particle, _project_onto_tie(game.features, particle)])
    valid = jnp.append(top_scores > -jnp.inf, is_valid(unrounded.T, known))
    return jnp.where(valid[:, None], jnp.concatenate([rounded, unrounded]), particle), valid


def _round_directions(
    thetas: Float[Array, "p draws"], units: Float[Array, " p"]
) -> tuple[Float[Array, "p k"], Float[Array, " k"]]:
    """The directions of nearby integer vectors, and the largest entry of each.

    Half are integer in the units of `game.features`, and half in the version space's.
    """
    units = jnp.where(jnp.isfinite(units), units, 0)[:, None]
    units = jnp.where(np.arange(thetas.shape[1]) % 2, units, units > 0)
    scaled = jnp.where(units > 0, thetas / units, 0)
    max_entries = np.arange(1.0, _MAX_INTEGER + 1)
    integers = jnp.round((scaled / jnp.abs(scaled).max(0))[..., None] * max_entries)
    rounded = lax.collapse(integers * units[..., None], 1)
    return rounded / jnp.linalg.norm(rounded, axis=0), jnp.tile(max_entries, thetas.shape[1])


def _project_onto_tie(features: Float[Array, "n m p"], theta: Float[Array, " p"]) -> Array:
    """The nearest θ for which some pure strategy has two best replies; NaN if there is none.

    Only replies whose features differ by a multiple of an integer vector are likely to tie.
    """
    standardized = follower.standardize_features(features)
    best = (standardized @ theta).argmax(1)[:, None, None]
    normals, gaps = (
        lax.collapse(jnp.take_along_axis(x, best, 1) - x, 0, 2) for x in (standardized, features)
    )
    gaps /= jnp.abs(gaps).max(1, keepdims=True)
    multiples = gaps[..., None] * np.arange(1, _MAX_INTEGER + 1)
    is_integer = (jnp.abs(multiples - jnp.round(multiples)) < 1e-9).all(1).any(1)
    lengths = jnp.linalg.norm(normals, axis=1)
    distances = jnp.where(is_integer, normals @ theta / lengths, jnp.inf)
    nearest = distances.argmin()
    projected = theta - distances[nearest] * normals[nearest] / lengths[nearest]
    return projected / jnp.linalg.norm(projected)
