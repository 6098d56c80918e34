"""Backups against quantal followers, who reply b with probability π_b = softmax_b(x·U_b).

In a state the leader's value is f(x) = Σ π_b·y_b, with y_b = x·Q_b. It is smooth but not concave,
and usually has a local maximum for each reply. So every state runs a multistart ascent: each
iteration takes one Newton step from each start, and then backs up the best values.
Where `logits` has a trailing axis of D followers, π is their mean.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from nljax._backend.batching import map_runs
from nljax._backend.device import choose_chunk_width
from nljax._backend.linalg import invert_by_sweeps
from nljax.dynamic import follower, simplex
from nljax.dynamic.backups import map_states
from nljax.dynamic.follower import FEASIBILITY_TOLERANCE
from nljax.dynamic.game import Game

_RANDOM_STARTS = 2

_MAX_ITERATIONS, _TOLERANCE = 200, 1e-10
"""The ascent stops when no start gains `_TOLERANCE * game.span`, usually in 10 to 30 iterations."""

_CATCH_UP_STEPS = 100
"""The stopping rule ignores a start that trails the best by over this many times its last gain."""

_STEP_SIZES = np.array([3, 1, 1 / 4, 1 / 16, 1 / 128])
"""The line search tries all of these. On an exponential tail Newton's step is too short."""

_RIDGE = 1e-9
"""Relative to Q's range. It bounds a step along a direction in which f is flat."""


class Iterates(NamedTuple):
    x: Float[Array, "*S_starts n"]
    reply_probs: Float[Array, "*S_starts m"]


class Backup(NamedTuple):
    q: Float[Array, "S n m"]
    strategy: Float[Array, "S n"]


def evaluate_policy(
    game: Game, logits: Float[Array, "n m"], strategy: Float[Array, "S n"]
) -> tuple[Float[Array, ""], Float[Array, "S m"]]:
    def evaluate_layer(q: Array, x: Array, probs: Array) -> tuple[Array, Array]:
        return ((x[..., None] * q).sum(1) * probs).sum(1), probs

    return game.backward(evaluate_layer, strategy, jax.nn.softmax(strategy @ logits))


def optimize_policy(game: Game, logits: Float[Array, "n m"]) -> Float[Array, "S n"]:
    """Ascend from the pure strategies, some mixed ones, and the best one for each reply."""
    (n, m), stacked_logits = logits.shape, logits[..., None]
    mixes = np.random.default_rng(0).dirichlet(np.ones(n), _RANDOM_STARTS)
    fixed_starts = game.restricted(jnp.concatenate([jnp.eye(n), jnp.ones((1, n)) / n, mixes]))

    # The best strategy for a reply depends on Q, so those starts are recomputed as Q improves.
    def update_starts(_: Array, starts: Float[Array, "S starts n"]) -> Float[Array, "S starts n"]:
        q = back_up(game, predict_replies(stacked_logits, starts)).q
        by_reply = jax.vmap(lambda margin: induce_replies(game, q, logits, margin), out_axes=1)
        return jnp.concatenate([fixed_starts, lax.collapse(by_reply(margins), 1, 3)], 1)

    # A margin costs in proportion to 1/rationality and saves e^−margin, so the best is near this.
    margins = jnp.log1p(jnp.abs(logits).max()) * np.array([0.3, 1])
    fixed_count = fixed_starts.shape[1]
    starts = fixed_starts[:, np.arange(fixed_count + 2 * m) % fixed_count]
    starts = lax.fori_loop(0, 3, update_starts, starts)
    return run_ascent(game, stacked_logits, starts, _MAX_ITERATIONS)


def induce_replies(
    game: Game, q: Float[Array, "S n m"], logits: Float[Array, "n m"], margin: Float[Array, ""]
) -> Float[Array, "S m n"]:
    """For each reply, the best strategy that makes it lead by `margin`; arbitrary if none does."""
    scale = jnp.maximum(jnp.abs(logits).max(), 1)
    same = (logits[:, :, None] == logits[:, None]).all(0) & jnp.ones((len(logits), 1, 1), bool)
    gaps = follower.subtract_pairs(logits[..., None] / scale)
    rows = follower.build_constraints(gaps, margin[None] / scale, same)[..., 0]

    def solve_state(q: Float[Array, "n m"], allowed: Any) -> Array:
        return simplex.solve_programs(q, rows, None if allowed is None else allowed[:, None])[0].T

    return map_states(solve_state, max(rows.size, 1))(q, game.allowed)


class _AscentState(NamedTuple):
    iteration: Int[Array, ""]
    improving: Bool[Array, ""]
    iterates: Iterates
    backup: Backup


