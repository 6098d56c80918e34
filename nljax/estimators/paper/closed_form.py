"""The paper's estimator from three coverages p, q and r."""

from __future__ import annotations

from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nljax import checks
from nljax.checks import Numbers
from nljax.choice.attacker import Attacker
from nljax.choice.model import NestedLogit
from nljax.choice.nests import Gamma, Nests
from nljax.estimators.batches import expand_batch_rank
from nljax.estimators.fit import Estimate, Fit, Parameters, Status, select_first_failure
from nljax.estimators.paper.delta_method import compute_delta_variances
from nljax.estimators.paper.equations import solve_across_nests, solve_targets, solve_within_nests
from nljax.estimators.paper.identification import require_identified_within_nests
from nljax.estimators.paper.observations import Observations
from nljax.estimators.paper.uncertainty import PaperEvidence


def closed_form(
    counts: Annotated[Numbers, "*batch 3 N"],
    coverage: Annotated[Numbers, "3 N"],
    nests: Nests | Numbers | Attacker,
    *,
    gamma: Gamma | None = None,
    smoothing: Annotated[Numbers, ""] = 0.0,
) -> Fit:
    """Estimate the attacker by Ling and Oh's equations 6 to 8, 12 and, to learn γ, 18.

    Pass `gamma` if it is known. A run with a zero count fails with `Status.ZERO_COUNT`, unless
    `smoothing` (0.5 is usual) is added to every count. A learned γ may be below 1, or negative.

    Examples:
        >>> import nljax as nl
        >>> model, coverage = nl.examples.two_by_two()
        >>> fit = nl.closed_form(model.probs(coverage), coverage, model.nests)
        >>> fit.model.gamma.round(8).tolist()
        [1.5, 2.0]
    """
    data = Observations.from_arguments("closed_form", counts, coverage, nests, gamma)
    if (row_count := data.coverage.shape[-2]) != 3:
        raise ValueError(f"closed_form takes exactly 3 coverages, not {row_count}; gls takes more.")
    if isinstance(data.coverage, np.ndarray):
        require_identified_within_nests(data.coverage.reshape(3, -1), data.nests)
    pseudocount = expand_batch_rank(checks.check_scalar("smoothing", smoothing), 0, data.batch_rank)
    estimate = data.map_runs(_estimate_run, None, pseudocount)
    return Fit.from_estimate(estimate, _SmoothedEvidence(*data, smoothing=pseudocount))


def _estimate_run(data: Observations, _: None, smoothing: Float[Array, ""]) -> Estimate:
    coverage, counts = data.coverage, data.counts + smoothing
    nests, mu = _get_nests_and_mu(data)
    within = solve_within_nests(coverage, counts, nests)
    across, references = solve_across_nests(coverage, within, nests, mu)
    w, c = solve_targets(coverage, counts, nests, within.last_counts, within.last_slope, across)
    status = select_first_failure(
        (data.has_invalid_input(), Status.BAD_INPUT),
        ((data.counts.min() + smoothing == 0) | (data.counts.sum(1) == 0).any(), Status.ZERO_COUNT),
        (references.singular, Status.SINGULAR),
    )
    gamma = jnp.where(data.nests.lone, 1, 1 / across.factor) if data.gamma is None else data.gamma
    model = NestedLogit.build_unchecked(w, c.at[-1].set(0), gamma, data.nests)
    return Estimate.from_model(model, status, jnp.zeros(data.nests.count, bool))


class _SmoothedEvidence(PaperEvidence):
    smoothing: Any

    def compute_variances(self, fit: Fit) -> Parameters:
        """Use the delta method, since the closed form does not attain the Cramér–Rao bound."""
        data = self.observations
        return data.map_runs(_compute_variances, None, self.smoothing, entries_per_cell=32)

    def get_adjusted_counts(self) -> Any:
        return self.counts + self.smoothing[..., None, None]


def _compute_variances(data: Observations, _: None, smoothing: Float[Array, ""]) -> Parameters:
    nests, mu = _get_nests_and_mu(data)
    result = compute_delta_variances(data.coverage, data.counts + smoothing, nests, mu)
    return result if data.gamma is None else result._replace(gamma=jnp.zeros_like(data.gamma))


def _get_nests_and_mu(data: Observations) -> tuple[Nests, Array | None]:
    """The equations treat the multinomial logit as one nest with γ = 1."""
    if data.gamma is not None and data.nests.lone.all():
        return Nests.of([0] * data.nests.targets), data.gamma[:1]
    return data.nests, None if data.gamma is None else 1 / data.gamma
