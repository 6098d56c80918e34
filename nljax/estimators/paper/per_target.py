"""The likelihood of the paper's model, in the smooth parameters of `information`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from nljax.choice.model import NestedLogit
from nljax.choice.nests import Nests
from nljax.choice.probabilities import Choice, compute_choice
from nljax.estimators.bounds import Step
from nljax.estimators.fit import Parameters
from nljax.estimators.likelihood import compute_deviance
from nljax.estimators.paper.information import Factors, Information, SmoothParams, TargetBlocks
from nljax.estimators.paper.scores import Scores
from nljax.estimators.problem import Linearization, Problem
from nljax.numerics.linear import PseudoInverse

_Params = Float[Array, " P"]

_DENSE_SOLVE_OVERHEAD = 50_000
"""The fixed cost of a LAPACK call, in operations of the elimination."""


def prefers_elimination(coverage_count: int, nests: Nests) -> bool:
    """Whether elimination costs less than a dense solve, whose memory is linear in the periods."""
    cost = nests.targets * coverage_count**2 + nests.count * coverage_count**3
    return cost <= (2 * nests.targets + 2 * nests.count) ** 3 + _DENSE_SOLVE_OVERHEAD


def count_cells_per_fit(coverage_count: int, nests: Nests) -> int:
    """The size of the largest array in a likelihood search."""
    if prefers_elimination(coverage_count, nests):
        return coverage_count * nests.targets * max(coverage_count // 3, 1)
    return max(coverage_count * nests.targets // 8, (2 * nests.targets + 2 * nests.count) ** 2)


class _Periods(NamedTuple):
    coverage: Float[Array, "K N"]
    available: Bool[Array, "K N"] | None


class _Evaluation(NamedTuple):
    choice: Choice
    within: Float[Array, "K N"]
    """D(t|τ)."""
    expected: Float[Array, "K N"]
    loss: Float[Array, ""]
    gradient: _Params


class PerTargetProblem(Problem):
    """Coverage is standardized to (x − center)/scale, which optax's optimizers need."""

    nests: Nests
    center: Float[Array, " N"]
    scale: Float[Array, " N"]

    @classmethod
    def from_counts(
        cls,
        counts: Float[Array, "K N"],
        coverage: Float[Array, "K N"],
        nests: Nests,
        available: Bool[Array, "K N"] | None = None,
    ) -> "PerTargetProblem":
        # The estimate does not depend on the standardization, so its derivatives need not either.
        center, scale = jax.lax.stop_gradient((coverage.mean(0), coverage.std(0)))
        # A coverage that varies by rounding alone is made exactly constant.
        scale = jnp.where(scale > 1e-12 * jnp.maximum(abs(center), 1), scale, jnp.inf)
        return cls(counts, _Periods((coverage - center) / scale, available), nests, center, scale)

    def _unpack_params(self, params: _Params) -> SmoothParams:
        return SmoothParams.from_vector(params, self.nests)

    def get_start(self, mu: Float[Array, " G"]) -> _Params:
        """Zero slopes, with offsets that reproduce each target's observed share of attacks."""
        attacks = self.counts.sum(0) + 0.5
        nest_attacks = self.nests.sum(attacks)
        offset = jnp.log(attacks / self.nests.spread(nest_attacks))
        return SmoothParams(jnp.zeros_like(offset), offset, jnp.log(nest_attacks), mu).to_vector()

    def encode_model(self, model: NestedLogit) -> _Params:
        gamma = jnp.where(self.nests.lone, 1, model.gamma)
        target_gamma = self.nests.spread(gamma)
        slope = target_gamma * model.w * jnp.where(self.scale < jnp.inf, self.scale, 0)
        offset = target_gamma * (model.c + model.w * self.center)
        # Move each nest's level from b to k. In b it would amplify every change of μ.
        level = self.nests.max(offset)
        offset -= self.nests.spread(level)
        return SmoothParams(slope, offset, level / gamma, 1 / gamma).to_vector()

    def replace_mu(self, params: _Params, mu: Float[Array, " G"]) -> _Params:
        """Also adjust k, so that each nest keeps its value at the mean coverage."""
        old = self._unpack_params(params)
        inclusive = compute_choice(old.offset, old.mu, self.nests).inclusive
        return old._replace(constant=old.constant + (old.mu - mu) * inclusive, mu=mu).to_vector()

    def decode_params(self, params: _Params) -> tuple[Float[Array, " N"], Float[Array, " N"]]:
        """w, and c with the last at 0."""
        w, c = self._unpack_params(params).to_w_and_c(self.nests)
        c -= w / self.scale * self.center
        return w / self.scale, c - c[-1]

    def log_probs(self, params: _Params, periods: Any) -> Float[Array, "k N"]:
        return self._compute_choice(params, periods).log_probs

    def _compute_choice(self, params: _Params, periods: _Periods) -> Choice:
        a, b, k, mu = self._unpack_params(params)
        utility, available = a * periods.coverage + b, periods.available
        return compute_choice(utility, mu, self.nests, nest_constant=k, available=available)

    def _evaluate_model(self, params: _Params, counts: Array, periods: _Periods) -> _Evaluation:
        """With the residual r = n − expected of a target and R of its nest, the score is

        ∂/∂(γu) = r − (1 − μ)·D(t|τ)·R,     ∂/∂k = R,     ∂/∂μ = R·I.
        """
        nests, choice = self.nests, self._compute_choice(params, periods)
        mu, attacks = self._unpack_params(params).mu, counts.sum(1, keepdims=True)
        expected = attacks * jnp.exp(choice.log_probs)
        within = jnp.exp(choice.log_probs - nests.spread(choice.log_nest_probs))
        if periods.available is not None:
            within = jnp.where(periods.available, within, 0)
        residual = counts - expected
        nest_residual = nests.sum(residual)
        utility_score = residual - within * nests.spread((1 - mu) * nest_residual)
        mu_score = nest_residual * choice.inclusive
        terms = utility_score * periods.coverage, utility_score, nest_residual, mu_score
        gradient = -SmoothParams(*(term.sum(0) for term in terms)).to_vector()
        loss = compute_deviance(counts, attacks, choice.log_probs)
        return _Evaluation(choice, within, expected, loss, gradient)

    @property
    def _uses_elimination(self) -> bool:
        return self.prior is None and prefers_elimination(len(self.counts), self.nests)

    @property
    def is_separable(self) -> bool:
        return not self._uses_elimination

    def _build_information(self, params: _Params, evaluation: _Evaluation) -> Information:
        targets = TargetBlocks.from_weights(self.periods.coverage, evaluation.expected, self.nests)
        mu = self._unpack_params(params).mu
        return Information.from_targets(targets, evaluation.choice.inclusive.T, mu)

    def linearize(self, params: _Params) -> Linearization:
        if not self._uses_elimination:
            return super().linearize(params)
        evaluation = self._evaluate_model(params, self.counts, self.periods)
        information = self._build_information(params, evaluation)

        def solve_step(rhs: Array, held: Array, held_step: Array) -> Step:
            factors = information.eliminate_nests(held)
            step = factors.solve_system(SmoothParams.from_vector(rhs, self.nests), held_step)
            return Step(step.to_vector(), factors.singular, factors.compute_mu_variances())

        return Linearization(evaluation.loss, evaluation.gradient, solve_step)

    def count_entries_per_cell(self, params: _Params) -> int:
        return 8

    def find_free_params(self, size: int, held: Bool[Array, " G"]) -> Bool[Array, " P"]:
        """Each nest's last b and the last k are fixed, since the others could offset them."""
        pinned = np.zeros(size, bool)
        pinned[self.nests.targets + self.nests.last] = pinned[-self.nests.count - 1] = True
        return super().find_free_params(size, held) & ~(pinned & (self.prior is None))

    def compute_block_terms(
        self, params: _Params, counts: Float[Array, "k N"], periods: Any
    ) -> tuple[Float[Array, ""], _Params, Float[Array, "P P"]]:
        evaluation = self._evaluate_model(params, counts, periods)
        scores = self._build_scores(params, evaluation, periods)
        return evaluation.loss, evaluation.gradient, scores.compute_information()

    def compute_observed_terms(
        self, params: _Params, counts: Float[Array, "k N"], periods: Any
    ) -> tuple[Float[Array, "P P"], Float[Array, "P P"]]:
        scores = self._build_scores(params, self._evaluate_model(params, counts, periods), periods)
        return scores.compute_hessian(counts), scores.sum_outer_products(counts)

    def _build_scores(self, params: _Params, evaluation: _Evaluation, periods: _Periods) -> Scores:
        choice, within, expected, _, _ = evaluation
        mu = self._unpack_params(params).mu
        return Scores(self.nests, periods.coverage, mu, choice, within, expected)

    def compute_variances(self, params: _Params, held: Bool[Array, " G"]) -> Parameters:
        """Variances of w, c and μ. All are infinite if the information is singular."""
        if self._uses_elimination:
            evaluation = self._evaluate_model(params, self.counts, self.periods)
            factors = self._build_information(params, evaluation).eliminate_nests(held)
            w_variance, c_variance = self._solve_variances(params, factors)
            mu_variance, singular = factors.compute_mu_variances(), factors.singular
        else:
            _, _, information = self.compute_normal_equations(params)
            free = self.find_free_params(len(params), held)
            covariance, null_mask = PseudoInverse.from_matrix(information, free)
            jacobians = jax.jacfwd(self.decode_params)(params)
            w_variance, c_variance = ((rows @ covariance * rows).sum(1) for rows in jacobians)
            mu_variance, singular = self._unpack_params(covariance.diagonal()).mu, null_mask.any()

        def mask_variance(variance: Array, fixed: Any) -> Array:
            return jnp.where(fixed, 0, jnp.where(singular | jnp.isnan(variance), jnp.inf, variance))

        is_last = np.arange(len(c_variance)) == len(c_variance) - 1
        variances = w_variance, c_variance, mu_variance
        return Parameters(*map(mask_variance, variances, (False, is_last, held)))

    def _solve_variances(self, params: _Params, factors: Factors) -> tuple[Array, Array]:
        """Variances of w = μa/scale and of c = μ·(b − a·center/scale) + k minus the last c."""
        nests, (a, b, _, mu) = self.nests, self._unpack_params(params)
        mu, shift, zero = nests.spread(mu), self.center / self.scale, jnp.zeros_like(a)
        w_gradient = SmoothParams(mu / self.scale, zero, zero, a / self.scale)
        c_gradient = SmoothParams(-mu * shift, mu, zero + 1, b - a * shift)
        gradients = map(jnp.stack, zip(w_gradient, c_gradient, strict=True))
        w_variance, c_variance = jax.vmap(factors.compute_variances)(*gradients)

        # Var(c − c_last) = Var c − 2·Cov(c, c_last) + Var c_last, and one solve gives every Cov.
        last = SmoothParams(*(part * zero.at[-1].set(1) for part in c_gradient))
        last = last._replace(constant=nests.sum(last.constant), mu=nests.sum(last.mu))
        column = factors.solve_system(last, jnp.zeros(nests.count))
        column = column._replace(constant=nests.spread(column.constant), mu=nests.spread(column.mu))
        covariance = sum(map(jnp.multiply, c_gradient, column))
        return w_variance, jnp.maximum(c_variance - 2 * covariance + c_variance[-1], 0)
