"""The closed form's variances by the delta method, in time linear in the targets.

Scaling a coverage's counts changes no estimate, so the counts n may be taken as independent
Poissons, with Var n = n. The estimate is made in three stages:

    y_τ = within(n of nest τ)       ten numbers a nest, independent between nests
    z_τ = across(y_τ, y of the reference nests)        six numbers a nest
    θ_t = utilities(n_t, z_τ)                          a target's w and c

With the Jacobians A_t = ∂y_τ/∂n_t, B_τσ = ∂z_τ/∂y_σ, D_t = ∂θ_t/∂n_t and E_t = ∂θ_t/∂z_τ,

    Var y_τ = Σ_t A_t·diag(n_t)·A_tᵀ
    Var z_τ = Σ_σ B_τσ·Var y_σ·B_τσᵀ
    Var θ_t = D_t·diag(n_t)·D_tᵀ + E_t·Var z_τ·E_tᵀ + 2·E_t·B_ττ·A_t·diag(n_t)·D_tᵀ.

Each Jacobian is a small block per target or nest. Here the blocks are stacked on a last axis.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from nljax.choice.nests import Nests
from nljax.estimators.fit import Parameters
from nljax.estimators.paper import equations
from nljax.estimators.paper.equations import AcrossFit, ReferenceNests, Table, WithinFit


class _NestSummary(NamedTuple):
    """z: everything that a target's estimate needs from its nest."""

    last_counts: Float[Array, "3 G"]
    last_slope: Float[Array, " G"]
    across: AcrossFit


def compute_delta_variances(
    coverage: Table, counts: Table, nests: Nests, mu: Float[Array, " G"] | None
) -> Parameters:
    """Variances of w, c and γ. That of γ is 0 unless `mu` is None."""

    def summarize_nests(within: WithinFit) -> _NestSummary:
        across, _ = equations.solve_across_nests(coverage, within, nests, mu)
        return _NestSummary(within.last_counts, within.last_slope, across)

    solve_within = functools.partial(equations.solve_within_nests, coverage, nests=nests)
    y = solve_within(counts)
    z, references = summarize_nests(y), equations.solve_across_nests(coverage, y, nests, mu)[1]

    # A count belongs to one nest, so one backward pass per row of y serves all the nests.
    a = jax.jacrev(lambda n: _flatten_rows(solve_within(n))[0].sum(-1))(counts)
    y_count_covariance = a * counts
    y_variance = nests.sum(_multiply_blocks(y_count_covariance, a.swapaxes(0, 1)))
    sources = _find_source_nests(references, nests)
    z_variance, diagonal_b = _propagate_variance(summarize_nests, y, y_variance, sources)

    d = _compute_block_jacobian(lambda n: equations.solve_targets(coverage, n, nests, *z), counts)
    e = _compute_block_jacobian(lambda z: equations.solve_targets(coverage, counts, nests, *z), z)
    z_count_covariance = _multiply_blocks(nests.spread(diagonal_b), y_count_covariance)
    count_term = (d * (d * counts + 2 * _multiply_blocks(e, z_count_covariance))).sum(1)
    nest_term = (e * _multiply_blocks(e, nests.spread(z_variance))).sum(1)
    w_variance, c_variance = jnp.maximum(count_term + nest_term, 0)

    # γ = 1/μ, so Var γ = Var μ / μ⁴.
    _, unflatten = _flatten_rows(z)
    diagonal = [z_variance[i, i] for i in range(len(z_variance))]
    mu_variance = unflatten(jnp.stack(diagonal)).across.factor
    gamma_variance = jnp.where(nests.lone | (mu is not None), 0, mu_variance / z.across.factor**4)
    return Parameters(w_variance, c_variance.at[-1].set(0), gamma_variance)


def _find_source_nests(references: ReferenceNests, nests: Nests) -> Bool[Array, "3 G"]:
    """Disjoint masks of the nests whose y affects other nests' z: base, partner, last target's."""
    base, partner = references.is_base, references.is_partner & ~references.is_base
    last = (np.arange(nests.count) == nests.index[-1]) & ~base & ~partner
    return jnp.stack([base, partner, last])


def _propagate_variance(
    summarize: Callable[[WithinFit], _NestSummary],
    y: WithinFit,
    y_variance: Float[Array, "y y G"],
    sources: Bool[Array, "3 G"],
) -> tuple[Float[Array, "z z G"], Float[Array, "z y G"]]:
    """Var z_τ and B_ττ, from four Jacobians instead of one for every nest σ.

    Each source is perturbed separately. The others affect only their own z, so they share one.
    """

    def compute_term(group: tuple[Array, Array]) -> tuple[Array, Array]:
        perturbed, is_source = group
        b = _compute_block_jacobian(summarize, y, perturbed)
        variance = jnp.where(is_source, (y_variance * perturbed).sum(-1, keepdims=True), y_variance)
        return _multiply_blocks(_multiply_blocks(b, variance), b.swapaxes(0, 1)), b * perturbed

    groups = jnp.vstack([sources, ~sources.any(0)])
    variances, diagonal_b = jax.lax.map(compute_term, (groups, np.arange(4) < len(sources)))
    return variances.sum(0), diagonal_b.sum(0)


def _compute_block_jacobian(
    function: Callable[[Any], Any], argument: Any, perturbed: Bool[Array, " n"] | bool = True
) -> Float[Array, "results arguments m"]:
    """Differentiate each result row by a shift of an argument row in its `perturbed` columns."""
    rows, unflatten = _flatten_rows(argument)

    def evaluate_shifted(shift: Array) -> Array:
        return _flatten_rows(function(unflatten(rows + shift[:, None] * perturbed)))[0]

    return jax.jacfwd(evaluate_shifted)(jnp.zeros(len(rows))).swapaxes(1, 2)


def _flatten_rows(tree: Any) -> tuple[Float[Array, "rows n"], Callable[[Array], Any]]:
    """Stack leaves that share a last axis into one matrix, and return the inverse function too."""
    flat, unravel = ravel_pytree(tree)
    columns = jax.tree.leaves(tree)[0].shape[-1]
    return flat.reshape(-1, columns), lambda rows: unravel(rows.ravel())


def _multiply_blocks(a: Float[Array, "i j n"], b: Float[Array, "j k n"]) -> Float[Array, "i k n"]:
    return sum((a[:, j, None] * b[j] for j in range(len(b))), jnp.zeros(()))
