"""The pooled model. With x̄ a target's mean coverage, d = x − x̄ and shared features f,

    γu = γ·[ w̄·d + b·(x̄ − mean x̄) + β·f + k ] + z·x + α + B·a,      γ = exp(η) ≥ 1.

All targets have w̄, b and β in common, a nest has k and η, and a target has z, α and the
coefficients a of the drift basis B, which a static model leaves empty.

Centring on x̄, with the term b, is Mundlak's device: patrols favour attractive targets, and that
must not pass for attraction. z, α and a are on the scale of γu, since on that of u the mode
diverges to a large γ. z multiplies x and not d, as a steeper slope lowers the utility at x̄ too.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from nljax.choice.nests import Nests
from nljax.choice.probabilities import Choice, compute_choice
from nljax.estimators.bounds import GAMMA_BOUNDS
from nljax.estimators.pooling.precision import Scores
from nljax.estimators.problem import Prior


class Normal(NamedTuple):
    mean: Any
    deviation: Any


# Coverage lies in 0 to 1, so the priors have units.
MEAN_SLOPE_PRIOR = Normal(-2.0, 3.0)
"""Full coverage probably divides a target's odds by about 7, and may do anything up to 3,000."""

LEVEL_PRIOR = Normal(0.0, 1.0)
"""For k."""

_WIDE_PRIOR = Normal(0.0, 5.0)
"""For b and β, whose features have a standard deviation of 1 or less."""

MEAN_ETA_PRIOR, ETA_DEVIATION = Normal(0.4, 0.55), 0.3
"""Each η is normal around a mean that all nests share, and censored at 0. So γ is exactly 1 with
probability 0.26, and below 4.2 with 0.95. Independent η would all but exclude the multinomial
logit, in which every γ is 1. The values were chosen by the coverage of intervals in simulations."""

ETA_BOUNDS = np.log(GAMMA_BOUNDS)

_INITIAL_SPREADS = 1.0, 1.0, 0.3
"""Of z, α and a. The rounds forget them."""


class Latents(NamedTuple):
    """The parameter vector θ by name. η comes last, where the search applies its bounds."""

    per_target: Float[Array, "Q N"]
    """z, α, and then a."""
    common: Float[Array, " C"]
    """w̄, b, and then each β."""
    k: Float[Array, " G"]
    eta: Float[Array, " G"]


class Hyperparameters(NamedTuple):
    """What the counts say about the prior and about their own noise."""

    spreads: Float[Array, "*batch 3"]
    """The prior standard deviations of z, α and a."""
    mean_slope_spread: Float[Array, "*batch"]
    dispersion: Float[Array, "*batch"]
    """φ, by which the log-likelihood is divided."""
    eta_mean: Float[Array, "*batch G"]

    @classmethod
    def build_initial(cls, nests: Nests, dispersion: Float[Array, ""]) -> "Hyperparameters":
        return cls(
            spreads=jnp.array(_INITIAL_SPREADS),
            mean_slope_spread=jnp.array(MEAN_SLOPE_PRIOR.deviation, float),
            dispersion=dispersion,
            eta_mean=jnp.full(nests.count, MEAN_ETA_PRIOR.mean, float),
        )


class Periods(NamedTuple):
    coverage: Float[Any, "K N"]
    features: Float[Any, "K F N"]
    available: Bool[Any, "K N"] | None
    drift_basis: Float[Any, "K M"]
    log_detection: Float[Any, "K N"] | None = None
    """The log-probability that an attack is recorded. None if all are."""


class Coefficients(NamedTuple):
    """Of u = w·x + c + β·f over the forecast horizon, with the last c at 0."""

    w: Float[Any, "*batch N"]
    c: Float[Any, "*batch N"]
    gamma: Float[Any, "*batch G"]
    shared: Float[Any, "*batch F"]
    mean_slope: Float[Any, "*batch"]
    nest_constant: Float[Any, "*batch G"]
    """The prior mean of c for a target that has its nest's mean x̄."""


