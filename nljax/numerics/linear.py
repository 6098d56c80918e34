"""The inverses of large symmetric matrices, which may be singular."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

_MIN_EIGENVALUE = 1e-12
"""With a unit diagonal, an eigenvalue below this is rounding noise: P·2⁻⁵² for P in thousands."""

_MIN_NULL_WEIGHT = 1e-8
"""A parameter is flat if the squared norm of its component in the null space exceeds this."""


class Cholesky(NamedTuple):
    """A positive definite matrix as L·Lᵀ."""

    lower: Float[Array, "P P"]

    @classmethod
    def from_matrix(cls, matrix: Float[Array, "P P"]) -> "Cholesky":
        return cls(jnp.linalg.cholesky(matrix, symmetrize_input=False))

    def solve(self, rhs: Float[Array, " P"]) -> Float[Array, " P"]:
        return jax.scipy.linalg.cho_solve((self.lower, True), rhs)

    def compute_inverse_root(self) -> Float[Array, "P P"]:
        """The R with RᵀR = matrix⁻¹."""
        return jax.scipy.linalg.solve_triangular(self.lower, jnp.eye(len(self.lower)), lower=True)

    def compute_variances(self) -> Float[Array, " P"]:
        """The diagonal of the inverse."""
        return (self.compute_inverse_root() ** 2).sum(0)


class PseudoInverse(NamedTuple):
    """The Moore–Penrose inverse of a positive semidefinite matrix."""

    matrix: Float[Array, "P P"]
    flat: Bool[Array, " P"]
    """The parameters with a component in the null space."""

    @classmethod
    def from_matrix(cls, matrix: Float[Array, "P P"], free: Bool[Array, " P"]) -> "PseudoInverse":
        """Of the `free` rows and columns, with 0 in the others."""
        return _compute_pseudo_inverse(matrix, free)


@jax.custom_jvp
def _compute_pseudo_inverse(matrix: Array, free: Array) -> PseudoInverse:
    scaled, scale = _equilibrate(matrix, free)
    inverse, is_definite = _invert_by_cholesky(scaled)
    result = lax.cond(
        is_definite | ~jnp.isfinite(scaled).all(),
        lambda: PseudoInverse(inverse / scale / scale[:, None], jnp.zeros_like(free)),
        lambda: _invert_by_eigh(scaled, scale),
    )
    return result._replace(matrix=jnp.where(free & free[:, None], result.matrix, 0))


@_compute_pseudo_inverse.defjvp
def _pseudo_inverse_jvp(primals: tuple[Array, Array], tangents: Any) -> tuple[Any, Any]:
    """dA⁺ = −A⁺·dA·A⁺, for the parameters that are not flat."""
    result, (d_matrix, d_flat) = _compute_pseudo_inverse(*primals), tangents
    return result, PseudoInverse(-result.matrix @ d_matrix @ result.matrix, d_flat)


def invert_definite(
    matrix: Float[Array, "P P"], free: Bool[Array, " P"]
) -> tuple[Float[Array, "P P"], Bool[Array, ""]]:
    """The inverse of the `free` rows and columns, and whether they are positive definite."""
    scaled, scale = _equilibrate(matrix, free)
    inverse, is_definite = _invert_by_cholesky(scaled)
    return jnp.where(free & free[:, None], inverse / scale / scale[:, None], 0), is_definite


def _equilibrate(matrix: Array, free: Array) -> tuple[Array, Array]:
    """Scale to a unit diagonal, so that the numerical rank does not depend on the units."""
    diagonal = matrix.diagonal()
    # An entry that is only the square of a rounding error must not be scaled up.
    scale = jnp.sqrt(jnp.maximum(diagonal, _MIN_EIGENVALUE**2 * jnp.where(free, diagonal, 0).max()))
    scale = jnp.where(free & (scale > 0), scale, 1)
    scaled = matrix / scale / scale[:, None]
    return jnp.where(free & free[:, None], scaled, jnp.diag(~free)), scale


def _invert_by_cholesky(scaled: Array) -> tuple[Array, Array]:
    root = Cholesky.from_matrix(scaled).compute_inverse_root()
    inverse = root.T @ root
    # The trace is at least the inverse of the smallest eigenvalue, and NaN if one is negative.
    return inverse, inverse.trace() < 1 / _MIN_EIGENVALUE


def _invert_by_eigh(scaled: Array, scale: Array) -> PseudoInverse:
    values, vectors = jnp.linalg.eigh(jnp.nan_to_num(scaled))
    is_flat = values < _MIN_EIGENVALUE
    flat = (vectors**2 * is_flat).sum(1) > _MIN_NULL_WEIGHT
    vectors /= scale[:, None]
    inverse = vectors * jnp.where(is_flat, 0, 1 / values) @ vectors.T
    # That inverse is orthogonal to the null space in the scaled units, which change every step.
    # Projecting in the original units keeps the null-space component at its initial value.
    basis, _ = jnp.linalg.qr(jnp.where(flat[:, None] & is_flat, vectors, 0))
    projector = jnp.eye(len(scale)) - basis * is_flat @ basis.T
    return PseudoInverse(projector @ inverse @ projector, flat)
