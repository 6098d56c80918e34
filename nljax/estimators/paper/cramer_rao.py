"""The Cramér–Rao bound: the diagonal of the inverse Fisher information."""

from __future__ import annotations

from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from nljax import checks
from nljax.checks import Numbers
from nljax.choice.model import NestedLogit, require_model
from nljax.estimators.batches import expand_batch_rank, map_tables
from nljax.estimators.fit import Parameters
from nljax.estimators.paper.identification import require_identified
from nljax.estimators.paper.per_target import PerTargetProblem, count_cells_per_fit


def cramer_rao(
    model: NestedLogit,
    coverage: Annotated[Numbers, "K N"],
    samples: Annotated[Numbers, "#K"] = 1,
    *,
    known_gamma: bool = False,
) -> Parameters:
    """The minimum variance of an unbiased estimator, for each of w, c and γ.

    `samples` is the attacks per coverage, one number or one for each. Coverages that identify no
    attacker raise `ValueError`; if only this attacker is unidentified, the bound is infinite.

    Examples:
        >>> import nljax as nl
        >>> round(float(nl.cramer_rao(*nl.examples.two_by_two()).gamma.mean()), -1)
        1605960.0
    """
    nests = require_model(model, "cramer_rao").nests
    coverage = checks.check_coverage_table(coverage, nests.targets)
    attacks = checks.check_positive("samples", samples)
    if attacks.size > 1:
        checks.check_last_axis("samples", attacks, len(coverage), "coverage")
    require_identified(coverage, nests, not known_gamma)
    return compute_variance_bound(model, coverage, attacks * np.ones(len(coverage)), known_gamma)


def compute_variance_bound(
    model: NestedLogit, coverage: Any, samples: Any, known_gamma: bool
) -> Parameters:
    """No validation. `coverage` (..., K, N) and `samples` (..., K) broadcast to `model.batch`."""
    rank = len(model.batch)
    coverage, samples = expand_batch_rank(coverage, 2, rank), expand_batch_rank(samples, 1, rank)
    cells = count_cells_per_fit(coverage.shape[-2], model.nests)
    run, is_known = (model, coverage, samples), np.array(known_gamma)
    return map_tables(_bound_run, is_known, run, coverage.shape, cells=cells, entries_per_cell=8)


def _bound_run(known_gamma: Array, run: tuple[NestedLogit, Array, Array]) -> Parameters:
    return compute_min_variances(*run, known_gamma)


def compute_min_variances(
    model: NestedLogit, coverage: Float[Array, "K N"], samples: Real[Array, " K"], known_gamma: Any
) -> Parameters:
    nests = model.nests
    # The information depends on the counts only through each coverage's sum.
    counts = jnp.broadcast_to(samples[:, None] / nests.targets, coverage.shape)
    problem = PerTargetProblem.from_counts(counts, coverage, nests)
    params = problem.encode_model(model)
    held = jnp.asarray(nests.lone | known_gamma)
    var_w, var_c, var_mu = problem.compute_variances(params, held)
    # γ = 1/μ, so Var γ = γ⁴·Var μ.
    return Parameters(var_w, var_c, jnp.where(var_mu == 0, 0, model.gamma**4 * var_mu))