def run_ascent(
    game: Game, logits: Float[Array, "n m D"], starts: Float[Array, "S starts n"], max_steps: int
) -> Float[Array, "S n"]:
    n, m, draws = logits.shape
    allowed = None if game.allowed is None else game.allowed[:, None]
    size = n * max(n, m * draws)

    def step_all(state: _AscentState) -> _AscentState:
        runs, width = (state.backup.q[:, None], allowed, state.iterates.x), choose_chunk_width(size)
        iterates, value, gain = map_runs(_take_newton_step, logits, runs, 2, width, size)
        competitive = value + _CATCH_UP_STEPS * gain >= value.max(1, keepdims=True)
        improving = (competitive & (gain > _TOLERANCE * game.span)).any()
        return _AscentState(state.iteration + 1, improving, iterates, back_up(game, iterates))

    iterates = predict_replies(logits, starts)
    state = _AscentState(jnp.array(0), jnp.array(True), iterates, back_up(game, iterates))
    state = lax.while_loop(lambda s: s.improving & (s.iteration < max_steps), step_all, state)
    return state.backup.strategy


def predict_replies(logits: Float[Array, "n m D"], x: Float[Array, "S starts n"]) -> Iterates:
    mixed_logits = jnp.einsum("skn,nmd->mdsk", x, logits)
    return Iterates(x, jnp.moveaxis(jax.nn.softmax(mixed_logits, 0).mean(1), 0, -1))


def back_up(game: Game, iterates: Iterates) -> Backup:
    """Backward induction in which each state selects the best of its `iterates`."""

    def select_best(q: Float[Array, "S n m"], layer: Iterates) -> tuple[Array, Backup]:
        values = (layer.x[..., None] * layer.reply_probs[:, :, None] * q[:, None]).sum((2, 3))
        values = jnp.nan_to_num(values, nan=-jnp.inf)
        return values.max(1), Backup(q, layer.x[jnp.arange(len(q)), values.argmax(1)])

    return game.backward(select_best, iterates)[1]


def _take_newton_step(
    logits: Float[Array, "n m D"], run: tuple[Array, Any, Array]
) -> tuple[Iterates, Array, Array]:
    """Return one start's next iterate after a line search, its value, and its gain."""
    q, allowed, x = run
    direction = _compute_direction(logits, q, allowed, x)
    trials = jnp.maximum(x + np.append(0, _STEP_SIZES)[:, None] * direction, 0)
    trials /= trials.sum(1, keepdims=True)
    probs = jax.nn.softmax((trials[..., None, None] * logits).sum(1), 1).mean(2)
    values = jnp.nan_to_num(((trials[..., None] * q).sum(1) * probs).sum(1), nan=-jnp.inf)
    is_best = _one_hot_argmax(values)[:, None]
    best = Iterates(*(jnp.where(is_best, array, 0).sum(0) for array in (trials, probs)))
    return best, values.max(), jnp.nan_to_num(values.max() - values[0])


def _one_hot_argmax(values: Float[Array, " k"]) -> Bool[Array, " k"]:
    is_maximum, indices = values == values.max(), jnp.arange(len(values))
    return indices == jnp.where(is_maximum, indices, len(values)).min()


def _compute_direction(logits: Array, q: Array, allowed: Any, x: Array) -> Float[Array, " n"]:
    """Newton's direction. With ũ_b = U_b − Σπ·U, the gradient is Σ π_b·(Q_b + y_b·ũ_b).

    Σ π_b·|y_b − f|·ũ_b·ũ_bᵀ approximates the curvature, and converges to it as the rationality
    grows. Σx = 1 eliminates the largest weight, and Coleman and Li's scaling,
    |gradient| / distance to the bound, keeps the others feasible.
    """
    largest = _one_hot_argmax(x)

    def subtract_largest(values: Array) -> Array:
        return values - (values * jnp.expand_dims(largest, range(1, values.ndim))).sum(0)

    probs = jax.nn.softmax((x[:, None, None] * logits).sum(0), 0)
    reply_values = (x[:, None] * q).sum(0)[:, None]
    advantage = reply_values - (probs * reply_values).sum(0)
    scores = subtract_largest(logits - (probs * logits).sum(1, keepdims=True))
    gradient = (probs * (subtract_largest(q)[..., None] + advantage * scores)).sum(1).mean(1)
    curvature = (scores[:, None] * (scores * probs * jnp.abs(advantage))).sum(2).mean(2)

    distance = jnp.where(gradient < 0, x, x.max())
    free = ~largest & (distance > FEASIBILITY_TOLERANCE) & (True if allowed is None else allowed)
    scaling = jnp.abs(gradient) / jnp.where(free, distance, 1) + _RIDGE * jnp.ptp(q)
    matrix = curvature + np.eye(len(x)) * scaling

    def solve_reduced(free: Bool[Array, " n"]) -> Float[Array, " n"]:
        submatrix = jnp.where(free & free[:, None], matrix, 0)
        inverse, _ = invert_by_sweeps(submatrix, (submatrix * np.eye(len(x))).sum(1))
        return (inverse * gradient).sum(1)

    # Coupling can make the step negative for a weight of 0 whose gradient is positive.
    direction = solve_reduced(free & ((x > FEASIBILITY_TOLERANCE) | (solve_reduced(free) > 0)))
    return direction - largest * direction.sum()
