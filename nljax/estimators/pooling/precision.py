"""The pooled posterior's precision: the Fisher information plus the prior's, and solves with it.

Let a step in the parameters move each γu by v. With the expected attacks W of a target, M of a nest
and m of a period, and a nest's y = Σ W·v, the information is the quadratic form

    Σ_cells W·v²  −  Σ_periods Σ_nests (1 − μ²)·y²/M  −  Σ_periods (Σ_nests μ·y)²/m.

If some attacks are not recorded, W counts the recorded ones. The form is then approximate, since
it weights a nest's mean of v by W and not by D. The gradient stays exact.

A target's v depends on its own Q parameters, and on a border of R more: the C that all targets have
in common, and then its nest's 2. `Scores.compute_information` forms the whole matrix, which suits
many periods. `BlockElimination` never does, which suits many targets.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.numpy import matvec, vecmat
from jaxtyping import Array, Float, Int

from nljax.choice.nests import Nests


class Scores(NamedTuple):
    nests: Nests
    mu: Float[Array, " G"]
    per_target: Float[Array, "Q K N"]
    """With `border`, the derivatives of v."""
    border: Float[Array, "R K N"]
    within: Float[Array, "K N"]
    """D(t|τ)."""
    expected: Float[Array, "K N"]

    def compute_gradient(self, counts: Float[Array, "K N"]) -> Float[Array, " P"]:
        """Of the loss. A target's residual r, and its nest's R, weigh v by r − (1 − μ)·D(t|τ)·R."""
        nests, residual = self.nests, counts - self.expected
        weight = self.within * nests.spread((1 - self.mu) * nests.sum(residual)) - residual
        border = nests.sum((self.border * weight).sum(1))
        per_target = (self.per_target * weight).sum(1)
        return jnp.concatenate([per_target.ravel(), border[:-2].sum(1), border[-2:].ravel()])

    def compute_y_weights(self) -> tuple[Float[Array, "K G"], Float[Array, "K G"]]:
        """(1 − μ²)/M and μ/√m. Where no attack is expected, y is 0 and any weight will do."""
        by_nest = self.nests.sum(self.expected)
        by_nest, attacks = (jnp.where(x > 1e-200, x, 1) for x in (by_nest, by_nest.sum(1)))
        return (1 - self.mu**2) / by_nest, self.mu / jnp.sqrt(attacks)[:, None]

    def sum_products(self, left: Float[Array, "a K N"], right: Array) -> Float[Array, "a b N"]:
        """Σ W·left·right over the periods."""
        return jnp.einsum("akn,bkn->abn", left * self.expected, right)

    def compute_information(self) -> Float[Array, "P P"]:
        """Each nest first gets its own copy of the common parameters, so that one row of numbers
        holds every nest's y in a period. The copies are added up at the end."""
        nests, (border_size, period_count, n) = self.nests, self.border.shape
        q, g, common_count = len(self.per_target), nests.count, border_size - 2
        nest = np.r_[np.tile(nests.of_target, q), np.tile(np.arange(g), border_size)]
        parameter = np.r_[: q * n, q * n + np.arange(common_count).repeat(g)]
        parameter = np.r_[parameter, q * n + common_count + np.arange(2 * g)]

        parts = self.per_target * self.expected, nests.sum(self.border * self.expected)
        y = jnp.hstack([part.swapaxes(0, 1).reshape(period_count, -1) for part in parts])
        of_nest, of_period = (weight[:, nest] * y for weight in self.compute_y_weights())
        same_nest = jnp.asarray(nest)[:, None] == nest
        subtracted = jnp.where(same_nest, of_nest.T @ y, 0) + of_period.T @ of_period
        matrix = -_sum_copies(_sum_copies(subtracted, parameter).T, parameter)

        v = jnp.concatenate([self.per_target, self.border])
        border_indices = parameter[q * n :].reshape(border_size, g)[:, nests.of_target]
        indices = np.vstack([parameter[: q * n].reshape(q, n), border_indices])
        return matrix.at[indices[:, None], indices].add(self.sum_products(v, v))


def _sum_copies(rows: Float[Array, "copies n"], parameter: Int[np.ndarray, " copies"]) -> Array:
    return jax.ops.segment_sum(rows, parameter, int(parameter[-1]) + 1)


class FactorizationCosts(NamedTuple):
    """Approximate floating-point operations to form and factor the precision."""

    dense: int
    elimination: int
    """Doubled, since it consists of many small operations."""


def estimate_costs(period_count: int, nests: Nests, per_target_count: int) -> FactorizationCosts:
    k, q, g = period_count, per_target_count, int((~nests.lone).sum()) + 1
    size = q * nests.targets + 4 * g
    elimination = 2 * nests.targets * q * (k + q) ** 2 + 4 * g * (k + 10) ** 3
    return FactorizationCosts(dense=2 * k * size**2 + size**3, elimination=2 * elimination)


def prefers_elimination(period_count: int, nests: Nests, per_target_count: int) -> bool:
    costs = estimate_costs(period_count, nests, per_target_count)
    return costs.elimination < costs.dense


