"""The inverses of many small symmetric matrices, in elementwise arithmetic.

LAPACK is many times slower at these sizes.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

SINGULAR = 1e-13
"""A pivot below this share of its scale, some 500 rounding errors, is taken for noise."""

_MAX_UNROLLED_SIZE = 3
"""For the paper's three coverages, sweeps without a loop make `gls` an eighth quicker."""


def invert_pivot(pivot: Float[Array, "..."], scale: Float[Array, "..."]) -> Float[Array, "..."]:
    """1 / pivot, or 0 where the pivot is lost in rounding, so that its unknown does not change."""
    is_regular = pivot > SINGULAR * scale
    return jnp.where(is_regular, 1 / jnp.where(is_regular, pivot, 1), 0)


def invert_by_sweeps(
    matrix: Float[Array, "*batch k k"], scale: Float[Array, "*batch k"]
) -> tuple[Float[Array, "*batch k k"], Bool[Array, ""]]:
    """Generalised inverses of positive semidefinite matrices, and whether any is singular.

    This is Goodnight's sweep operator. `scale` is the size of the terms that were summed into each
    diagonal entry. A row with none, such as an unused coverage's, is left out.
    """
    size = matrix.shape[-1]

    def sweep_pivot(j: Array | int, matrix: Array) -> Array:
        is_pivot = np.arange(size) == j
        row = matrix[..., j, :]
        inverse = invert_pivot(row[..., j], scale[..., j])[..., None, None]
        row = jnp.where(is_pivot, -1, row)
        others = jnp.where(is_pivot | is_pivot[:, None], 0, matrix)
        return others - row[..., None, :] * row[..., None] * inverse

    if size <= _MAX_UNROLLED_SIZE:
        matrix = functools.reduce(lambda matrix, j: sweep_pivot(j, matrix), range(size), matrix)
    else:
        matrix = lax.fori_loop(0, size, sweep_pivot, matrix)
    diagonal = matrix[..., np.arange(size), np.arange(size)]
    return -matrix, ((diagonal == 0) & (scale > 0)).any()
