"""The search's interface to a likelihood: a loss in a vector of parameters, and its information.

For any log-probabilities, with the scores J = ∂log D/∂θ and the expected attacks E = m·D,

    gradient = Σ (E − n)·J,     information = Σ E·JJᵀ.

Autodiff gives J. The sums run over blocks of periods, so memory is linear in the periods.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from nljax._backend.chunks import sum_over_periods
from nljax.choice.attacker import Attacker
from nljax.estimators.bounds import Step
from nljax.estimators.likelihood import compute_deviance, weight_log_probs
from nljax.numerics.linear import PseudoInverse

MAX_SCORE = 1e100
"""Larger scores, from a huge feature, are clipped so that sums of their squares do not overflow."""


class Linearization(NamedTuple):
    loss: Float[Array, ""]
    gradient: Float[Array, " P"]
    solve: Callable[[Array, Array, Array], Step]
    """`solve(rhs, held, held_step)` solves information × step = rhs, where the μ that are
    `held` move by `held_step`."""
    information: Float[Array, "P P"] | None = None
    """None unless the dense matrix was formed."""


class Prior(NamedTuple):
    """A normal prior whose precision is D − v·vᵀ, with D diagonal."""

    mean: Float[Array, " P"]
    diagonal: Float[Array, " P"]
    coupling: Float[Array, " P"]
    """v."""

    def compute_gradient(self, params: Float[Array, " P"]) -> Float[Array, " P"]:
        offset = params - self.mean
        return self.diagonal * offset - self.coupling * (self.coupling @ offset)

    def compute_loss(self, params: Float[Array, " P"]) -> Float[Array, ""]:
        return self.compute_gradient(params) @ (params - self.mean) / 2

    def compute_precision(self) -> Float[Array, "P P"]:
        return jnp.diag(self.diagonal) - jnp.outer(self.coupling, self.coupling)

    def compute_variances(self) -> Float[Array, " P"]:
        """By the Sherman-Morrison formula."""
        solved = self.coupling / self.diagonal
        return 1 / self.diagonal + solved**2 / (1 - solved @ self.coupling)

    def apply_root(self, noise: Float[Array, " P"]) -> Float[Array, " P"]:
        """Multiply by a square root of the precision: √D·(1 − a·aᵀ/(1 + √(1 − aᵀa))), a = v/√D."""
        root = jnp.sqrt(self.diagonal)
        a = self.coupling / root
        return root * (noise - a * (a @ noise) / (1 + jnp.sqrt(1 - a @ a)))


class Problem(eqx.Module):
    """One run's likelihood, in P parameters of which the last G, if any, are μ = 1/γ."""

    counts: Float[Array, "K N"]
    periods: Any
    """The inputs of `log_probs`: a pytree whose arrays start with an axis K."""
    prior: Prior | None = eqx.field(default=None, kw_only=True)

    @abc.abstractmethod
    def log_probs(self, params: Float[Array, " P"], periods: Any) -> Float[Array, "k N"]:
        """For a block of k periods; −∞ for a target that is not available."""

    @abc.abstractmethod
    def get_start(self, mu: Float[Array, " G"]) -> Float[Array, " P"]:
        """Initial parameters that end with `mu`."""

    @property
    def is_separable(self) -> bool:
        """Whether `log_probs` accepts a subset of the periods."""
        return True

    @property
    def may_have_huge_features(self) -> bool:
        """Whether a few cells' scores may exceed the others' by many orders of magnitude."""
        return False

    def sum_over_blocks(
        self, terms: Callable[[Array, Any], Any], entries_per_cell: int, *by_period: Any
    ) -> Any:
        """The sum of `terms(counts, periods, ...)` over blocks. Zero counts must contribute 0.

        Its widest array has `entries_per_cell` numbers for each cell.
        """
        if not self.is_separable:
            return terms(self.counts, self.periods, *by_period)
        return sum_over_periods(terms, self.counts, (self.periods, *by_period), entries_per_cell)

    def compute_loss(self, params: Float[Array, " P"]) -> Float[Array, ""]:
        """The deviance, as `compute_deviance` defines it, minus the prior's log-density."""

        def compute_block_loss(counts: Array, periods: Any) -> Array:
            attacks = counts.sum(1, keepdims=True)
            return compute_deviance(counts, attacks, self.log_probs(params, periods))

        loss = self.sum_over_blocks(compute_block_loss, 1)
        return loss if self.prior is None else loss + self.prior.compute_loss(params)

    def compute_scores(
        self, params: Float[Array, " P"], periods: Any
    ) -> tuple[Float[Array, "k N"], Float[Array, "P k N"]]:
        """log D, and J."""

        def differentiate_along(direction: Array) -> tuple[Array, Array]:
            values, tangent = jax.jvp(lambda p: self.log_probs(p, periods), [params], [direction])
            tangent = jnp.where(jnp.isfinite(tangent), tangent.clip(-MAX_SCORE, MAX_SCORE), tangent)
            return values, jnp.where(values == -jnp.inf, 0, tangent)

        return jax.vmap(differentiate_along, out_axes=(None, 0))(jnp.eye(len(params)))

    def compute_block_terms(
        self, params: Float[Array, " P"], counts: Float[Array, "k N"], periods: Any
    ) -> tuple[Float[Array, ""], Float[Array, " P"], Float[Array, "P P"]]:
        """One block's contribution to the loss, its gradient and the information."""
        log_probs, scores = self.compute_scores(params, periods)
        attacks = counts.sum(1, keepdims=True)
        expected = attacks * jnp.exp(log_probs)
        gradient = jnp.tensordot(scores, expected - counts)
        loss = compute_deviance(counts, attacks, log_probs)
        return loss, gradient, _sum_outer_products(scores, expected)

    def compute_observed_terms(
        self, params: Float[Array, " P"], counts: Float[Array, "k N"], periods: Any
    ) -> tuple[Float[Array, "P P"], Float[Array, "P P"]]:
        """One block's contribution to the Hessian of the loss, and to Σ counts·JJᵀ."""
        hessian = jax.hessian(self.compute_log_likelihood)(params, counts, periods)
        return -hessian, _sum_outer_products(self.compute_scores(params, periods)[1], counts)

    def compute_log_likelihood(
        self, params: Float[Array, " P"], counts: Float[Array, "k N"], periods: Any
    ) -> Float[Array, ""]:
        return weight_log_probs(counts, self.log_probs(params, periods)).sum()

    def compute_normal_equations(
        self, params: Float[Array, " P"]
    ) -> tuple[Float[Array, ""], Float[Array, " P"], Float[Array, "P P"]]:
        """The loss, its gradient and the information, to which a prior adds its precision."""
        loss, gradient, information = self.sum_over_blocks(
            lambda *block: self.compute_block_terms(params, *block),
            self.count_entries_per_cell(params),
        )
        if self.prior is None:
            return loss, gradient, information
        loss += self.prior.compute_loss(params)
        gradient += self.prior.compute_gradient(params)
        return loss, gradient, information + self.prior.compute_precision()

    def count_entries_per_cell(self, params: Float[Array, " P"]) -> int:
        """The size per cell of the widest array in `compute_block_terms`."""
        return len(params)

    def find_free_params(self, size: int, held: Bool[Array, " G"]) -> Bool[Array, " P"]:
        return ~jnp.pad(held, (size - len(held), 0))

    def linearize(self, params: Float[Array, " P"]) -> Linearization:
        loss, gradient, information = self.compute_normal_equations(params)

        def solve(rhs: Array, held: Array, held_step: Array) -> Step:
            mu_offset = len(params) - len(held)
            fixed_step = jnp.pad(jnp.where(held, held_step, 0), (mu_offset, 0))
            free = self.find_free_params(len(params), held)
            inverse = PseudoInverse.from_matrix(information, free)
            direction = fixed_step + inverse.matrix @ (rhs - information @ fixed_step)
            return Step(direction, inverse.flat.any(), inverse.matrix.diagonal()[mu_offset:])

        return Linearization(loss, gradient, solve, information)


