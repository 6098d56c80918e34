"""The paper's equations 4 to 18 in three stages: within nests, across nests, and each target.

The three coverages are the paper's p, q and r. Each nest's last target is its reference.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from nljax.choice.nests import Nests

Table = Float[Array, "3 N"]

_SINGULAR_RTOL = 1e-12
"""A determinant below this fraction of its terms is rounding error."""

_TIE_RATIO = 1 - 1e-9
"""Ties with a maximum. XLA may round a recomputed value differently, so equality could fail."""


class WithinFit(NamedTuple):
    last_counts: Float[Array, "3 G"]
    last_slope: Float[Array, " G"]
    """γw of its last target."""
    inclusive: Float[Array, "3 G"]
    attacks: Float[Array, "3 G"]


class AcrossFit(NamedTuple):
    """The affine map from a nest's γw and γc to w and c."""

    factor: Float[Array, " G"]
    """μ, or a one-target nest's w."""
    constant: Float[Array, " G"]
    """Relative to the last target's nest, which makes the last c 0."""


class ReferenceNests(NamedTuple):
    """The two nests whose counts affect the estimates of all the others."""

    is_base: Bool[Array, " G"]
    is_partner: Bool[Array, " G"]
    singular: Bool[Array, ""]
    """Whether equation 18's denominator vanished."""


class _Deltas(NamedTuple):
    """The differences of a quantity between coverages: at p minus at q, and at p minus at r."""

    q: Float[Array, "..."]
    r: Float[Array, "..."]

    @classmethod
    def from_values(cls, values: Float[Array, "3 n"]) -> "_Deltas":
        return cls(values[0] - values[1], values[0] - values[2])

    def gather_at(self, indices: Int[Array | np.ndarray, "..."] | int) -> "_Deltas":
        return _Deltas(self.q[indices], self.r[indices])

    def add_scaled(self, factor: Float[Array, "..."], other: "_Deltas") -> "_Deltas":
        return _Deltas(self.q + factor * other.q, self.r + factor * other.r)

    def cross_with(self, other: "_Deltas") -> Float[Array, "..."]:
        """The 2×2 determinant, for Cramer's rule."""
        return self.q * other.r - self.r * other.q

    @property
    def q_is_larger(self) -> Bool[Array, "..."]:
        return jnp.abs(self.q) >= jnp.abs(self.r)

    def divide_by(self, divisor: "_Deltas") -> Float[Array, "..."]:
        """The slope of equation 7, on whichever of q and r differs more from p."""
        use_q = divisor.q_is_larger
        return jnp.where(use_q, self.q, self.r) / jnp.where(use_q, divisor.q, divisor.r)


def solve_within_nests(coverage: Table, counts: Table, nests: Nests) -> WithinFit:
    """Equation 6, and each nest's logsumexp of γu under p, q and r."""
    last_counts = counts[:, nests.last]
    odds = counts / nests.spread(last_counts)
    log_odds = jnp.log(odds)
    dx, dy = _Deltas.from_values(coverage), _Deltas.from_values(log_odds)
    last_dx = dx.gather_at(nests.last[nests.of_target])

    # dy = γw·dx − γw_last·last_dx is two equations in two slopes. Each nest solves them for the
    # target that has the largest determinant.
    determinant = dx.cross_with(last_dx)
    partner = _argmax_per_nest(jnp.abs(determinant), nests)
    numerator = dy.gather_at(partner).cross_with(dx.gather_at(partner))
    last_slope = numerator / jnp.where(nests.lone, 1, determinant[partner])

    # The fit reproduces the observed odds under p and under the coverage that gave the slope,
    # so only the remaining coverage needs an exponential.
    slope, use_q = _solve_target_slopes(coverage, log_odds, last_slope, nests), dx.q_is_larger
    decrease = slope * jnp.where(use_q, dx.r, dx.q)
    last_decrease = nests.spread(last_slope) * jnp.where(use_q, last_dx.r, last_dx.q)
    predicted = jnp.exp(log_odds[0] - decrease + last_decrease)
    fitted = odds[0], jnp.where(use_q, odds[1], predicted), jnp.where(use_q, predicted, odds[2])
    log_sums = jnp.stack([jnp.log(nests.sum(row)) for row in fitted])
    inclusive = log_sums + last_slope * coverage[:, nests.last]
    return WithinFit(last_counts, last_slope, inclusive, nests.sum(counts))


