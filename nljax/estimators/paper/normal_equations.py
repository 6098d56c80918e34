"""Two solvers for the linear least squares in a step of `gls`, for few coverages and for many.

With v = γu and its weighted mean s over a nest, a step minimises

    Σ_targets W·(v − s − y)²  +  Σ_nests M·(k + I·dμ + μ·s − h − response)²,

where y is a target's log count minus its nest's weighted mean. The matrix of that problem is the
Fisher information at the observed shares.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.numpy import matvec, vecdot
from jaxtyping import Array, Bool, Float

from nljax._backend.linalg import SINGULAR, invert_by_sweeps
from nljax.choice.nests import Nests
from nljax.choice.probabilities import Choice
from nljax.estimators.paper.information import Information, Lines, SmoothParams, TargetBlocks
from nljax.estimators.paper.scores import Scores


class Iterate(NamedTuple):
    targets: Float[Array, "_ _"]
    """The target parameters, in the solver's representation."""
    constant: Float[Array, " G"]
    mu: Float[Array, " G"]
    singular: Bool[Array, ""]


class EliminationSolver(NamedTuple):
    """Eliminates the targets once for all steps, in O(N·K²) memory, and represents them by ρ."""

    targets: TargetBlocks
    uncoupled: Lines
    """Each target's separate regression of y."""
    f: Float[Array, "G K"]
    attacks: Float[Array, "G K"]

    @classmethod
    def from_counts(
        cls, coverage: Array, counts: Array, y: Array, attacks: Array, nests: Nests
    ) -> "EliminationSolver":
        targets, weighted = TargetBlocks.from_weights(coverage, counts, nests), counts * y
        uncoupled = targets.solve_uncoupled((weighted * coverage).sum(0), weighted.sum(0))
        return cls(targets, uncoupled, nests.sum(targets.apply_weights(uncoupled)).T, attacks)

    def fit_within_nests(self) -> Float[Array, "G K"]:
        information = Information.from_targets(self.targets, 0 * self.f, jnp.zeros(len(self.f)))
        return information.solve_base_rho(self.f)

    def compute_mean_utility(self, rho: Float[Array, "G K"]) -> Float[Array, "G K"]:
        """s = M⁻¹(f + Pρ)."""
        return (self.f + matvec(self.targets.projection, rho)) / self.attacks

    def sum_within_squares(self, rho: Float[Array, "G K"]) -> Float[Array, ""]:
        """Omits the residuals of `uncoupled`, which are the same in every step."""
        explained = vecdot(self.targets.nest_weight, self.compute_mean_utility(rho) ** 2)
        return (vecdot(rho, matvec(self.targets.projection, rho)) - explained).sum()

    def solve_step(self, mu: Array, inclusive: Array, response: Array, held: Array) -> Iterate:
        weighted, shift = self.targets.nest_weight * response, mu[:, None] * response
        f = self.f + matvec(self.targets.projection, shift)
        factors = Information.from_targets(self.targets, inclusive, mu).eliminate_nests(held)
        step = factors.solve_nests(f, weighted.sum(1), vecdot(weighted, inclusive), 0 * mu)
        return Iterate(step.rho + shift, step.constant, mu + step.mu, factors.singular)

    def recover_lines(self, rho: Float[Array, "G K"]) -> tuple[Array, Array]:
        """γw and γc."""
        return self.targets.back_substitute(self.uncoupled, rho)


class DenseSolver(NamedTuple):
    """Forms the full matrix, in O(N·K + N²) memory, and represents targets by slope and level."""

    nests: Nests
    mean_x: Float[Array, " N"]
    centered_x: Float[Array, "K N"]
    counts: Float[Array, "K N"]
    y: Float[Array, "K N"]
    attacks: Float[Array, "G K"]

    @classmethod
    def from_counts(
        cls, coverage: Array, counts: Array, y: Array, attacks: Array, nests: Nests
    ) -> "DenseSolver":
        mean_x = jax.lax.stop_gradient(coverage.mean(0))
        return cls(nests, mean_x, coverage - mean_x, counts, y, attacks)

    def fit_within_nests(self) -> Float[Array, "2 N"]:
        zero, zero_table = jnp.zeros(self.nests.count), 0 * self.attacks
        return self.solve_step(zero, zero_table, zero_table, zero == 0).targets

    def compute_mean_utility(self, lines: Float[Array, "2 N"]) -> Float[Array, "G K"]:
        utility = lines[0] * self.centered_x + lines[1]
        return self.nests.sum(self.counts * utility).T / self.attacks

    def sum_within_squares(self, lines: Float[Array, "2 N"]) -> Float[Array, ""]:
        utility = lines[0] * self.centered_x + lines[1]
        centered = utility - self.nests.spread(self.compute_mean_utility(lines).T)
        return (self.counts * (centered - self.y) ** 2).sum()

    def solve_step(self, mu: Array, inclusive: Array, response: Array, held: Array) -> Iterate:
        nests, counts, centered_x = self.nests, self.counts, self.centered_x
        weight = nests.sum(counts).T
        within = counts / nests.spread(self.attacks.T)
        log_nest_probs = jnp.log(self.attacks / self.attacks.sum(0)).T
        choice = Choice(0 * counts, log_nest_probs, inclusive.T)
        information = Scores(nests, centered_x, mu, choice, within, counts).compute_information()

        # The right-hand side has few terms because y and the response are centered.
        utility_rhs = counts * (self.y + nests.spread((mu[:, None] * response).T))
        nest_rhs = (weight * response).sum(1), vecdot(weight * response, inclusive)
        target_rhs = (utility_rhs * centered_x).sum(0), utility_rhs.sum(0)
        rhs = SmoothParams(*target_rhs, *nest_rhs).to_vector()

        # Each nest's last level and the last k stay at 0, since the others could offset them.
        is_last = np.isin(np.arange(nests.targets), nests.last)
        scale = SmoothParams(
            slope=jnp.maximum((counts * centered_x**2).sum(0), SINGULAR * counts.sum(0)),
            offset=counts.sum(0) * ~is_last,
            constant=weight.sum(1).at[-1].set(0),
            mu=vecdot(weight, 1 + inclusive**2) * ~held,
        ).to_vector()
        free = scale > 0
        inverse, singular = invert_by_sweeps(jnp.where(free & free[:, None], information, 0), scale)
        slope, offset, constant, mu_step = SmoothParams.from_vector(inverse @ rhs, nests)

        # Each nest's mean of v moves into its k, so that I keeps its level from step to step.
        level = nests.sum((counts * (slope * centered_x + offset)).sum(0)) / weight.sum(1)
        lines = jnp.stack([slope, offset - nests.spread(level)])
        return Iterate(lines, constant + mu * level, mu + mu_step, singular)

    def recover_lines(self, lines: Float[Array, "2 N"]) -> tuple[Array, Array]:
        return lines[0], lines[1] - lines[0] * self.mean_x
