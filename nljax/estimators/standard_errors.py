"""Standard errors at a maximum, of every kind and for any likelihood.

With the scores J of single attacks, the kinds of covariance are:

    information     I⁻¹                 I = Σ expected·JJᵀ
    Hessian         H⁻¹                 H = −∇² log-likelihood
    robust          H⁻¹·B·H⁻¹           B = Σ counts·JJᵀ
    clustered       H⁻¹·B·H⁻¹           B = Σ ssᵀ, for each cluster's s = Σ counts·J

A γ on its bound counts as free. The log-likelihood need not be concave there, and if H is not
positive definite, I replaces it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from nljax._backend.device import get_cache_size
from nljax.choice.attacker import Attacker
from nljax.estimators.batches import map_tables
from nljax.estimators.bounds import Box
from nljax.estimators.fit import Evidence, Fit
from nljax.estimators.problem import AttackerProblem, Problem, ravel_params
from nljax.numerics.linear import PseudoInverse, invert_definite


class Covariances(NamedTuple):
    hessian: Float[Array, "C C"]
    robust: Float[Array, "C C"]
    clustered: Float[Array, "C C"] | None
    flat: Bool[Array, " C"]
    """The unidentified parameters, which change no probability. Their variances are meaningless."""


class Clusters(NamedTuple):
    period_cluster: Int[Array, " K"]
    cluster_count: int


class Sampling(NamedTuple):
    """Which observations are independent."""

    by_period: bool = False
    """Whether the unit of observation is a period, as in a weighted survey, and not an attack."""
    clusters: Clusters | None = None


def invert_information(
    problem: Problem, params: Float[Array, " P"], fixed_mu: Bool[Array, " G"]
) -> PseudoInverse:
    _, _, information = problem.compute_normal_equations(params)
    return PseudoInverse.from_matrix(information, problem.find_free_params(len(params), fixed_mu))


def compute_covariances(
    problem: Problem,
    params: Float[Array, " P"],
    box: Box,
    on_bound: Bool[Array, ""],
    sampling: Sampling,
    transform: Callable[[Array], Array],
) -> Covariances:
    """The Hessian, robust and clustered covariances of the C outputs of `transform(params)`."""
    free = problem.find_free_params(len(params), box.fixed)
    terms = functools.partial(problem.compute_observed_terms, params)
    hessian, meat = problem.sum_over_blocks(terms, problem.count_entries_per_cell(params))
    inverse, definite = invert_definite(hessian, free)
    # On a bound H can be definite although a direction is unidentified. Only I shows that.
    fallback, flat = lax.cond(
        definite & ~on_bound,
        lambda: PseudoInverse(inverse, jnp.zeros_like(free)),
        lambda: invert_information(problem, params, box.fixed),
    )
    # The delta method. The Jacobian is sparse, so it is applied as a function.
    apply_jacobian = jax.vmap(jax.linearize(transform, params)[1], in_axes=1, out_axes=1)
    jacobian = apply_jacobian(jnp.eye(len(params)))
    bread = apply_jacobian(jnp.where(definite & ~flat.any(), inverse, fallback))
    clustered = None
    if sampling.by_period or sampling.clusters is not None:
        scores = _compute_period_scores(problem, params)
        meat = scores.T @ scores if sampling.by_period else meat
        if sampling.clusters is not None:
            influence = jax.ops.segment_sum(scores, *sampling.clusters) @ bread.T
            clustered = influence.T @ influence
    is_flat = ((jacobian != 0) & flat).any(1)
    return Covariances(apply_jacobian(bread.T), bread @ meat @ bread.T, clustered, is_flat)


def _compute_period_scores(problem: Problem, params: Float[Array, " P"]) -> Float[Array, "K P"]:
    def compute_score(period: tuple[Array, Any]) -> Array:
        block = jax.tree.map(lambda x: x[None], period)
        return jax.grad(problem.compute_log_likelihood)(params, *block)

    batch_size = max(get_cache_size() // len(params), 1)
    return lax.map(compute_score, (problem.counts, problem.periods), batch_size=batch_size)


def count_attacker_cells(attacker: Attacker, shape: tuple[int, ...], run_count: int = 1) -> int:
    """The size of the scores or of the information, whichever is larger, for counts of `shape`."""
    leaves = jax.tree.leaves(eqx.filter(attacker, eqx.is_inexact_array))
    param_count = sum(leaf.size for leaf in leaves) // run_count
    return param_count * max(shape[-2] * shape[-1] // 8, param_count)


def compute_param_variances(problem: AttackerProblem, fixed_mu: Bool[Array, " G"]) -> Any:
    """The diagonal of I⁻¹ at `problem.family`, in its structure; ∞ where unidentified."""
    covariance, flat = invert_information(problem, ravel_params(problem.family), fixed_mu)
    return problem.build_attacker(jnp.where(flat, jnp.inf, covariance.diagonal()))


class AttackerEvidence(Evidence):
    """Standard errors of a user-defined attacker, from the information."""

    def compute_variances(self, fit: Fit) -> Attacker:
        cells = count_attacker_cells(fit.model, self.counts.shape, fit.status.size)
        per_run, shape = (fit.model, self), self.counts.shape
        variances = map_tables(_compute_run_variances, None, per_run, shape, cells=cells)
        return eqx.combine(variances, fit.model)


def _compute_run_variances(_: None, run: tuple[Attacker, AttackerEvidence]) -> Attacker:
    model, evidence = run
    problem = AttackerProblem(evidence.counts.astype(float), evidence.coverage, model)
    return eqx.filter(compute_param_variances(problem, jnp.zeros(0, bool)), eqx.is_array)