def solve_across_nests(
    coverage: Table, within: WithinFit, nests: Nests, mu: Float[Array, " G"] | None
) -> tuple[AcrossFit, ReferenceNests]:
    """Equation 12, after equation 18 if μ = 1/γ is not given."""
    base = int(np.flatnonzero(~nests.lone)[-1])
    is_base = jnp.asarray(np.arange(nests.count) == base)
    log_odds = jnp.log(within.attacks / within.attacks[:, base, None])
    # A one-target nest's value is w·x + c, so w replaces μ and x replaces the logsumexp.
    inclusive = jnp.where(nests.lone, coverage[:, nests.last], within.inclusive)
    beta, dy = _Deltas.from_values(inclusive), _Deltas.from_values(log_odds)
    references = ReferenceNests(is_base, is_partner=is_base, singular=jnp.array(False))
    if mu is None:
        mu, references = _solve_mu(beta, dy, nests, base)
    lone_w = dy.add_scaled(mu[base], beta.gather_at(base)).divide_by(beta)
    factor = jnp.where(nests.lone, lone_w, mu)
    constant = log_odds[0] - factor * inclusive[0]
    return AcrossFit(factor, constant - constant[nests.index[-1]]), references


def solve_targets(
    coverage: Table,
    counts: Table,
    nests: Nests,
    last_counts: Float[Array, "3 G"],
    last_slope: Float[Array, " G"],
    across: AcrossFit,
) -> tuple[Float[Array, " N"], Float[Array, " N"]]:
    """w and c by equations 7 and 8."""
    log_odds = jnp.log(counts / nests.spread(last_counts))
    slope = _solve_target_slopes(coverage, log_odds, last_slope, nests)
    offset = log_odds[0] + nests.spread(last_slope * coverage[0, nests.last]) - slope * coverage[0]
    factor, constant = map(nests.spread, across)
    return factor * jnp.where(nests.lone[nests.of_target], 1, slope), factor * offset + constant


def _solve_target_slopes(
    coverage: Table, log_odds: Table, last_slope: Float[Array, " G"], nests: Nests
) -> Float[Array, " N"]:
    """γw, by equation 7."""
    dx = _Deltas.from_values(coverage)
    last_dx = dx.gather_at(nests.last[nests.of_target])
    return _Deltas.from_values(log_odds).add_scaled(nests.spread(last_slope), last_dx).divide_by(dx)


def _solve_mu(
    beta: _Deltas, dy: _Deltas, nests: Nests, base: int
) -> tuple[Float[Array, " G"], ReferenceNests]:
    """Solve dy = μ·β − μ_base·β_base for each nest's μ, which is equation 18.

    μ_base comes from the partner, the nest with the largest determinant, by equation 17.
    """
    indices = np.arange(nests.count)
    is_base = jnp.asarray(indices == base)
    determinant = jnp.where(is_base, 0, beta.cross_with(beta.gather_at(base)))
    is_largest = abs(determinant) >= _TIE_RATIO * abs(determinant).max()
    is_partner = indices == jnp.where(is_largest, indices, jnp.inf).min()

    def select_partner(values: Array) -> Array:
        return jnp.where(is_partner, values, 0).sum()

    determinant = jnp.where(is_base | nests.lone, select_partner(determinant), determinant)
    base_numerator = select_partner(dy.cross_with(beta))
    numerator = jnp.where(is_base, base_numerator, dy.cross_with(beta.gather_at(base)))
    # Tied counts can make μ exactly 0, which rounding would report as a γ near 10¹⁶.
    mu = jnp.where(abs(numerator) <= _SINGULAR_RTOL * abs(determinant), 0, numerator / determinant)
    size = abs(beta.q) + abs(beta.r)
    singular = (abs(determinant) <= _SINGULAR_RTOL * (size + size[base])).any()
    return mu, ReferenceNests(is_base, is_partner, singular)


def _argmax_per_nest(score: Float[Array, " N"], nests: Nests) -> Int[Array, " G"]:
    """Ties go to the first target."""
    largest, count = nests.spread(nests.max(score)), nests.targets
    priority = jnp.select([score >= largest, score >= _TIE_RATIO * largest], [0.0, 1.0], 2.0)
    return -nests.max(-priority * count - np.arange(count)).astype(int) % count
