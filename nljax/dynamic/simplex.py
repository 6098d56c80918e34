"""Batched small linear programs: maximise q·x over {x ≥ 0, Σx = 1, A·x ≥ 0}.

The dual simplex method starts at the best pure action, so it needs no first phase.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from nljax.dynamic.follower import FEASIBILITY_TOLERANCE

_MIN_PIVOT = 1e-10


class _Tableau(NamedTuple):
    """Basic variables, then the objective, as `table @ [non-basic variables, 1]`."""

    table: Float[Array, "rows columns L"]
    basic: Int[Array, "rows L"]
    non_basic: Int[Array, "columns L"]
    active: Bool[Array, " L"]
    pivot_count: Int[Array, ""]


def solve_programs(
    q: Float[Array, "n L"], rows: Float[Array, "r n L"], allowed: Bool[Array, "n #L"] | None = None
) -> tuple[Float[Array, "n L"], Float[Array, " L"]]:
    """The optimal x and its value: −∞ if infeasible, NaN if the pivot limit is reached.

    An action that is not `allowed` gets a zero column, so it never enters the basis.
    """
    r, n, lanes = rows.shape
    actions = jnp.arange(n)[:, None]
    span = jnp.ptp(q, axis=0)
    # Perturb the costs, since ties between actions could make the pivots cycle.
    costs = (q - q.max(0)) / jnp.where(span > 0, span, 1) + 1e-13 * np.sqrt(np.arange(n))[:, None]
    allowed = jnp.ones((n, 1), bool) if allowed is None else allowed
    first = jnp.where(allowed, costs, -jnp.inf).argmax(0)
    table = jnp.concatenate([jnp.zeros((1, n, lanes)), rows, costs[None]])
    constant = jnp.take_along_axis(table, first[None, None], axis=1).at[0].set(1)
    table = jnp.where((actions == first) | ~allowed, 0, table - constant)
    start = _Tableau(
        jnp.concatenate([table, constant], axis=1),
        basic=jnp.full((r + 2, lanes), -1).at[0].set(first),
        non_basic=jnp.full((n + 1, lanes), -1).at[:n].set(jnp.where(actions == first, -1, actions)),
        active=jnp.ones(lanes, bool),
        pivot_count=jnp.array(0),
    )
    limit = 20 * (n + r)
    end = lax.while_loop(lambda t: t.active.any() & (t.pivot_count < limit), _apply_pivot, start)
    x = jnp.maximum(jnp.where(end.basic == actions[:, None], end.table[:, -1], 0).sum(1), 0)
    x /= x.sum(0)
    feasible = (end.table[:-1, -1] >= -FEASIBILITY_TOLERANCE).all(0)
    return x, jnp.where(end.active, jnp.nan, jnp.where(feasible, (q * x).sum(0), -jnp.inf))


def _apply_pivot(tableau: _Tableau) -> _Tableau:
    table, basic, non_basic, _, pivot_count = tableau
    leaving = table[:-1, -1].argmin(0)
    row = jnp.take_along_axis(table, leaving[None, None], axis=0)[0]
    ratio = jnp.where(row[:-1] > _MIN_PIVOT, -table[-1, :-1] / row[:-1], jnp.inf)
    entering = ratio.argmin(0)
    active = (row[-1] < -FEASIBILITY_TOLERANCE) & (ratio.min(0) < jnp.inf)
    in_row = (jnp.arange(len(table))[:, None] == leaving) & active
    in_column = (jnp.arange(len(row))[:, None] == entering) & active
    column = jnp.take_along_axis(table, entering[None, None], axis=1)[:, 0]
    pivot = jnp.take_along_axis(row, entering[None], axis=0)
    new_row = jnp.where(active, jnp.where(in_column, 1, -row) / pivot, 0)
    column = jnp.where(in_row, 1, column)
    return _Tableau(
        jnp.where(in_row[:, None] | in_column, 0, table) + column[:, None] * new_row,
        jnp.where(in_row, jnp.take_along_axis(non_basic, entering[None], axis=0), basic),
        jnp.where(in_column, jnp.take_along_axis(basic, leaving[None], axis=0), non_basic),
        active,
        pivot_count + 1,
    )
