"""The pooled posterior for fixed hyperparameters, as a problem for the likelihood search."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from nljax.estimators.bounds import Step
from nljax.estimators.likelihood import compute_deviance
from nljax.estimators.pooling.hierarchy import (
    Hierarchy,
    Hyperparameters,
    Periods,
    compute_recorded_log_probs,
)
from nljax.estimators.pooling.precision import BlockElimination, Scores, prefers_elimination
from nljax.estimators.problem import Linearization, Prior, Problem
from nljax.numerics.linear import Cholesky

INFINITE_PRECISION = 1e30
"""Added to a parameter's precision, it holds that parameter against any information."""

Precision = Cholesky | BlockElimination


class Mode(NamedTuple):
    """All that is learned."""

    params: Float[Array, "*batch P"]
    hyperparameters: Hyperparameters


class Expansion(NamedTuple):
    """The loss to second order."""

    loss: Float[Array, ""]
    gradient: Float[Array, " P"]
    factor_precision: Callable[[Any], Precision]
    """Takes a mask of the η to hold."""


class Posterior(Problem):
    """Its counts are the log's divided by the dispersion."""

    hierarchy: Hierarchy

    @classmethod
    def from_hyperparameters(
        cls, counts: Array, periods: Periods, hierarchy: Hierarchy, hyperparameters: Hyperparameters
    ) -> "Posterior":
        prior = hierarchy.build_prior(hyperparameters, periods.features.shape[1])
        return cls(counts / hyperparameters.dispersion, periods, hierarchy, prior=prior)

    def get_prior(self) -> Prior:
        """The prior, which other problems may lack."""
        return cast(Prior, self.prior)

    def log_probs(self, params: Float[Array, " P"], periods: Any) -> Float[Array, "k N"]:
        return compute_recorded_log_probs(self.hierarchy.compute_choice(params, periods), periods)

    def get_start(self, mu: Float[Array, " G"]) -> Float[Array, " P"]:
        return self.get_prior().mean

    @property
    def is_separable(self) -> bool:
        hierarchy = self.hierarchy
        return not prefers_elimination(
            len(self.counts), hierarchy.nests, hierarchy.per_target_count
        )

    def count_entries_per_cell(self, params: Float[Array, " P"]) -> int:
        return 8

    def _compute_scores(
        self, params: Array, counts: Array, periods: Periods
    ) -> tuple[Float[Array, ""], Scores]:
        choice, attacks = self.hierarchy.compute_choice(params, periods), counts.sum(1)[:, None]
        log_probs = compute_recorded_log_probs(choice, periods)
        expected = attacks * jnp.exp(log_probs)
        scores = self.hierarchy.compute_scores(params, periods, choice, expected)
        return compute_deviance(counts, attacks, log_probs), scores

    def compute_block_terms(
        self, params: Float[Array, " P"], counts: Float[Array, "k N"], periods: Any
    ) -> tuple[Float[Array, ""], Float[Array, " P"], Float[Array, "P P"]]:
        loss, scores = self._compute_scores(params, counts, periods)
        return loss, scores.compute_gradient(counts), scores.compute_information()

    def expand_loss(self, params: Float[Array, " P"]) -> Expansion:
        prior, nest_count = self.get_prior(), self.hierarchy.nests.count

        def build_diagonal(held: Bool[Any, "*#G"]) -> Float[Array, " P"]:
            return jnp.pad(
                jnp.full(nest_count, INFINITE_PRECISION * held), (len(params) - nest_count, 0)
            )

        if self.is_separable:
            loss, gradient, matrix = self.compute_normal_equations(params)
            return Expansion(
                loss,
                gradient,
                lambda held: Cholesky.from_matrix(matrix + jnp.diag(build_diagonal(held))),
            )
        loss, scores = self._compute_scores(params, self.counts, self.periods)
        return Expansion(
            loss + prior.compute_loss(params),
            scores.compute_gradient(self.counts) + prior.compute_gradient(params),
            lambda held: BlockElimination.from_scores(
                scores, prior.diagonal + build_diagonal(held), prior.coupling[-nest_count:]
            ),
        )

    def compute_determined_fractions(self, precision: Precision) -> Float[Array, " P"]:
        """1 − variance/prior variance: how much of each parameter the counts decide."""
        return 1 - precision.compute_variances() / self.get_prior().compute_variances()

    def linearize(self, params: Float[Array, " P"]) -> Linearization:
        loss, gradient, factor_precision = self.expand_loss(params)

        def solve(right: Array, held: Array, held_step: Array) -> Step:
            step = factor_precision(held).solve(right)
            # At an extreme trial point the factorization may fail. The line search then backtracks.
            step = jnp.where(jnp.isfinite(step).all(), step, self.get_prior().mean - params)
            return Step(step, jnp.array(False), jnp.zeros(len(held)))

        return Linearization(loss, gradient, solve)