class Hierarchy(NamedTuple):
    input_nests: Nests
    nests: Nests
    """With all one-target nests merged into one, whose γ is 1. No probability changes."""
    known_gamma: Float[Any, " G"]
    """NaN where γ is learned."""
    mean_coverage: Float[Any, " N"]
    has_target_slopes: Bool[Any, ""]
    has_constants: Bool[Any, ""]
    forecast_basis: Float[Any, " M"]
    """The mean of B over the forecast horizon."""

    @classmethod
    def from_counts(
        cls,
        counts: Float[Array, "K N"],
        periods: Periods,
        nests: Nests,
        known_gamma: Float[Any, " input"],
        has_target_slopes: Any = True,
        has_constants: Any = True,
        forecast_basis: Any = (),
    ) -> "Hierarchy":
        merged = np.where(nests.lone, nests.count, np.arange(nests.count))
        retained, index = np.unique(merged[nests.of_target], return_inverse=True)
        # The small weight decides only for a target that was available during no attack.
        available = True if periods.available is None else periods.available
        weight = available * (counts.sum(1, keepdims=True) + 1e-9) + 1e-300
        mean_coverage = (weight * periods.coverage).sum(0) / weight.sum(0)
        return cls(
            input_nests=nests,
            nests=Nests(tuple(index.tolist()), tuple(range(len(retained)))),
            known_gamma=jnp.append(known_gamma, 1)[retained],
            mean_coverage=has_constants * mean_coverage,  # Centring adds a constant.
            has_target_slopes=jnp.asarray(has_target_slopes),
            has_constants=jnp.asarray(has_constants),
            forecast_basis=jnp.asarray(forecast_basis, float),
        )

    @property
    def merged_index(self) -> Int[np.ndarray, " input"]:
        """The index in `nests` of each of `input_nests`."""
        return self.nests.of_target[self.input_nests.last]

    @property
    def learns_gamma(self) -> Bool[Array, " G"]:
        return jnp.isnan(self.known_gamma)

    @property
    def per_target_count(self) -> int:
        """Q."""
        return 2 + len(self.forecast_basis)

    def unpack_params(self, params: Float[Array, " P"]) -> Latents:
        size, g = self.per_target_count * self.nests.targets, self.nests.count
        per_target, *others = jnp.split(params, [size, len(params) - 2 * g, len(params) - g])
        return Latents(per_target.reshape(self.per_target_count, -1), *others)

    def build_prior(self, hyperparameters: Hyperparameters, feature_count: int) -> Prior:
        n, g = self.nests.targets, self.nests.count
        z_spread, alpha_spread, drift_spread = hyperparameters.spreads
        blocks = [
            (n, Normal(0.0, z_spread)),
            (n, Normal(0.0, alpha_spread)),
            (n * len(self.forecast_basis), Normal(0.0, drift_spread)),
            (1, Normal(MEAN_SLOPE_PRIOR.mean, hyperparameters.mean_slope_spread)),
            (1 + feature_count, _WIDE_PRIOR),
            (g, LEVEL_PRIOR),
            (g, Normal(hyperparameters.eta_mean, ETA_DEVIATION)),
        ]
        mean = jnp.concatenate([jnp.full(size, prior.mean) for size, prior in blocks])
        deviation = jnp.concatenate([jnp.full(size, prior.deviation) for size, prior in blocks])
        # Integrating out the mean of the learned η subtracts a rank-one term from the precision.
        weight = self.learns_gamma / ETA_DEVIATION**2
        coupling = weight / jnp.sqrt(weight.sum() + MEAN_ETA_PRIOR.deviation**-2)
        return Prior(mean, deviation**-2, jnp.pad(coupling, (len(mean) - g, 0)))

    def compute_gamma(self, eta: Float[Array, " G"]) -> Float[Array, " G"]:
        return jnp.where(self.learns_gamma, jnp.exp(eta), self.known_gamma)

    def find_gamma_on_bound(self, params: Float[Array, " P"]) -> Bool[Array, " input"]:
        eta, (low, high) = self.unpack_params(params).eta, ETA_BOUNDS
        return (self.learns_gamma & ((eta <= low) | (eta >= high)))[self.merged_index]

    def _compute_static_coefficients(self, latents: Latents) -> Coefficients:
        """Without drift, by merged nest, and before the last c is subtracted."""
        nests, (mean_slope, b), x_bar = self.nests, latents.common[:2], self.mean_coverage
        gamma = self.compute_gamma(latents.eta)
        z, alpha = latents.per_target[:2] / nests.spread(gamma)
        level = self.has_constants * nests.spread(latents.k)
        level += b * (x_bar - x_bar.mean()) - mean_slope * x_bar
        return Coefficients(
            w=mean_slope + self.has_target_slopes * z,
            c=level + self.has_constants * alpha,
            gamma=gamma,
            shared=latents.common[2:],
            mean_slope=mean_slope,
            nest_constant=nests.sum(level) / np.bincount(nests.of_target),
        )

    def compute_coefficients(self, params: Float[Array, " P"]) -> Coefficients:
        latents = self.unpack_params(params)
        static = self._compute_static_coefficients(latents)
        drift = (self.forecast_basis[:, None] * latents.per_target[2:]).sum(0)
        c = static.c + drift / self.nests.spread(static.gamma)
        return static._replace(
            c=c - c[-1],
            gamma=static.gamma[self.merged_index],
            nest_constant=static.nest_constant[self.merged_index] - c[-1],
        )

    def compute_choice(self, params: Float[Array, " P"], periods: Periods) -> Choice:
        """The attacker's choice in each period, whether or not it is recorded."""
        latents = self.unpack_params(params)
        w, c, gamma, shared, *_ = self._compute_static_coefficients(latents)
        utility = w * periods.coverage + c + (shared[:, None] * periods.features).sum(1)
        scaled = self.nests.spread(gamma) * utility + periods.drift_basis @ latents.per_target[2:]
        return compute_choice(scaled, 1 / gamma, self.nests, available=periods.available)

    def compute_scores(
        self, params: Float[Array, " P"], periods: Periods, choice: Choice, expected: Array
    ) -> Scores:
        """How each parameter moves γu. A change of η moves the probabilities as one of

            log D(t|τ) − z·x − α − B·a

        would, which is the first-order effect of γ on the shares within a nest and on its value.
        """
        nests, latents, x_bar = self.nests, self.unpack_params(params), self.mean_coverage
        gamma, shape = self.compute_gamma(latents.eta), periods.coverage.shape
        log_within = choice.log_probs - nests.spread(choice.log_nest_probs)
        within = jnp.exp(log_within)
        if periods.available is not None:
            log_within, within = (jnp.where(periods.available, x, 0) for x in (log_within, within))
        by_z = self.has_target_slopes * periods.coverage
        by_alpha = self.has_constants * jnp.ones(shape)
        by_drift = periods.drift_basis.T[..., None] * jnp.ones(shape)
        z, alpha = latents.per_target[:2]
        target_terms = z * by_z + alpha * by_alpha + periods.drift_basis @ latents.per_target[2:]
        by_eta = nests.spread(self.learns_gamma) * (log_within - target_terms)
        by_b = jnp.broadcast_to(x_bar - x_bar.mean(), shape)
        in_bracket = [periods.coverage - x_bar, by_b, *periods.features.swapaxes(0, 1), by_alpha]
        return Scores(
            nests=nests,
            mu=1 / gamma,
            per_target=jnp.concatenate([by_z[None], by_alpha[None], by_drift]),
            border=jnp.concatenate([nests.spread(gamma) * jnp.stack(in_bracket), by_eta[None]]),
            within=within,
            expected=expected,
        )


def compute_recorded_log_probs(choice: Choice, periods: Periods) -> Float[Array, "K N"]:
    """Each target's log-share of a period's recorded attacks, which is proportional to D·q."""
    if periods.log_detection is None:
        return choice.log_probs
    return jax.nn.log_softmax(choice.log_probs + periods.log_detection)