class BlockElimination(NamedTuple):
    """The precision factored in O(N·Q·K² + G·K³): first the targets, then the nests, then the top.

    The two subtracted terms tie all targets together. But −a·y² is the stationary value over σ of
    sign(a)·σ² − 2·√|a|·σ·y. So take one more unknown σ for each period and nest, one h for each
    period, and likewise one e for the prior's coupling of the η. A target then meets only its
    nest's interface q = (ρ, border), through −2·ρ·y with

        ρ = √|(1 − μ²)/M|·σ + (μ/√m)·h.

    A nest's unknowns u = (σ, k, η) meet only those at the top, (h, common, e), and q = T·(u, top).
    Each level keeps the inverse A⁻¹ of its own block, and the gain A⁻¹·B on the next level.
    """

    nests: Nests
    target_inverse: Float[Array, "N Q Q"]
    target_gain: Float[Array, "N Q interface"]
    to_interface: Float[Array, "G interface both"]
    """T."""
    nest_inverse: Float[Array, "G U U"]
    nest_gain: Float[Array, "G U top"]
    top_inverse: Float[Array, "top top"]

    @classmethod
    def from_scores(
        cls, scores: Scores, diagonal: Float[Array, " P"], eta_coupling: Float[Array, " G"]
    ) -> "BlockElimination":
        """Factor information + diag(`diagonal`) − the outer square of `eta_coupling`."""
        nests, per_target, border = scores.nests, scores.per_target, scores.border
        q, k, _ = per_target.shape
        of_target, of_common, of_nest = _split_by_level(diagonal, nests, q)

        # Level 1: the targets.
        target_block = scores.sum_products(per_target, per_target).transpose(2, 0, 1)
        target_inverse = _invert_blocks(target_block + of_target[:, None] * jnp.eye(q))
        cross = jnp.hstack([-per_target * scores.expected, scores.sum_products(per_target, border)])
        cross = cross.transpose(2, 0, 1)
        gain = _multiply_blocks(target_inverse, cross)
        with_rho = -nests.sum(border * scores.expected).transpose(2, 0, 1)
        with_border = nests.sum(scores.sum_products(border, border)).transpose(2, 0, 1)
        no_rho = jnp.zeros((nests.count, k, k))
        interface_block = jnp.block([[no_rho, with_rho.mT], [with_rho, with_border]])
        interface_block -= _sum_products_by_nest(cross, gain, nests)

        # Level 2: the nests. T has one entry in each column, so Tᵀ·block·T is a scaled gather.
        by_nest, by_period = (weight.T for weight in scores.compute_y_weights())
        row, entry = _build_interface_map(jnp.sqrt(abs(by_nest)), by_period, len(of_common))
        block, u = interface_block[:, row][..., row] * entry[:, None] * entry[..., None], k + 2
        cross = block[:, :u, u:].at[:, -1, -1].set(-eta_coupling)
        nest_diagonal = jnp.hstack([jnp.where(by_nest < 0, -1, 1), of_nest])
        nest_inverse = _invert_equilibrated(block[:, :u, :u] + nest_diagonal[:, None] * jnp.eye(u))
        nest_gain = nest_inverse @ cross

        # Level 3: the top.
        top = block[:, u:, u:].sum(0) - jnp.tensordot(cross, nest_gain, ((0, 1), (0, 1)))
        top += jnp.diag(jnp.concatenate([jnp.ones(k), of_common, jnp.ones(1)]))
        to_interface = entry[:, None] * (jnp.arange(k + len(border))[:, None] == row)
        return cls(
            nests, target_inverse, gain, to_interface, nest_inverse, nest_gain, jnp.linalg.inv(top)
        )

    def solve(self, right: Float[Array, " P"]) -> Float[Array, " P"]:
        nests, u = self.nests, self.nest_gain.shape[1]
        common = slice(u - 2, -1)
        on_target, on_common, on_nest = _split_by_level(right, nests, self.target_gain.shape[1])
        on_interface = -nests.sum(_multiply_blocks(on_target[:, None], self.target_gain)[:, 0].T).T
        on_u, on_top = jnp.split(vecmat(on_interface, self.to_interface), [u], axis=1)
        on_u = on_u.at[:, -2:].add(on_nest)
        on_top = (on_top - vecmat(on_u, self.nest_gain)).sum(0).at[common].add(on_common)

        top = self.top_inverse @ on_top
        of_nest = matvec(self.nest_inverse, on_u) - self.nest_gain @ top
        interface = matvec(self.to_interface[..., :u], of_nest) + self.to_interface[..., u:] @ top
        of_target = _multiply_blocks(self.target_inverse, on_target[..., None])
        of_target -= _multiply_blocks(self.target_gain, interface[nests.of_target, :, None])
        return jnp.concatenate(
            [of_target[..., 0].T.ravel(), top[common], of_nest[:, -2:].T.ravel()]
        )

    def compute_variances(self) -> Float[Array, " P"]:
        """A level's covariance is A⁻¹ + gain·(the next level's covariance)·gainᵀ."""
        u, top, gain = self.nest_gain.shape[1], self.top_inverse, self.target_gain
        by_u = self.to_interface[..., :u]
        by_top = self.to_interface[..., u:] - by_u @ self.nest_gain
        of_interface = by_u @ self.nest_inverse @ by_u.mT + by_top @ top @ by_top.mT
        of_target = self.target_inverse.diagonal(0, 1, 2)
        of_target += (_multiply_by_nest(gain, of_interface, self.nests) * gain).sum(2)
        of_nest = of_interface.diagonal(0, 1, 2)[:, -2:]
        return jnp.concatenate([of_target.T.ravel(), top.diagonal()[u - 2 : -1], of_nest.T.ravel()])


