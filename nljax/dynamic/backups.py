"""Bellman backups against rational followers: optimal decisions and policy evaluation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from nljax._backend.device import get_cache_size, is_cpu
from nljax.dynamic import follower, simplex
from nljax.dynamic.game import Game
from nljax.dynamic.vertices import count_vertices, enumerate_vertices

_MAX_VERTICES = 60
"""Up to this count, enumerating vertices once is faster than a linear program per state."""


class Decisions(NamedTuple):
    strategy: Float[Array, "*S n"]
    reply: Int[Array, "*S"]
    candidate: Int[Array, "*S"]


def compute_reply_values(
    game: Game, gaps: Float[Array, "n m m"], strategy: Float[Array, "S n"]
) -> tuple[Float[Array, ""], Float[Array, "S m"]]:
    """A policy's value, and the leader's value after each best reply; −∞ after any other."""
    return game.backward(evaluate_layer, strategy, follower.find_best_replies(gaps, strategy))


def evaluate_layer(q: Array, x: Array, is_best_reply: Array) -> tuple[Array, Array]:
    values = jnp.where(is_best_reply, (x[..., None] * q).sum(1), -jnp.inf)
    return values.max(1), values


def make_layer_solver(
    game: Game,
    gaps: Float[Array, "n m m k"],
    margin: Float[Array, " 1"],
    duplicates: Bool[Array, "n m m"] | None = None,
) -> Callable[..., tuple[Array, Decisions]]:
    """Return the optimal backup, as a function of a layer's Q and its allowed actions.

    Each state picks one of k candidate θ, a reply, and a strategy that makes the reply best by
    `margin`. The value is −∞ or NaN if no strategy has the margin. No margin is required between
    `duplicates`, which by default are replies with the same features.
    """
    if duplicates is None:
        duplicates = follower.find_duplicate_replies(game.features)
    rows = follower.build_constraints(gaps, margin, duplicates)
    is_small = count_vertices(*gaps.shape[:2]) <= _MAX_VERTICES
    return _make_vertex_solver(rows) if is_small else _make_simplex_solver(rows)


def map_states(function: Callable[..., Any], state_size: int) -> Callable[..., Any]:
    """Map over a layer in batches that fit in cache, at `state_size` elements per state."""
    batch_size = max(get_cache_size() // state_size, 1)
    return lambda *layer: lax.map(lambda state: function(*state), layer, batch_size=batch_size)


def find_maximum(values: Float[Array, " options"]) -> tuple[Float[Array, ""], Int[Array, ""]]:
    """max and argmax by two single-operand reductions, which XLA vectorises, unlike argmax."""
    maximum, indices = values.max(), jnp.arange(len(values), dtype=jnp.int32)
    return maximum, jnp.where(values == maximum, indices, len(values) - 1).min()


def is_allowed(x: Float[Array, "n *options"], allowed: Bool[Array, " n"] | None) -> Any:
    """Whether each strategy gives zero weight to every forbidden action."""
    return True if allowed is None else jnp.tensordot(1.0 * ~allowed, x, 1) == 0


def _make_vertex_solver(rows: Float[Array, "r n m k"]) -> Callable[..., Any]:
    """The allowed strategies are a face of the simplex, so one enumeration serves all states."""
    x, feasible = enumerate_vertices(rows)
    _, _, m, k = x.shape
    x, feasible = (lax.collapse(a.swapaxes(-3, -2), a.ndim - 2) for a in (x, feasible))

    def solve_state(q: Float[Array, "n m"], allowed: Any) -> tuple[Array, Decisions]:
        values = jnp.where(feasible & is_allowed(x, allowed), (q[..., None] * x).sum(0), -jnp.inf)
        value, index = find_maximum(values.ravel())
        reply, vertex = jnp.divmod(index, feasible.size // m)
        return value, Decisions(x[:, reply, vertex], reply, vertex % k)

    return map_states(solve_state, feasible.size)


def _make_simplex_solver(rows: Float[Array, "r n m k"]) -> Callable[..., Any]:
    k = rows.shape[-1]

    def solve_state(q: Float[Array, "n m"], allowed: Any) -> tuple[Array, Decisions]:
        allowed = None if allowed is None else allowed[:, None]
        x, values = simplex.solve_programs(jnp.repeat(q, k, axis=1), lax.collapse(rows, 2), allowed)
        value, index = find_maximum(values)
        return value, Decisions(x[:, index], *jnp.divmod(index, k))

    if not is_cpu():
        return map_states(solve_state, rows.size)
    # A CPU solves the states sequentially, so that none waits for another's pivots.
    return lambda *layer: lax.map(lambda state: solve_state(*state), layer)
