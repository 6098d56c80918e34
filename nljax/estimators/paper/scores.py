"""Dense P×P matrices of the paper's model, in O(K·P²) time and memory linear in the periods.

In the smooth parameters (a, b, k, μ), with a nest's inclusive value I and value V = k + μI, the
score of an attack on target t in nest τ is

    J = d(γu_t) + (dV_τ − dI_τ) − h,      h = Σ_nests D_τ·dV_τ.

Each parameter affects only one nest's I and V. So one row of P numbers holds every nest's dI in a
period, and a sum over nests of outer products is one product of such rows, with the entries
between different nests set to 0.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from nljax.choice.nests import Nests
from nljax.choice.probabilities import Choice

_Rows = Float[Array, "K P"]
_Matrix = Float[Array, "P P"]


class Scores(NamedTuple):
    nests: Nests
    coverage: Float[Array, "K N"]
    mu: Float[Array, " G"]
    choice: Choice
    within: Float[Array, "K N"]
    """D(t|τ)."""
    expected: Float[Array, "K N"]

    def compute_information(self) -> _Matrix:
        return self.sum_outer_products(self.expected)

    def sum_outer_products(self, weight: Float[Array, "K N"]) -> _Matrix:
        """Σ weight·JJᵀ. With q = dV − dI, a nest's weight Y and its y = Σ weight·d(γu), that is

        Σ_targets weight·d(γu)²  +  Σ_nests (yqᵀ + qyᵀ + Y·qqᵀ)  −  (ℓhᵀ + hℓᵀ)  +  (ΣY)·hhᵀ,

        for ℓ = Σ_nests y + Y·q.
        """
        d_inclusive, d_value = self._differentiate_nests()
        q = d_value - d_inclusive
        h = self._spread_to_params(jnp.exp(self.choice.log_nest_probs)) * d_value
        y = self._sum_utility_gradients(weight)
        total = self._spread_to_params(self.nests.sum(weight))
        nest_terms = self._mask_cross_nest(_sum_symmetric_outer(y + total * q / 2, q))
        period_terms = _sum_symmetric_outer(y + total * q - weight.sum(1, keepdims=True) * h / 2, h)
        return self._add_target_blocks(nest_terms - period_terms, weight)

    def compute_hessian(self, counts: Float[Array, "K N"]) -> _Matrix:
        """The Hessian of the negative log-likelihood. With a nest's count residual R, it is

        information + Σ_nests R·[(1 − μ)·(Σ D(t|τ)·d(γu)² − dI²) − dμ·dIᵀ − dI·dμᵀ].
        """
        residual = self.nests.sum(counts - self.expected)
        d_inclusive, _ = self._differentiate_nests()
        damped = (1 - self.mu) * residual
        mu_rows = jnp.pad(residual, [(0, 0), (d_inclusive.shape[1] - self.nests.count, 0)])
        rows = mu_rows + self._spread_to_params(damped) * d_inclusive / 2
        nest_terms = _sum_symmetric_outer(rows, d_inclusive)
        weight = self.within * self.nests.spread(damped)
        matrix = self.compute_information() - self._mask_cross_nest(nest_terms)
        return self._add_target_blocks(matrix, weight)

    @property
    def _nest_of_parameter(self) -> Int[np.ndarray, " P"]:
        of_target, nest_index = self.nests.of_target, np.arange(self.nests.count)
        return np.concatenate([of_target, of_target, nest_index, nest_index])

    def _spread_to_params(self, nest_values: Float[Array, "*K G"]) -> Float[Array, "*K P"]:
        return nest_values[..., self._nest_of_parameter]

    def _sum_utility_gradients(self, weight: Float[Array, "K N"]) -> _Rows:
        rows = jnp.hstack([weight * self.coverage, weight])
        return jnp.pad(rows, [(0, 0), (0, 2 * self.nests.count)])

    def _differentiate_nests(self) -> tuple[_Rows, _Rows]:
        """dI = Σ D(t|τ)·d(γu), and dV = μ·dI + dk + I·dμ."""
        d_inclusive, inclusive = self._sum_utility_gradients(self.within), self.choice.inclusive
        direct = jnp.hstack([jnp.ones_like(inclusive), inclusive])
        direct = jnp.pad(direct, [(0, 0), (2 * self.nests.targets, 0)])
        return d_inclusive, self._spread_to_params(self.mu) * d_inclusive + direct

    def _mask_cross_nest(self, matrix: _Matrix) -> _Matrix:
        nest = jnp.asarray(self._nest_of_parameter)
        return jnp.where(nest == nest[:, None], matrix, 0)

    def _add_target_blocks(self, matrix: _Matrix, weight: Float[Array, "K N"]) -> _Matrix:
        """Add Σ weight·d(γu)², which is a 2×2 block in each target's a and b."""
        a = np.arange(self.nests.targets)
        b = a + self.nests.targets
        cross = (weight * self.coverage).sum(0)
        entries = jnp.concatenate([(weight * self.coverage**2).sum(0), cross, cross, weight.sum(0)])
        return matrix.at[np.r_[a, a, b, b], np.r_[a, b, a, b]].add(entries)


def _sum_symmetric_outer(left: _Rows, right: _Rows) -> _Matrix:
    return jnp.vstack([left, right]).T @ jnp.vstack([right, left])