def _invert_equilibrated(blocks: Float[Array, "G U U"]) -> Float[Array, "G U U"]:
    """Unscaled, pivoting would mix the huge diagonal entry of a held η into the other rows."""
    scale = jnp.maximum(abs(blocks.diagonal(0, 1, 2)), 1) ** -0.5
    scales = scale[:, None] * scale[..., None]
    return jnp.linalg.inv(blocks * scales) * scales


def _multiply_blocks(left: Float[Array, "N a b"], right: Array) -> Float[Array, "N a c"]:
    """The tiny products of the static model are quicker as one fused loop."""
    if 2 not in left.shape[1:]:
        return left @ right
    return (left[..., None] * right[:, None]).sum(2)


def _invert_blocks(blocks: Float[Array, "N Q Q"]) -> Float[Array, "N Q Q"]:
    """A 2×2 inverse is the adjugate over the determinant, which saves a LAPACK call a target."""
    if blocks.shape[1] > 2:
        return jnp.linalg.inv(blocks)
    (a, b), (_, d) = blocks.transpose(1, 2, 0)
    return (jnp.array([[d, -b], [-b, a]]) / (a * d - b**2)).transpose(2, 0, 1)


def _split_by_level(
    vector: Float[Array, " P"], nests: Nests, per_target_count: int
) -> tuple[Float[Array, "N Q"], Float[Array, " C"], Float[Array, "G 2"]]:
    boundaries = [per_target_count * nests.targets, len(vector) - 2 * nests.count]
    of_target, common, of_nest = jnp.split(vector, boundaries)
    return of_target.reshape(per_target_count, -1).T, common, of_nest.reshape(2, -1).T


def _build_interface_map(
    by_sigma: Float[Array, "G K"], by_h: Float[Array, "G K"], common_count: int
) -> tuple[Int[np.ndarray, " both"], Float[Array, "G both"]]:
    """The row and the value of the one entry in each column of T.

    T takes (σ, k, η, h, common, e) to (ρ, common, k, η). The column of e is 0.
    """
    g, k = by_sigma.shape
    rho, common, of_nest = np.split(np.arange(k + common_count + 2), [k, k + common_count])
    entries = [by_sigma, jnp.ones((g, 2)), by_h, jnp.ones((g, common_count)), jnp.zeros((g, 1))]
    return np.r_[rho, of_nest, rho, common, 0], jnp.hstack(entries)


def _plan_chunks(nests: Nests) -> tuple[Int[np.ndarray, " N"], Int[np.ndarray, " chunks"], int]:
    """Cut uneven nests into equal chunks, which matrix products need, with under 2N slots in all.

    Returns each target's slot in the chunks, each chunk's nest, and the targets in a chunk.
    """
    sizes, width = np.bincount(nests.of_target), -(-nests.targets // nests.count)
    chunk_counts = -(-sizes // width)
    padding = chunk_counts * width - sizes
    rank = np.argsort(np.argsort(nests.of_target, kind="stable"))
    slot = rank + (np.cumsum(padding) - padding)[nests.of_target]
    return slot, np.arange(nests.count).repeat(chunk_counts), width


def _to_chunks(rows: Float[Array, "N Q n"], nests: Nests) -> Float[Array, "chunks rows n"]:
    slot, nest, width = _plan_chunks(nests)
    padded = jnp.zeros((len(nest) * width, *rows.shape[1:])).at[slot].set(rows)
    return padded.reshape(len(nest), -1, rows.shape[2])


def _sum_products_by_nest(
    left: Float[Array, "N Q n"], right: Float[Array, "N Q n"], nests: Nests
) -> Float[Array, "G n n"]:
    """Σ leftᵀ·right over each nest's targets."""
    by_chunk = _to_chunks(left, nests).mT @ _to_chunks(right, nests)
    return jax.ops.segment_sum(by_chunk, _plan_chunks(nests)[1], nests.count)


def _multiply_by_nest(
    rows: Float[Array, "N Q n"], matrices: Float[Array, "G n n"], nests: Nests
) -> Float[Array, "N Q n"]:
    """Each target's rows times its nest's matrix."""
    slot, nest, _ = _plan_chunks(nests)
    return (_to_chunks(rows, nests) @ matrices[nest]).reshape(-1, *rows.shape[1:])[slot]
