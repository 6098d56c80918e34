"""Vertex enumeration for small polytopes {x ≥ 0, Σx = 1, A·x ≥ 0}."""

import functools
import math
from itertools import combinations, product

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from nljax.dynamic.follower import FEASIBILITY_TOLERANCE


def count_vertices(action_count: int, reply_count: int) -> int:
    return math.comb(action_count + reply_count - 1, action_count - 1)


def enumerate_vertices(
    rows: Float[Array, "r n *batch"],
) -> tuple[Float[Array, "n V *batch"], Bool[Array, "V *batch"]]:
    """Every basic solution, and whether it is feasible.

    A point that mixes k actions on k − 1 active rows is proportional to their signed minors
    (Cramer's rule), and each minor of the next size is such a point times one more row.
    """
    r, n, *batch = rows.shape
    batch_axes = tuple(range(2, rows.ndim))
    minors, points = jnp.ones((1, *batch)), []
    for size in range(1, min(n, r + 1) + 1):
        minor, sign, point, row = _build_index_tables(r, n, size)
        points.append(minors[minor] * np.expand_dims(sign, batch_axes))
        if len(row):
            minors = (points[-1][:, point] * rows[row].swapaxes(0, 1)).sum(0)
    x = jnp.concatenate(points, axis=1)
    x = jnp.maximum(x * jnp.sign(x.sum(0)), 0)
    x = x / x.sum(0)
    slack = (rows.swapaxes(0, 1)[:, :, None] * x[:, None]).sum(0)
    feasible = (slack >= -FEASIBILITY_TOLERANCE).all(0)
    return jnp.where(feasible, x, 0), feasible


@functools.cache
def _build_index_tables(r: int, n: int, size: int) -> tuple[np.ndarray, ...]:
    """Each point's minors and signs by action, and each next minor's point and row."""

    def index_submatrices(height: int, width: int) -> dict[tuple[tuple[int, ...], ...], int]:
        pairs = product(combinations(range(r), height), combinations(range(n), width))
        return {pair: index for index, pair in enumerate(pairs)}

    minors, points = index_submatrices(size - 1, size - 1), index_submatrices(size - 1, size)
    minor, sign = np.zeros((n, len(points)), int), np.zeros((n, len(points)))
    for (rows, support), index in points.items():
        for column, action in enumerate(support):
            minor[action, index] = minors[rows, support[:column] + support[column + 1 :]]
            sign[action, index] = (-1) ** column
    squares = index_submatrices(size, size)
    larger = [(points[rows[1:], support], rows[0]) for rows, support in squares]
    return minor, sign, *np.array(larger, int).reshape(-1, 2).T
