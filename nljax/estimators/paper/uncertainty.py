"""Standard errors and confidence intervals for the paper's model."""

from typing import Any

from jaxtyping import Array, Float

from nljax._backend.compilation import run_with_numpy
from nljax.choice.nests import Nests
from nljax.estimators.fit import Evidence, Fit, Parameters, compute_wald_interval
from nljax.estimators.paper.cramer_rao import compute_variance_bound
from nljax.estimators.paper.observations import Observations
from nljax.estimators.paper.profile import compute_profile_interval


class PaperEvidence(Evidence):
    """For an estimator that attains the Cramér–Rao bound."""

    nests: Nests
    gamma: Any
    """None if γ was learned."""

    @property
    def observations(self) -> Observations:
        return Observations(self.counts, self.coverage, self.nests, self.gamma)

    def get_adjusted_counts(self) -> Any:
        """The counts after the estimator's correction for empty cells."""
        return self.counts

    def compute_variances(self, fit: Fit) -> Parameters:
        attacks = run_with_numpy(lambda counts: counts.sum(-1, dtype=float), self.counts)
        return compute_variance_bound(fit.model, self.coverage, attacks, self.gamma is not None)

    def compute_interval(self, fit: Fit, z: Float[Array, ""]) -> tuple[Parameters, Parameters]:
        stderr = fit.stderr
        wald = compute_wald_interval(fit.model, stderr, z)
        if self.gamma is not None:
            return wald
        observations = self.observations._replace(counts=self.get_adjusted_counts())
        return compute_profile_interval(observations, fit, stderr, wald, z)
