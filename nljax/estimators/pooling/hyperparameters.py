"""Learn the prior's spreads and the dispersion from the counts, along with the mode.

Each round takes one Fisher scoring step, or runs the full search if that step fails or some γ is on
a bound, and then updates the hyperparameters from the same factorization.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from nljax.estimators.bounds import Box
from nljax.estimators.pooling.hierarchy import (
    ETA_BOUNDS,
    ETA_DEVIATION,
    MEAN_ETA_PRIOR,
    MEAN_SLOPE_PRIOR,
    Hierarchy,
    Hyperparameters,
    Latents,
    Periods,
)
from nljax.estimators.pooling.posterior import Mode, Posterior
from nljax.estimators.scoring import SCORING
from nljax.estimators.search import MAX_STEPS, SearchSettings, maximize_likelihood

_MAX_ROUNDS = 100
"""As a rule 4 to 10 are needed."""

_ROUND_TOLERANCE = 0.02
"""The rounds end when no spread, nor the dispersion, changes by more than this fraction."""

_DECREMENT = 0.01
"""A search then ends a few hundredths of a deviation from the mode, which a change of
`_ROUND_TOLERANCE` in the prior moves as far."""

_MIN_DECREASE = 0.25
"""The fall in the loss that a step must achieve, as a fraction of the decrement: half of that of
a quadratic loss."""

_SPREAD_UPDATES = 12
"""In each round. They need no factorization. Undamped, a weakly determined spread oscillates."""

_INITIAL_ATTACKS, _ANNEALING_FACTOR = 300, 30
"""The first round weighs the counts as at most this many attacks a target, and each next one as at
most this many times more. With all of 10⁹ attacks at once, the first step would throw γ far off."""

_SPREAD_SCALE, _DRIFT_SPREAD_SCALE = 1.5, 0.5
"""The scale of the half-normal prior on the spreads of z and α, and on that of a."""

_SLOPE_VARIATION = 0.4
"""Steep slopes differ more, so the scale for z is at least this fraction of their mean; from 0.3 to
0.6 the intervals cover alike."""

_SPREAD_OFFSET = 2.5
"""With 1, MacKay's update would give the mode in log s. But one s has to stand for all that are
plausible, which a larger one does better. Chosen by the coverage of intervals in simulations."""

_MIN_SPREAD = 1e-3
"""Keeps the prior's precision finite when the counts show no difference between targets at all."""

_MIN_DEGREES_OF_FREEDOM = 20
"""With fewer residual degrees of freedom than this, the dispersion is too noisy to use."""


class RoundState(NamedTuple):
    round_count: Int[Array, ""]
    mode: Mode
    proposed: Hyperparameters
    """For the next round."""
    converged: Bool[Array, ""]

    @classmethod
    def from_counts(cls, counts: Array, periods: Periods, hierarchy: Hierarchy) -> "RoundState":
        tempering = jnp.maximum(counts.sum() / (_INITIAL_ATTACKS * counts.shape[1]), 1)
        hyperparameters = Hyperparameters.build_initial(hierarchy.nests, tempering)
        params = hierarchy.build_prior(hyperparameters, periods.features.shape[1]).mean
        mode, converged = Mode(params, hyperparameters), jnp.zeros((), bool)
        return cls(jnp.zeros((), int), mode, hyperparameters, converged)

    def should_continue(self) -> Bool[Array, ""]:
        old, new = (
            jnp.append(jnp.log(ravel_pytree(scales)[0]), eta_mean)
            for *scales, eta_mean in (self.mode.hyperparameters, self.proposed)
        )
        change = abs(new - old).max()
        settled = self.converged & (change < _ROUND_TOLERANCE)
        return ~settled & (self.round_count < _MAX_ROUNDS) & jnp.isfinite(change)


def find_mode(
    counts: Array, periods: Periods, hierarchy: Hierarchy, is_valid: Bool[Array, ""] | bool = True
) -> RoundState:
    """Run the rounds to convergence, or none of them for input that is not valid."""
    box = Box(*(jnp.full(hierarchy.nests.count, bound) for bound in ETA_BOUNDS))

    def run_round(state: RoundState) -> RoundState:
        params = state.mode.params
        posterior = Posterior.from_hyperparameters(counts, periods, hierarchy, state.proposed)
        loss, gradient, factor_precision = posterior.expand_loss(params)
        precision = factor_precision(False)
        step = -precision.solve(gradient)
        decrement, trial = -gradient @ step, box.clip(params + step)
        is_descent = posterior.compute_loss(trial) < loss - _MIN_DECREASE * abs(decrement)
        is_free = ~box.find_active(params, gradient).any()
        is_accepted = is_free & (is_descent | (abs(decrement) <= _DECREMENT))

        # The search takes no step if the trial is accepted.
        max_steps = jnp.where(is_accepted, 0, MAX_STEPS)
        settings = SearchSettings(
            SCORING, max_steps, starts=1, learn_mu=False, decrement=_DECREMENT
        )
        search = maximize_likelihood(posterior, params, box, settings)
        searched = box.clip(search.params + jnp.where(search.converged, search.step, 0))
        mode = Mode(jnp.where(is_accepted, trial, searched), state.proposed)

        converged = jnp.where(is_accepted, abs(decrement) <= _DECREMENT, search.converged)
        determined = posterior.compute_determined_fractions(precision)
        proposed = _update_hyperparameters(posterior, mode, determined)
        return RoundState(state.round_count + 1, mode, proposed, converged)

    initial = RoundState.from_counts(counts, periods, hierarchy)
    return lax.while_loop(lambda state: state.should_continue() & is_valid, run_round, initial)