def _sum_outer_products(
    scores: Float[Array, "P k N"], weights: Float[Array, "k N"]
) -> Float[Array, "P P"]:
    """Σ weight·JJᵀ over the cells."""
    return jnp.tensordot(scores * weights, scores, ((1, 2), (1, 2)))


class AttackerProblem(Problem):
    """The parameters are an attacker's floating-point leaves, in their order."""

    family: Attacker
    """Its parameters are also the start."""
    separable: bool = eqx.field(default=False, static=True)
    """False for a user-defined attacker, which may hold per-period arrays."""

    @property
    def is_separable(self) -> bool:
        return self.separable

    @property
    def may_have_huge_features(self) -> bool:
        return True

    def build_attacker(self, params: Float[Array, " P"]) -> Any:
        parameters, others = eqx.partition(self.family, eqx.is_inexact_array)
        return eqx.combine(ravel_pytree(parameters)[1](params), others)

    def log_probs(self, params: Float[Array, " P"], periods: Any) -> Float[Array, "k N"]:
        return self.build_attacker(params).log_probs(periods)

    def get_start(self, mu: Float[Array, " G"]) -> Float[Array, " P"]:
        params = ravel_params(self.family)
        return jnp.concatenate([params[: len(params) - len(mu)], mu])


def ravel_params(attacker: Attacker) -> Float[Array, " P"]:
    return ravel_pytree(eqx.filter(attacker, eqx.is_inexact_array))[0]