def _update_hyperparameters(
    posterior: Posterior, mode: Mode, determined: Float[Array, " P"]
) -> Hyperparameters:
    hierarchy = posterior.hierarchy
    latents, fractions = hierarchy.unpack_params(mode.params), hierarchy.unpack_params(determined)
    gamma, mean_slope = hierarchy.compute_gamma(latents.eta), latents.common[0]
    z_scale = jnp.maximum(_SPREAD_SCALE, _SLOPE_VARIATION * abs(mean_slope) * gamma.mean())
    groups = (0, z_scale), (1, _SPREAD_SCALE), (slice(2, None), _DRIFT_SPREAD_SCALE)
    spreads = [
        _update_spread(latents.per_target[rows], fractions.per_target[rows], spread, scale)
        for (rows, scale), spread in zip(groups, mode.hyperparameters.spreads, strict=True)
    ]
    dispersion = _estimate_dispersion(posterior, mode, determined.sum())
    return Hyperparameters(
        spreads=jnp.stack(spreads),
        # A heavy tail: the prior widens to hold a mean slope that is very steep.
        mean_slope_spread=jnp.maximum(
            MEAN_SLOPE_PRIOR.deviation, MEAN_SLOPE_PRIOR.mean - mean_slope
        ),
        dispersion=jnp.maximum(dispersion, mode.hyperparameters.dispersion / _ANNEALING_FACTOR),
        eta_mean=_compute_eta_prior_mean(posterior, fractions),
    )


def _compute_eta_prior_mean(posterior: Posterior, determined: Latents) -> Float[Array, " G"]:
    """The counts fix γ times each common parameter, so a larger γ leaves those less room.

    A joint mode ignores that, and finds γ too large. Laplace's method restores it: a term −η for
    each common parameter that is determined, shared among the nests by their attacks. A linear term
    moves a normal prior's mean by the prior's covariance times its slope.
    """
    hierarchy = posterior.hierarchy
    attacks = hierarchy.nests.sum(posterior.counts.sum(0))
    slope = hierarchy.learns_gamma * determined.common.sum() * attacks / (attacks.sum() + 1)
    shift = ETA_DEVIATION**2 * slope + MEAN_ETA_PRIOR.deviation**2 * slope.sum()
    return MEAN_ETA_PRIOR.mean - hierarchy.learns_gamma * shift


def _update_spread(
    values: Float[Array, "*shape"],
    determined: Float[Array, "*shape"],
    spread: Array,
    scale: Array | float,
) -> Float[Array, ""]:
    """MacKay's update: s⁴/scale² + (Σ determined − `_SPREAD_OFFSET`)·s² = Σ values².

    It is repeated as if the parameters were independent. A prior variance r times as large then
    multiplies a value and its determined fraction d by r/(1 − d + r·d).
    """
    determined = determined.clip(0, 1)

    def update_variance(_: int, variance: Array) -> Array:
        ratio = variance / spread**2
        growth = ratio / (1 - determined + ratio * determined)
        half = scale**2 * ((growth * determined).sum() - _SPREAD_OFFSET) / 2
        root = jnp.sqrt(half**2 + scale**2 * ((growth * values) ** 2).sum()) - half
        return jnp.sqrt(variance * jnp.maximum(root, _MIN_SPREAD**2))

    return jnp.sqrt(lax.fori_loop(0, _SPREAD_UPDATES, update_variance, spread**2))


def _estimate_dispersion(
    posterior: Posterior, mode: Mode, parameter_count: Float[Array, ""]
) -> Float[Array, ""]:
    """Σ(n − expected)² / Σ expected·(1 − D), corrected for the degrees of freedom; at least 1."""

    def compute_sums(counts: Array, periods: Periods) -> Array:
        log_probs, attacks = posterior.log_probs(mode.params, periods), counts.sum(1)[:, None]
        expected = attacks * jnp.exp(log_probs)
        cell_counts = ((log_probs > -jnp.inf).sum(1, keepdims=True) - 1) * (attacks > 0)
        variance = -expected * jnp.expm1(log_probs)
        return jnp.stack([((counts - expected) ** 2).sum(), variance.sum(), cell_counts.sum()])

    squares, variance, cell_count = posterior.sum_over_blocks(compute_sums, 1)
    degrees_of_freedom = cell_count - parameter_count
    ratio = mode.hyperparameters.dispersion * squares / variance * cell_count / degrees_of_freedom
    return jnp.where(degrees_of_freedom > _MIN_DEGREES_OF_FREEDOM, jnp.fmax(ratio, 1), 1)
